"""One call of vLLM's `generate`, as its handler sees it: read, and gone on with where need be."""

import copy
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import numpy as np

from harmony_guard.engines.vllm.api_server.outputs import TrackedRequest
from harmony_guard.engines.vllm.channels import ReadTokens
from harmony_guard.engines.vllm.compat.api import (
    CompletionOutput,
    Logprob,
    RequestOutput,
    RequestOutputKind,
    merge_async_iterators,
)
from harmony_guard.parsing.events import Event
from harmony_guard.parsing.turn import FinishReason
from harmony_guard.serving import metrics
from harmony_guard.serving.reader import TurnReader

Outputs = AsyncGenerator[RequestOutput, None]


class JoinedOutputs:
    """Its outputs look like those of a single request that never wrote a withheld call.

    Args:
        resume: sends the request with which a choice goes on.
        context: the length of the model's context.
    """

    def __init__(
        self,
        tracked: TrackedRequest,
        resume: Callable[[TrackedRequest, int], Outputs] | None,
        context: int,
    ) -> None:
        self._request, self._resume, self._context = tracked, resume, context
        self._retries: list[tuple[int, TrackedRequest]] = []
        self._logprobs: dict[int, list[Any]] = defaultdict(list)
        """By choice: those of the tokens that its reader holds back."""
        self._routes: dict[int, list[Any]] = defaultdict(list)
        """By choice: the routed experts of its generations so far."""

    async def read(self, outputs: Outputs) -> Outputs:
        is_stream = self._request.params.output_kind is RequestOutputKind.DELTA
        unfinished, first = self._request.params.n, None
        whole: dict[int, CompletionOutput] = {}
        async with aclosing(self._choices(outputs)) as steps:
            async for output, choices in steps:
                first = first or output
                unfinished -= sum(choice.finish_reason is not None for choice in choices)
                if not is_stream:
                    whole |= {c.index: _join(whole.get(c.index), c) for c in choices}
                elif news := [c for c in choices if c.token_ids or c.finish_reason is not None]:
                    own = output if output.request_id == first.request_id else copy.copy(first)
                    own.outputs, own.finished = news, not unfinished
                    yield own
        if first and whole:
            first.outputs = list(whole.values())
            yield first

    async def _choices(
        self, outputs: Outputs
    ) -> AsyncGenerator[tuple[RequestOutput, list[CompletionOutput]], None]:
        async with aclosing(outputs):
            async for output in outputs:
                yield output, [self._read(self._request, c, c.index) for c in output.outputs]
        while (retries := self._retries) and self._resume:
            self._retries = []
            resumed = (self._resume(tracked, index) for index, tracked in retries)
            async with aclosing(merge_async_iterators(*resumed)) as merged:
                async for which, output in merged:
                    index, tracked = retries[which]
                    yield output, [self._read(tracked, c, index) for c in output.outputs]

    def _read(
        self, tracked: TrackedRequest, choice: CompletionOutput, index: int
    ) -> CompletionOutput:
        """Leave in `choice` what the client may have of it, with the events on its ids."""
        with metrics.contained("parser"):
            reader = tracked.reader(choice.index)
            start, position = len(reader.tokens), reader.position
            events = reader.feed(choice.token_ids)
            if is_over := choice.finish_reason is not None:
                retry = reader.end_generation(tracked.status(choice.index), self._context)
                if retry and choice.finish_reason == "stop":
                    again = TrackedRequest.for_choice(self._request.params, index, retry, reader)
                    self._retries.append((index, again))
                    choice.finish_reason = choice.stop_reason = None
                else:
                    events += _finish(reader, choice)
            if choice.routed_experts is not None:
                choice.routed_experts = self._route(tracked, choice, index, reader)
            tokens = choice.token_ids = ReadTokens(reader.tokens[start:])
            tokens.first_position, tokens.events, choice.index = position, events, index
            if choice.logprobs is not None:
                held = reader.kept([*self._logprobs[index], *choice.logprobs], start)
                choice.logprobs = [  # A token that the gate has written counts as forced.
                    scores if token in scores else {token: Logprob(0.0, 1)}
                    for token, scores in zip(tokens, held, strict=False)
                ]
                self._logprobs[index] = [] if is_over else held[len(tokens) :]
            return choice
        raise RuntimeError("harmony-guard failed to read this output; the server's log says where")

    def _route(
        self, tracked: TrackedRequest, choice: CompletionOutput, index: int, reader: TurnReader
    ) -> Any:
        """A row for each token of the prompt and of the client's turn, but for the last.

        vLLM gives them at the end of each generation, with those of the tokens that were withheld.
        """
        rows, earlier = choice.routed_experts, self._routes[index]
        assert rows is not None
        skipped = self._request.params.routed_experts_prompt_start
        prompt, done = len(self._request.prompt) - skipped, sum(map(len, earlier))
        wanted = prompt + len(reader.tokens) - (choice.finish_reason is not None)
        start = len(tracked.prompt) - skipped if earlier else 0
        kept = reader.kept(range(start, len(rows)), done - prompt)
        earlier.append(rows[kept[: max(0, wanted - done)]])
        return None if choice.finish_reason is None else np.concatenate(earlier)[:wanted]


def _finish(reader: TurnReader, choice: CompletionOutput) -> list[Event]:
    # A client's own stop token cuts the turn. Our stop strings and beam search end it.
    stopped = choice.finish_reason == "stop"
    events = reader.finish(stopped and bool(reader.stops.matched or not choice.stop_reason))
    if choice.finish_reason in ("stop", "length"):  # vLLM turns "stop" into "tool_calls" itself.
        is_cut = reader.finish_reason(stopped) is FinishReason.LENGTH
        choice.finish_reason = "length" if is_cut else "stop"
    return events


def _join(earlier: CompletionOutput | None, later: CompletionOutput) -> CompletionOutput:
    if earlier is not None:
        before, tokens = earlier.token_ids, later.token_ids
        assert isinstance(before, ReadTokens) and isinstance(tokens, ReadTokens)
        tokens[:0], tokens.events[:0] = before, before.events
        tokens.first_position = before.first_position
        if later.logprobs is not None:
            later.logprobs = [*(earlier.logprobs or ()), *later.logprobs]
    return later
