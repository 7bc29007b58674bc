"""The Responses API, whose tool loop may generate several turns for one request."""

from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, suppress
from itertools import count, repeat
from typing import Any

from pydantic import TypeAdapter

from harmony_guard.apis.items import seal, wants_sealed
from harmony_guard.apis.request import Json, member
from harmony_guard.apis.responses import Phases, echoed_tool
from harmony_guard.engines.vllm import compat
from harmony_guard.engines.vllm.api_server import endpoints, stored
from harmony_guard.engines.vllm.api_server.client import GuardedClient
from harmony_guard.engines.vllm.api_server.parser import TolerantParser
from harmony_guard.engines.vllm.api_server.toolbox import OtherTools
from harmony_guard.engines.vllm.compat import api
from harmony_guard.serving.plan import Plan

# vLLM fails a request that calls any other member of `browser`.
_MEMBERS = {"browser": ["browser.search", "browser.open", "browser.find"]}
_TOOL: TypeAdapter[api.Tool] = TypeAdapter(api.Tool)


async def serve(
    client: GuardedClient, served: api.OpenAIServingResponses, request: api.ResponsesRequest
) -> None:
    others = client.source.changes.others
    fields = client.source.fields  # For gpt-oss, vLLM heeds neither of these.
    is_hidden, is_sealed = fields.get("include_reasoning") is False, wants_sealed(fields)
    labels, server = api.BUILTIN_TOOL_TO_MCP_SERVER_LABEL.items(), served.tool_server
    running = {
        label: name for name, label in labels if server is not None and server.has_tool(name)
    }

    def runs(tool: Json) -> bool:
        return tool.get("server_label", tool.get("type")) in list(running)

    offered, ignored = others.offer(runs)
    if offered:
        request.tools = [t for t in request.tools if t.type == "function" or runs(t.model_dump())]
    arguments = _arguments(request, running) | offered
    limit = request.max_output_tokens
    first = await endpoints.serve_messages(client, served, request, limit, arguments)
    phases = Phases()
    client.plans, client.on_events = _passes(first), phases.follow
    served.parser, client.report.ignored = TolerantParser, ignored

    # A background response outlives its handler, so the report is added where the reply is made.
    async def whole(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        response = await stock(*args, **kwargs)
        if isinstance(response, api.ErrorResponse):
            return response
        if response.status == "incomplete" and client.finish_reason == "stop":
            response.status, response.incomplete_details = "completed", None  # It left no item.
        messages: list[Any] = [item for item in response.output if item.type == "message"]
        for item, phase in zip(messages, phases, strict=False):
            item.phase = phase
        shown = (item for item in response.output if not (is_hidden and item.type == "reasoning"))
        response.output = list(map(others.item, shown))
        if is_sealed:
            for item in response.output:
                _add_encrypted_content(item)
        if request.store:
            stored.index(response)
        if offered:
            response.tools = list(_as_vllm_knows_them(others.tools))
        return endpoints.with_report(response, client)

    def streamed(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        events = stock(*args, **kwargs)
        shown = _without_reasoning(events) if is_hidden else events
        return _stream(shown, client, phases, others, is_sealed)

    compat.wrap(served, "responses_full_generator", whole)
    compat.wrap(served, "responses_stream_generator", streamed)


def _as_vllm_knows_them(tools: Sequence[Json]) -> Iterator[Any]:
    for tool in tools:
        with suppress(ValueError):
            yield _TOOL.validate_python(echoed_tool(tool))


def _passes(first: Plan) -> Iterator[Plan]:
    """A required call is required once. Otherwise a tool loop could never reach its answer."""
    yield first
    choice: Any = first.spec and first.spec.tool_choice
    later = choice | {"mode": "auto"} if member(choice, "type") == "allowed_tools" else "auto"
    yield from repeat(first._replace(spec=first.spec and first.spec.replace(tool_choice=later)))


def _arguments(request: api.ResponsesRequest, running: dict[str, str]) -> dict[str, Any]:
    """A built-in is offered only if the server can run it, since only then is it in the prompt."""
    if not request.tools and request.tool_choice == "none":  # vLLM's default, with no tools.
        return {"tools": []}
    requested = api.extract_tool_types(request.tools)
    names = (name for label, name in running.items() if label in requested)
    builtins = [each for name in names for each in _MEMBERS.get(name, [name])]
    return {
        "tools": [endpoints.function_fields(t) for t in request.tools if t.type == "function"],
        "builtin_tools": builtins,
        "tool_choice": endpoints.plain_choice(request.tool_choice),
    }


def _add_encrypted_content(item: Any) -> None:
    if item.type == "reasoning" and item.content:
        item.encrypted_content = seal("\n".join(part.text for part in item.content))


async def _without_reasoning(events: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    """The events and the items that stay are numbered without gaps."""
    numbers, places, hidden = count(), dict[int, int](), None
    async with aclosing(events):
        async for event in events:
            if (place := getattr(event, "output_index", None)) is not None:
                if hasattr(event, "item") and event.item.type == "reasoning":
                    hidden = place
                if place == hidden:
                    continue
                event.output_index = places.setdefault(place, len(places))
            event.sequence_number = next(numbers)
            yield event


async def _stream(
    events: AsyncGenerator[Any, None],
    client: GuardedClient,
    phases: Phases,
    others: OtherTools,
    is_sealed: bool,
) -> AsyncGenerator[Any, None]:
    """In a stream vLLM calls every item `completed`, even one that was cut, and has no phases."""
    ending, numbers = [], dict[str, int]()
    async with aclosing(events):
        async for given in events:
            event = others.event(given)
            if (item := getattr(event, "item", None)) and item.type == "message":
                number = numbers.setdefault(item.id, len(numbers))
                item.phase = next(iter(phases[number:]), None)
            elif item and is_sealed:
                _add_encrypted_content(item)
            if client.was_cut:
                ending.append(event)
            else:
                yield event
    items = ending[-1].response.output if ending and hasattr(ending[-1], "response") else []
    cut = {item.id for item in items if item.status == "incomplete"}
    for event in ending:
        if event.type == "response.output_item.done" and event.item.id in cut:
            event.item.status = "incomplete"
        yield event
