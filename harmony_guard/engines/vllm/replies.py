"""Put the report on a reply, whole or streamed."""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse

from harmony_guard.engines.vllm.exchange import Exchange
from harmony_guard.engines.vllm.options import NAME
from harmony_guard.protocol.faults import FaultKind


def with_report(response: Any, exchange: Exchange) -> Any:
    setattr(response, NAME, exchange.report.to_json())
    return response


async def text_stream(
    chunks: AsyncGenerator[str, None], exchange: Exchange
) -> AsyncGenerator[str, None]:
    """Server-sent events, with the report in the last that holds JSON."""
    ending = []  # These come all at once, after the last token, so holding them delays nothing.
    async with aclosing(chunks):
        async for chunk in chunks:
            if exchange.finished:
                ending.append(chunk)
            else:
                yield chunk
    for index in reversed(range(len(ending))):
        if (event := ending[index].rstrip()).endswith("}"):
            ending[index] = f'{event[:-1]},"{NAME}":{json.dumps(exchange.report.to_json())}}}\n\n'
            break
    for chunk in ending:
        yield chunk


async def event_stream(
    events: AsyncGenerator[Any, None], exchange: Exchange
) -> AsyncGenerator[Any, None]:
    """A Responses stream, in which vLLM calls every item `completed`, even one that was cut."""
    ending = []
    async with aclosing(events):
        async for event in events:
            if exchange.was_cut:
                ending.append(event)
            else:
                yield event
    items = [
        item
        for event in ending[-1:]
        if hasattr(event, "response")
        for item in event.response.output
    ]
    cut = {item.id for item in items if item.status == "incomplete"}
    for event in ending:
        if event.type == "response.output_item.done" and event.item.id in cut:
            event.item.status = "incomplete"
        yield event


class _ReportedMessage(AnthropicMessagesResponse):
    harmony_guard: dict[str, Any]


def anthropic_message(convert: Callable[[Any], Any], completion: Any) -> Any:
    """A chat completion as a `/v1/messages` response, which can hold only whole JSON objects."""
    report = getattr(completion, NAME, None)
    if report is None:
        return convert(completion)
    choice = completion.choices[0]
    if choice.finish_reason == "length" or FaultKind.INVALID_ARGUMENTS in report["faults"]:
        choice.message.tool_calls = []
        if choice.finish_reason == "tool_calls":
            choice.finish_reason = "stop"
    return _ReportedMessage(**dict(convert(completion)), harmony_guard=report)
