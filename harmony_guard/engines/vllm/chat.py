"""Chat completions, and `/v1/messages`, which vLLM turns into them."""

import copy
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from itertools import repeat
from typing import Any

from harmony_guard.apis.routes import MESSAGES
from harmony_guard.engines.vllm import compat, endpoints
from harmony_guard.engines.vllm.compat import api
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.ordering import generate_in_order
from harmony_guard.engines.vllm.parser import TolerantParser
from harmony_guard.engines.vllm.prompts import PromptHooks
from harmony_guard.engines.vllm.toolbox import OtherTools
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.faults import FaultKind
from harmony_guard.protocol.policy import Unoffered
from harmony_guard.serving.settings import NAME, GuardSettings, Mode

_ANY_TOOL = api.ChatCompletionToolsParam.model_validate({"function": {"name": "any"}})


async def serve(
    host: Host,
    settings: GuardSettings,
    serving: api.OpenAIServingChat,
    request: api.ChatCompletionRequest,
) -> api.OpenAIServingChat:
    if request.tool_choice is None and request.tools:
        request.tool_choice = "auto"
    tools = [endpoints.function_fields(tool.function) for tool in request.tools or ()]
    arguments = {"tools": tools, "tool_choice": endpoints.plain_choice(request.tool_choice)}
    others = OtherTools(**host.source.set_aside if host.source else {})
    limit = request.max_completion_tokens or request.max_tokens
    served, client, plan = await endpoints.serve_messages(
        host, settings, serving, request, limit, arguments | others.arguments, repeat
    )
    served.parser_cls, served.enable_auto_tools = TolerantParser, True
    client.report.ignored = others.ignored

    async def render_then_offer(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """vLLM drops every call unless the request offers a tool. The model must not see it."""
        rendered = await stock(*args, **kwargs)
        request.tool_choice, request.tools = "auto", request.tools or [_ANY_TOOL]
        return rendered

    async def whole(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        response = await stock(*args, **kwargs)
        for choice in getattr(response, "choices", ()):
            others.rewrite_calls(choice.index, choice.message)
        return response

    async def streamed(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        chunks: AsyncGenerator[Any, None] = stock(*args, **kwargs)
        async with aclosing(chunks):
            async for chunk in chunks:
                if client.withheld and not getattr(chunk, "choices", True):
                    endpoints.count_withheld(chunk.usage, client)
                for choice in getattr(chunk, "choices", ()):
                    others.rewrite_calls(choice.index, choice.delta)
                yield chunk

    if plan.policy.unoffered is Unoffered.DELIVER and plan.spec and not plan.spec.may_call:
        compat.wrap(served, "render_chat_request", render_then_offer)
    if plan.policy.unoffered is Unoffered.RETRY or others.box.aliases:
        compat.wrap(served, "chat_completion_stream_generator_raw", streamed)
    if others.box.aliases:
        compat.wrap(served, "chat_completion_full_generator", whole)
    if request.stream and host.source and host.source.api is MESSAGES:
        compat.wrap(client, "generate", generate_in_order)
    return served


async def count_tokens(
    stock: Callable[..., Any],
    serving: api.AnthropicServingMessages,
    request: Any,
    raw_request: Any = None,
) -> Any:
    """Of the prompt that `/v1/messages` would give the model."""
    host: Host | None = getattr(serving.input_processor, NAME, None)
    if host and (source := await endpoints.source_of(serving, raw_request)):
        with suppress(SpecError):
            settings = host.settings.for_request((await raw_request.json()).get("vllm_xargs"))
            if settings.mode is not Mode.OFF:
                serving = copy.copy(serving)
                renderer = serving.online_renderer = copy.copy(serving.online_renderer)
                PromptHooks(
                    renderer, source, settings.fixes_prompt, host.max_model_len, must_fit=False
                )
    return await stock(serving, request, raw_request)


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
