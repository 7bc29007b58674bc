"""One request in mode `guard` or `repair`, from its first generation to its reply and report."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple

from harmony_guard.gateway.adapters.base import Adapter
from harmony_guard.gateway.deltas import DeltaWriter
from harmony_guard.gateway.planning import Job
from harmony_guard.gateway.sampler import Sampler
from harmony_guard.parsing.events import Event
from harmony_guard.protocol.vocabulary import STOP_TOKENS
from harmony_guard.serving import metrics
from harmony_guard.serving.metrics import TurnOutcome
from harmony_guard.serving.reader import TurnReader
from harmony_guard.serving.retry import Retry
from harmony_guard.serving.settings import NAME

_Json = dict[str, Any]


class _Piece(NamedTuple):
    events: list[Event]
    tokens: list[int]
    ending: _Json | None = None
    """In the last piece of a turn: the fields that say why it ended."""


class Completion:
    """Call either `whole` or `chunks`. Several choices are drawn one after the other."""

    def __init__(self, job: Job, adapter: Adapter) -> None:
        self._request, self._first, self._draw, self._report = job
        self._adapter = adapter
        self._id, self._created = f"chatcmpl-{secrets.token_hex(12)}", int(time.time())
        self._sampled = 0

    async def whole(self) -> _Json:
        choices = []
        for index in range(self._request.n):
            pieces = [piece async for piece in self._turn(index)]
            message = self._writer().message(e for piece in pieces for e in piece.events)
            tokens = [token for piece in pieces for token in piece.tokens]
            choices.append(self._choice(index, tokens, pieces[-1].ending, message=message))
        reply = self._reply("chat.completion", choices) | self._prompt_ids()
        return reply | {"usage": self._usage(), NAME: self._report.to_json()}

    async def chunks(self) -> AsyncGenerator[_Json, None]:
        """The first waits for the engine's first token. The last has the report."""
        request, kind = self._request, "chat.completion.chunk"
        with_usage, first = request.stream_options.include_usage, self._prompt_ids()
        for index in range(request.n):
            writer, role = self._writer(), {"role": "assistant"}
            async with aclosing(self._turn(index)) as pieces:
                async for events, tokens, ending in pieces:
                    delta = role | writer.delta(events)
                    if not (delta or ending or (tokens and request.return_token_ids)):
                        continue
                    chunk = self._reply(kind, [self._choice(index, tokens, ending, delta=delta)])
                    if ending and index == request.n - 1 and not with_usage:
                        chunk[NAME] = self._report.to_json()
                    yield chunk | first
                    role, first = {}, {}
        if with_usage:
            yield self._reply(kind, []) | {"usage": self._usage(), NAME: self._report.to_json()}

    async def _turn(self, index: int) -> AsyncGenerator[_Piece, None]:
        seed = None if self._request.seed is None else self._request.seed + index
        sampler = Sampler(self._adapter, self._draw._replace(seed=seed), self._id)
        reader = TurnReader(self._first.plan, self._first.prompt, self._request.stops)
        generation: Retry | None = self._first
        sent, stopped = 0, False
        try:
            while generation:
                async with aclosing(sampler.generate(generation)) as steps:
                    async for step in steps:
                        events = _feed(reader, step, bool(self._request.stop))
                        stopped = step[-1] in STOP_TOKENS
                        yield _Piece(events, reader.tokens[sent:])
                        sent = len(reader.tokens)
                        if reader.stops.matched:
                            break
                generation = reader.end_generation(sampler.note(), self._adapter.context)
        except BaseException:
            metrics.REQUESTS.labels(reader.plan.settings.mode, TurnOutcome.UNFINISHED).inc()
            raise
        ended = stopped or bool(reader.stops.matched)
        events = reader.finish(ended)
        self._sampled += reader.sampled
        self._report.add_turn(index, reader, self._id)
        yield _Piece(events, reader.tokens[sent:], _ending(reader, ended))

    def _writer(self) -> DeltaWriter:
        return DeltaWriter(self._request.include_reasoning, self._request.parallel_tool_calls)

    def _choice(self, index: int, tokens: list[int], ending: _Json | None, **body: _Json) -> _Json:
        ids = {"token_ids": tokens} if self._request.return_token_ids else {}
        return {"index": index, **body, "finish_reason": None, **(ending or {}), **ids}

    def _reply(self, kind: str, choices: list[_Json]) -> _Json:
        head = {"id": self._id, "object": kind, "created": self._created}
        return head | {"model": self._draw.model, "choices": choices}

    def _prompt_ids(self) -> _Json:
        return {"prompt_token_ids": self._first.prompt} if self._request.return_token_ids else {}

    def _usage(self) -> _Json:
        counts = {"prompt_tokens": len(self._first.prompt), "completion_tokens": self._sampled}
        return counts | {"total_tokens": sum(counts.values())}


def _feed(reader: TurnReader, tokens: list[int], has_stops: bool) -> list[Event]:
    """Up to the token that completes a stop string."""
    if not has_stops:
        return reader.feed(tokens)
    return [e for token in tokens if not reader.stops.matched for e in reader.feed((token,))]


def _ending(reader: TurnReader, ended: bool) -> _Json:
    calls = reader.turn.tool_calls
    if not ended or reader.is_withholding or not all(call.complete for call in calls):
        return {"finish_reason": "length"}
    return {"finish_reason": "tool_calls" if calls else "stop", "stop_reason": reader.stops.matched}
