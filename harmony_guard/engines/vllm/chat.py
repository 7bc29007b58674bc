"""Chat completions, and `/v1/messages`, which vLLM turns into them."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

from harmony_guard.engines.vllm.compat import api
from harmony_guard.engines.vllm.endpoints import function_fields, plain_choice, serve_messages
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.parser import TolerantParser
from harmony_guard.protocol.faults import FaultKind
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.settings import NAME, GuardSettings, Unoffered

_ANY_TOOL = api.ChatCompletionToolsParam.model_validate({"function": {"name": "any"}})


async def serve(
    host: Host,
    settings: GuardSettings,
    serving: api.OpenAIServingChat,
    request: api.ChatCompletionRequest,
) -> api.OpenAIServingChat:
    if request.tool_choice is None and request.tools:
        request.tool_choice = "auto"
    tools = [function_fields(tool.function) for tool in request.tools or ()]
    arguments = {"tools": tools, "tool_choice": plain_choice(request.tool_choice)}
    limit = request.max_completion_tokens or request.max_tokens

    def passes(plan: Plan) -> Iterator[Plan]:
        if plan.unoffered is Unoffered.DELIVER and plan.spec and not plan.spec.may_call:
            # The prompt is rendered by now, and vLLM drops every call unless it sees an offer.
            request.tool_choice, request.tools = "auto", request.tools or [_ANY_TOOL]
        yield from repeat(plan)

    served, _ = await serve_messages(host, settings, serving, request, limit, arguments, passes)
    served.parser_cls, served.enable_auto_tools = TolerantParser, True
    return served


class _ReportedMessage(api.AnthropicMessagesResponse):
    harmony_guard: dict[str, Any]


def to_anthropic_message(
    stock: Callable[..., api.AnthropicMessagesResponse],
    serving: api.AnthropicServingMessages,
    generator: api.ChatCompletionResponse,
) -> api.AnthropicMessagesResponse:
    """vLLM's converter drops unknown fields, and raises on arguments that are no JSON object."""
    if (report := getattr(generator, NAME, None)) is None:
        return stock(serving, generator)
    choice = generator.choices[0]
    if choice.finish_reason == "length" or FaultKind.INVALID_ARGUMENTS in report["faults"]:
        choice.message.tool_calls = []
        if choice.finish_reason == "tool_calls":
            choice.finish_reason = "stop"
    return _ReportedMessage(**dict(stock(serving, generator)), harmony_guard=report)
