"""The Responses API, whose tool loop may generate several turns for one request."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, suppress
from itertools import count, repeat
from typing import Any

from pydantic import TypeAdapter

from harmony_guard.apis.items import seal, wants_sealed
from harmony_guard.apis.request import Json
from harmony_guard.apis.responses import echoed_tool
from harmony_guard.engines.vllm import endpoints, stored
from harmony_guard.engines.vllm.client import GuardedClient
from harmony_guard.engines.vllm.compat import api
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.parser import TolerantParser
from harmony_guard.engines.vllm.toolbox import OtherTools
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.settings import GuardSettings

# vLLM fails a request that calls any other member of `browser`.
_MEMBERS = {"browser": ["browser.search", "browser.open", "browser.find"]}
_TOOL: TypeAdapter[api.Tool] = TypeAdapter(api.Tool)


async def serve(
    host: Host,
    settings: GuardSettings,
    serving: api.OpenAIServingResponses,
    request: api.ResponsesRequest,
) -> api.OpenAIServingResponses:
    offer = dict(host.source.changes.set_aside) if host.source else {}
    reasoning = _Reasoning(host.source.fields if host.source else {})
    others = _keep_what_vllm_serves(request, offer, serving.tool_server)
    arguments = _arguments(request, serving.tool_server) | others.arguments
    served, client, _ = await endpoints.serve_messages(
        host, settings, serving, request, request.max_output_tokens, arguments, _passes
    )
    served.parser, client.report.ignored = TolerantParser, others.ignored

    # A background response outlives its handler, so the report is added where the reply is made.
    async def whole(*args: Any, **kwargs: Any) -> Any:
        response = await serving.responses_full_generator(*args, **kwargs)
        if isinstance(response, api.ErrorResponse):
            return response
        if response.status == "incomplete" and client.finish_reason == "stop":
            response.status, response.incomplete_details = "completed", None  # It left no item.
        messages: list[Any] = [item for item in response.output if item.type == "message"]
        for item, phase in zip(messages, client.phases, strict=False):
            item.phase = phase
        response.output = list(map(others.item, filter(reasoning.keeps, response.output)))
        if request.store:
            stored.index(response)
        if others.arguments:
            response.tools = list(_as_vllm_knows_them(offer["tools"]))
        return endpoints.with_report(response, client)

    def streamed(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        events = type(served).responses_stream_generator(served, *args, **kwargs)
        return _stream(reasoning.in_stream(events), client, others)

    vars(served).update(responses_full_generator=whole, responses_stream_generator=streamed)
    return served


def _keep_what_vllm_serves(
    request: api.ResponsesRequest, offer: Json, tools: api.ToolServer | None
) -> OtherTools:
    labels = api.BUILTIN_TOOL_TO_MCP_SERVER_LABEL.items()
    running = [label for name, label in labels if tools is not None and tools.has_tool(name)]

    def runs(tool: Json) -> bool:
        return tool.get("server_label", tool.get("type")) in running

    if not offer:
        return OtherTools()
    request.tools = [t for t in request.tools if t.type == "function" or runs(t.model_dump())]
    return OtherTools(**offer, runs=runs)


def _as_vllm_knows_them(tools: Sequence[Json]) -> Iterator[Any]:
    for tool in tools:
        with suppress(ValueError):
            yield _TOOL.validate_python(echoed_tool(tool))


def _passes(first: Plan) -> Iterator[Plan]:
    """A required call is required once. Otherwise a tool loop could never reach its answer."""
    yield first
    yield from repeat(first._replace(spec=first.spec and first.spec._after_a_call()))


def _arguments(request: api.ResponsesRequest, tools: api.ToolServer | None) -> dict[str, Any]:
    """A built-in is offered only if the server can run it, since only then is it in the prompt."""
    if not request.tools and request.tool_choice == "none":  # vLLM's default, with no tools.
        return {"tools": []}
    requested, labels = api.extract_tool_types(request.tools), api.BUILTIN_TOOL_TO_MCP_SERVER_LABEL
    builtins = [
        member
        for name, label in labels.items()
        if label in requested and tools is not None and tools.has_tool(name)
        for member in _MEMBERS.get(name, [name])
    ]
    return {
        "tools": [endpoints.function_fields(t) for t in request.tools if t.type == "function"],
        "builtin_tools": builtins,
        "tool_choice": endpoints.plain_choice(request.tool_choice),
    }


class _Reasoning:
    """What a request asks for its reasoning items. For gpt-oss, vLLM does neither."""

    def __init__(self, fields: Json) -> None:
        self._is_hidden = fields.get("include_reasoning") is False
        self._is_sealed = wants_sealed(fields)

    def keeps(self, item: Any) -> bool:
        """An item that is kept also gets its `encrypted_content` here."""
        if item.type != "reasoning":
            return True
        if self._is_sealed and item.content:
            item.encrypted_content = seal("\n".join(part.text for part in item.content))
        return not self._is_hidden

    async def in_stream(self, events: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        """The events and the items that stay are numbered without gaps."""
        numbers, places, hidden = count(), dict[int, int](), None
        async with aclosing(events):
            async for event in events:
                if (place := getattr(event, "output_index", None)) is not None:
                    if hasattr(event, "item") and not self.keeps(event.item):
                        hidden = place
                    if place == hidden:
                        continue
                    if self._is_hidden:
                        event.output_index = places.setdefault(place, len(places))
                if self._is_hidden:
                    event.sequence_number = next(numbers)
                yield event


async def _stream(
    events: AsyncGenerator[Any, None], client: GuardedClient, others: OtherTools
) -> AsyncGenerator[Any, None]:
    """In a stream vLLM calls every item `completed`, even one that was cut, and has no phases."""
    ending, numbers = [], dict[str, int]()
    async with aclosing(events):
        async for given in events:
            event = others.event(given)
            if (item := getattr(event, "item", None)) and item.type == "message":
                number = numbers.setdefault(item.id, len(numbers))
                item.phase = next(iter(client.phases[number:]), None)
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
