"""The order of the blocks in a stream of `/v1/messages`.

vLLM makes them of chat's deltas, and writes each delta's reasoning, text and calls in that order,
whichever came first. So no output may span messages, as one does when the API server is behind.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import aclosing
from typing import Any

from harmony_guard.engines.vllm.channels import ReadTokens
from harmony_guard.engines.vllm.compat.api import CompletionOutput, RequestOutput
from harmony_guard.engines.vllm.joining import Outputs
from harmony_guard.parsing.events import Delta, Opened


async def generate_in_order(generate: Callable[..., Outputs], *args: Any, **kwargs: Any) -> Outputs:
    async with aclosing(generate(*args, **kwargs)) as outputs:
        async for output in outputs:
            for piece in _by_message(output):
                yield piece


def _by_message(output: RequestOutput) -> Iterator[RequestOutput]:
    """Such a request has one choice, and no logprobs."""
    (choice,) = output.outputs
    tokens = choice.token_ids
    assert isinstance(tokens, ReadTokens)
    first_event = start = end = 0
    has_text = False
    for at, event in enumerate(tokens.events):
        if isinstance(event, Delta):
            has_text, end = True, max(end, event.position + 1 - tokens.first_position)
        elif isinstance(event, Opened) and has_text:
            part = _part(tokens, slice(start, end), slice(first_event, at))
            earlier = copy.copy(output)
            earlier.outputs = [CompletionOutput(choice.index, "", part, None, None)]
            earlier.finished = False
            yield earlier
            first_event, start, has_text = at, end, False
    if first_event:
        choice.token_ids = _part(tokens, slice(start, None), slice(first_event, None))
    yield output


def _part(tokens: ReadTokens, ids: slice, events: slice) -> ReadTokens:
    part = ReadTokens(tokens[ids])
    part.first_position, part.events = tokens.first_position + ids.start, tokens.events[events]
    return part
