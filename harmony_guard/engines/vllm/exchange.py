"""One HTTP request in mode `guard` or `repair`, from its first generation to its report."""

from collections.abc import Callable, Iterator
from contextlib import aclosing
from typing import Any

from harmony_guard.engines.vllm.compat.api import EngineClient, tokens_input
from harmony_guard.engines.vllm.compat.engine import SamplingParams
from harmony_guard.engines.vllm.generation import Generation, Outputs
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.outputs import Watcher
from harmony_guard.engines.vllm.params import params_for
from harmony_guard.parsing.bodies import Allowance
from harmony_guard.serving import metrics
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.report import Report
from harmony_guard.serving.settings import Mode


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
        self._allowance = Allowance()
        self.report = Report(mode, host.recorder)
        self.withheld = 0
        """How many sampled tokens the client does not get."""
        self.was_cut = False
        """Whether a turn has ended inside a message."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    @property
    def finished(self) -> bool:
        """Whether every generation that has been started is over."""
        return self._started > 0 and self._running == 0

    def generate(
        self, prompt: Any, params: SamplingParams, request_id: str, **rest: Any
    ) -> Outputs:
        def send(watcher: Watcher, prompt: Any, name: str) -> Outputs:
            params = params_for(watcher.plan, watcher.params, watcher.number)
            return self.engine.generate(prompt, params, name, **rest)

        def resume(watcher: Watcher, choice: int) -> Outputs:
            longer = tokens_input(list(watcher.prompt), cache_salt=prompt.get("cache_salt"))
            return send(watcher, longer, f"{request_id}-retry-{choice}")

        watcher = self.watch(prompt, params)
        return self.read(watcher, send(watcher, prompt, request_id), resume)

    def watch(self, prompt: Any, params: SamplingParams) -> Watcher:
        tokens = prompt.get("prompt_token_ids") or []
        plan = next(self._plans).for_prompt(tokens, self._host.room(tokens, params.max_tokens))
        plan = plan._replace(allowance=self._allowance)
        self.report.add_plan(plan)
        return Watcher(plan, params, tokens)

    def read(
        self,
        watcher: Watcher,
        outputs: Outputs,
        resume: Callable[[Watcher, int], Outputs] | None = None,
    ) -> Outputs:
        first_choice = self._started if self._raw else 0
        self._started += watcher.params.n
        self._running += watcher.params.n
        if self._raw and watcher.plan.settings.mode is Mode.OFF:
            return self._count(watcher, None, outputs)
        generation = Generation(watcher, resume, self._host.max_model_len)
        return self._count(watcher, first_choice, generation.read(outputs))

    async def _count(self, watcher: Watcher, first_choice: int | None, outputs: Outputs) -> Outputs:
        """`first_choice` is None for turns that nothing reads."""
        unfinished = watcher.params.n
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    for choice in output.outputs:
                        self._running -= choice.finish_reason is not None
                        if choice.finish_reason in (None, "abort", "error"):
                            continue
                        unfinished -= 1
                        if first_choice is None:
                            self.report.add_unread_turn(watcher.plan.stood_down)
                            continue
                        reader = watcher.reader(choice.index)
                        self.withheld += reader.sampled - len(reader.tokens)
                        self.was_cut |= not all(each.complete for each in reader.turn.messages)
                        self.report.add_turn(first_choice + choice.index, reader, output.request_id)
                    yield output
        finally:
            if unfinished > 0:
                mode = watcher.plan.settings.mode
                metrics.REQUESTS.labels(mode, metrics.TurnOutcome.UNFINISHED).inc(unfinished)
