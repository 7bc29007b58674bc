"""Chat completions, and `/v1/messages`, which vLLM turns into them."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from itertools import repeat
from typing import Any

from harmony_guard.apis.reply import Head
from harmony_guard.apis.routes import MESSAGES
from harmony_guard.engines.vllm import compat
from harmony_guard.engines.vllm.api_server import endpoints, messages
from harmony_guard.engines.vllm.api_server.client import GuardedClient
from harmony_guard.engines.vllm.api_server.parser import TolerantParser
from harmony_guard.engines.vllm.compat import api
from harmony_guard.protocol.policy import Unoffered
from harmony_guard.serving.settings import NAME

_ANY_TOOL = api.ChatCompletionToolsParam.model_validate({"function": {"name": "any"}})


async def serve(
    client: GuardedClient, served: api.OpenAIServingChat, request: api.ChatCompletionRequest
) -> None:
    if request.tool_choice is None and request.tools:
        request.tool_choice = "auto"
    tools = [endpoints.function_fields(tool.function) for tool in request.tools or ()]
    arguments = {"tools": tools, "tool_choice": endpoints.plain_choice(request.tool_choice)}
    others = client.source.changes.others
    offered, ignored = others.offer()
    limit = request.max_completion_tokens or request.max_tokens
    plan = await endpoints.serve_messages(client, served, request, limit, arguments | offered)
    client.plans = repeat(plan)
    served.parser_cls, client.report.ignored = TolerantParser, ignored
    if client.source.api is MESSAGES:
        shows = client.source.fields.get("include_reasoning") is not False
        is_parallel = request.parallel_tool_calls is not False
        head = Head("", (), include_reasoning=shows, parallel_tool_calls=is_parallel)
        messages.write_replies(served, client, head)
        return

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


def parse_calls(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """As under `--enable-auto-tool-choice --tool-call-parser openai`, which gpt-oss needs.

    Without them, mode `off` would show the model its tools and then drop its calls.
    """
    if kwargs.get("is_harmony"):
        name = kwargs.get("tool_parser_name") or "openai"
        kwargs |= {"enable_auto_tools": True, "tool_parser_name": name}
    return stock(*args, **kwargs)


def deliver_calls(
    stock: Callable[..., None], serving: api.OpenAIServingChat, *args: Any, **kwargs: Any
) -> None:
    """The other half of those flags."""
    stock(serving, *args, **kwargs)
    serving.enable_auto_tools |= hasattr(serving.input_processor, NAME)
