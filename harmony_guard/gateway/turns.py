"""The turns of one request in mode `guard` or `repair`, from the first token to the report."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from harmony_guard.apis.reply import Finish, ReasoningCount, Update
from harmony_guard.gateway import traffic
from harmony_guard.gateway.adapters.base import Adapter, Draw
from harmony_guard.gateway.errors import waiting_for_slot
from harmony_guard.gateway.planning import Job
from harmony_guard.gateway.sampler import Sampler
from harmony_guard.parsing.bodies import Allowance
from harmony_guard.parsing.events import Event
from harmony_guard.protocol.vocabulary import STOP_TOKENS
from harmony_guard.serving import metrics
from harmony_guard.serving.metrics import TurnOutcome
from harmony_guard.serving.reader import TurnReader
from harmony_guard.serving.retry import Generation


async def run_turns(job: Job, adapter: Adapter, request_id: str) -> AsyncGenerator[Update, None]:
    """Several choices are drawn one after the other."""
    options, _, first, draw, report = job
    sampled, allowance, reasoning = 0, Allowance(), ReasoningCount()
    cached: int | None = None
    exchange = traffic.CURRENT.get()

    def update(events: list[Event], tokens: list[int]) -> Update:
        for event in events:
            reasoning.follow(event)
        return Update(choice, events, tokens)

    for choice in range(options.n):
        seed = None if options.seed is None else options.seed + choice
        reader = TurnReader(first.plan, first.prompt, options.stops, allowance)
        generation: Generation | None = first
        sent, has_stopped = 0, False
        try:
            async with _in_slot(adapter, draw._replace(seed=seed)) as own:
                sampler = Sampler(adapter, own, request_id)
                while generation:
                    async with aclosing(sampler.generate(generation)) as batches:
                        async for tokens in batches:
                            exchange.note_token()
                            events = _feed(reader, tokens, bool(options.stop))
                            has_stopped = tokens[-1] in STOP_TOKENS or bool(reader.stops.matched)
                            yield update(events, reader.tokens[sent:])
                            sent = len(reader.tokens)
                            if reader.stops.matched:
                                break
                    generation = reader.end_generation(sampler.status(), adapter.context)
        except BaseException:
            metrics.REQUESTS.labels(first.plan.settings.mode, TurnOutcome.UNFINISHED).inc()
            raise
        last = update(reader.finish(has_stopped), reader.tokens[sent:])
        sampled, cached = sampled + reader.sampled, cached if choice else sampler.cached
        exchange.tokens = {"prompt": len(first.prompt), "cached": cached or 0, "sampled": sampled}
        report.add_sampling_changes(sampler.suspended, only="redraws")
        report.add_turn(choice, reader, request_id)
        reason = reader.finish_reason(has_stopped)
        stop, counts = reader.stops.matched, (reasoning.total, cached)
        yield last._replace(ending=Finish(reason, stop, sampled, report.to_json(), *counts))


@asynccontextmanager
async def _in_slot(adapter: Adapter, draw: Draw) -> AsyncIterator[Draw]:
    """One time-out covers the wait for a slot, and that for the engine's first event."""

    def stop_clock() -> None:
        if not clock.expired():
            clock.reschedule(None)

    async with (
        waiting_for_slot(adapter.upstream.timeout) as clock,
        adapter.lease(draw.prompt, draw.cache_salt) as lease,
    ):
        yield draw._replace(lease=lease, on_begun=stop_clock)


def _feed(reader: TurnReader, tokens: list[int], has_stops: bool) -> list[Event]:
    """Up to the token that completes a stop string."""
    if not has_stops:
        return reader.feed(tokens)
    return [e for token in tokens if not reader.stops.matched for e in reader.feed((token,))]
