"""The Responses API, whose tool loop may generate several turns for one request."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from itertools import repeat
from typing import Any

from openai_harmony import DeveloperContent, Message

from harmony_guard.engines.vllm import endpoints
from harmony_guard.engines.vllm.compat import api
from harmony_guard.engines.vllm.exchange import Exchange
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.parser import TolerantParser
from harmony_guard.protocol.forms import FUNCTIONS
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.settings import GuardSettings

# vLLM fails a request that calls any other member of `browser`.
_MEMBERS = {"browser": ["browser.search", "browser.open", "browser.find"]}


async def serve(
    host: Host,
    settings: GuardSettings,
    serving: api.OpenAIServingResponses,
    request: api.ResponsesRequest,
) -> api.OpenAIServingResponses:
    history = serving.msg_store.get(request.previous_response_id or "", ())
    arguments = _arguments(request, serving.tool_server, history)
    served, exchange = await endpoints.serve_messages(
        host, settings, serving, request, request.max_output_tokens, arguments, _passes
    )
    served.parser = TolerantParser

    # A background response outlives its handler, so the report is added where the reply is made.
    async def whole(*args: Any, **kwargs: Any) -> Any:
        response = await serving.responses_full_generator(*args, **kwargs)
        return endpoints.with_report(response, exchange)

    def streamed(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        return _stream(type(served).responses_stream_generator(served, *args, **kwargs), exchange)

    vars(served).update(responses_full_generator=whole, responses_stream_generator=streamed)
    return served


def _passes(first: Plan) -> Iterator[Plan]:
    """A required call is required once. Otherwise a tool loop could never reach its answer."""
    yield first
    yield from repeat(first._replace(spec=first.spec and first.spec._after_a_call()))


def _arguments(
    request: api.ResponsesRequest, tools: api.ToolServer | None, history: Sequence[object]
) -> dict[str, Any]:
    """A built-in is offered only if the server can run it, since only then is it in the prompt.

    `history` is that of the previous response. vLLM goes on showing the model its functions,
    and delivers calls to them, so a follow-up need not list them again.
    """
    if not request.tools and request.tool_choice == "none":  # vLLM's default, with no tools.
        return {"tools": _declared(history)}
    requested, labels = api.extract_tool_types(request.tools), api.BUILTIN_TOOL_TO_MCP_SERVER_LABEL
    builtins = [
        member
        for name, label in labels.items()
        if label in requested and tools is not None and tools.has_tool(name)
        for member in _MEMBERS.get(name, [name])
    ]
    servers = [tool.server_label for tool in request.tools if tool.type == "mcp"]
    return {
        "tools": [endpoints.function_fields(t) for t in request.tools if t.type == "function"],
        "builtin_tools": builtins + [label for label in servers if label not in labels.values()],
        "tool_choice": endpoints.plain_choice(request.tool_choice),
    }


def _declared(history: Sequence[object]) -> list[dict[str, Any]]:
    functions = {
        tool.name: {"name": tool.name, "parameters": tool.parameters, "strict": None}
        for message in history
        if isinstance(message, Message)
        for content in message.content
        if isinstance(content, DeveloperContent) and content.tools and FUNCTIONS in content.tools
        for tool in content.tools[FUNCTIONS].tools
    }
    return list(functions.values())


async def _stream(
    events: AsyncGenerator[Any, None], exchange: Exchange
) -> AsyncGenerator[Any, None]:
    """In a stream vLLM calls every item `completed`, even one that was cut."""
    ending = []
    async with aclosing(events):
        async for event in events:
            if exchange.was_cut:
                ending.append(event)
            else:
                yield event
    items = ending[-1].response.output if ending and hasattr(ending[-1], "response") else []
    cut = {item.id for item in items if item.status == "incomplete"}
    for event in ending:
        if event.type == "response.output_item.done" and event.item.id in cut:
            event.item.status = "incomplete"
        yield event
