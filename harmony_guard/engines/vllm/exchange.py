"""One HTTP request in mode `guard` or `repair`, from its first generation to its report."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from harmony_guard.engines.vllm.channels import ReadTokens
from harmony_guard.engines.vllm.compat.api import CompletionOutput, EngineClient, RequestOutput
from harmony_guard.engines.vllm.compat.engine import SamplingParams
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.outputs import Watcher
from harmony_guard.engines.vllm.params import params_for
from harmony_guard.serving import metrics
from harmony_guard.serving.checker import Note
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.report import Report
from harmony_guard.serving.settings import Mode

Outputs = AsyncGenerator[RequestOutput, None]
_NOT_ENDED = (None, "abort", "error")
_NO_NOTE = Note("engine_not_attached")


class Exchange:
    """Stands in for the engine client, so that it sees every generation of its request.

    Args:
        plans: one for each generation: a prompt of a batch, or a pass of a tool loop.
        raw: the generations are prompts, whose text no parser reads.
    """

    def __init__(
        self, engine: EngineClient, host: Host, mode: Mode, plans: Iterator[Plan], raw: bool
    ) -> None:
        self.engine = engine
        self._host, self._plans, self._raw = host, plans, raw
        self._started = self._running = 0
        self.report = Report(mode)
        self.was_cut = False
        """Whether a turn has ended inside a message."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    @property
    def finished(self) -> bool:
        """Whether every generation that has been started is over."""
        return self._started > 0 and self._running == 0

    def generate(self, prompt: Any, params: SamplingParams, *args: Any, **kwargs: Any) -> Outputs:
        watcher = self.watch(prompt, params)
        params = params_for(watcher.plan, params, watcher.number)
        return self.read(watcher, self.engine.generate(prompt, params, *args, **kwargs))

    def watch(self, prompt: Any, params: SamplingParams) -> Watcher:
        tokens = prompt.get("prompt_token_ids") or []
        plan = next(self._plans).for_prompt(tokens, self._host.room(tokens, params.max_tokens))
        self.report.add_sampling_changes(plan.sampling)
        return Watcher(plan, params, tokens)

    def read(self, watcher: Watcher, outputs: Outputs) -> Outputs:
        first_choice = self._started if self._raw else 0
        self._started += watcher.params.n
        self._running += watcher.params.n
        return self._read(watcher, first_choice, outputs)

    async def _read(self, watcher: Watcher, first_choice: int, outputs: Outputs) -> Outputs:
        unfinished, mode = watcher.params.n, watcher.plan.settings.mode
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    for choice in output.outputs:
                        ended = choice.finish_reason not in _NOT_ENDED
                        if not (self._raw and mode is Mode.OFF):
                            self._read_choice(watcher, choice, first_choice, output.request_id)
                        elif ended:
                            self.report.add_unread_turn(watcher.plan.stood_down)
                        self._running -= choice.finish_reason is not None
                        unfinished -= ended
                    yield output
        finally:
            if unfinished > 0:
                metrics.REQUESTS.labels(mode, metrics.TurnOutcome.UNFINISHED).inc(unfinished)

    def _read_choice(
        self, watcher: Watcher, choice: CompletionOutput, first: int, request_id: str
    ) -> None:
        """Attach the events to the output's ids, and mend its finish reason if a call was cut."""
        with metrics.contained("parser"):
            reader = watcher.reader(choice.index)
            tokens = choice.token_ids = ReadTokens(choice.token_ids)
            tokens.first_position = reader.position
            tokens.events = reader.feed(tokens)
            if choice.finish_reason is None:
                return
            # A client's own stop token cuts the turn. Our stop strings and beam search end it.
            stopped = choice.finish_reason == "stop"
            tokens.events += reader.finish(
                stopped and bool(reader.stops.matched or not choice.stop_reason)
            )
            if stopped and not all(call.complete for call in reader.turn.tool_calls):
                choice.finish_reason = "length"  # Or vLLM would turn it into "tool_calls".
            if choice.finish_reason not in _NOT_ENDED:
                note = watcher.notes.get(
                    choice.index, _NO_NOTE if watcher.plan.guarded_spec else Note()
                )
                self.was_cut |= not all(message.complete for message in reader.turn.messages)
                self.report.add_turn(first + choice.index, reader, note, request_id)
            return
        raise RuntimeError("harmony-guard failed to read this output; the server's log says where")
