"""One HTTP request in mode `guard` or `repair`, from its first generation to its report."""

import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

from vllm.engine.protocol import EngineClient
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import SamplingParams

from harmony_guard.decoding.budget import Budget
from harmony_guard.engines.vllm import metrics
from harmony_guard.engines.vllm.backend import read_failure_note
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.metrics import Outcome
from harmony_guard.engines.vllm.options import SPEC_KEY, WATCHED_KEY, Mode
from harmony_guard.engines.vllm.params import apply_sampling_policy
from harmony_guard.engines.vllm.plan import Plan, make_plan
from harmony_guard.engines.vllm.reading import Reading
from harmony_guard.engines.vllm.report import Report
from harmony_guard.protocol.prompt import open_message
from harmony_guard.protocol.spec import TurnSpec

Outputs = AsyncGenerator[RequestOutput, None]


class _Generation(NamedTuple):
    prompt: Sequence[int]
    params: SamplingParams
    plan: Plan
    spec: TurnSpec | None
    """For the parser. Unlike the engine's, it has the schemas that are not strict."""
    first_choice: int = 0


class Exchange:
    """Stands in for the engine client, so that it sees every generation of its request.

    Args:
        plan: what was decided from the request's own fields.
        raw: the request has prompts in place of messages, so each prompt decides for itself.
    """

    def __init__(self, engine: EngineClient, host: Host, plan: Plan, *, raw: bool = False) -> None:
        self.engine = engine
        self._host = host
        self._plan = plan
        self._raw = raw
        self._started = self._running = 0
        self.next_spec = plan.spec
        """For the generations that follow a built-in's result."""
        self.report = Report(plan.options.mode)
        self.was_cut = False
        """Whether a turn has ended inside a message."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    @property
    def finished(self) -> bool:
        """Whether every generation that has been started is over."""
        return self._started > 0 and self._running == 0

    def generate(self, prompt: Any, params: SamplingParams, *args: Any, **kwargs: Any) -> Outputs:
        spec = self.next_spec if self._started else self._plan.spec
        params.extra_args = {**(params.extra_args or {}), WATCHED_KEY: 1}
        if not self._raw:
            params.extra_args[SPEC_KEY] = json.dumps(spec.to_dict() if spec else {})
        tokens = prompt.get("prompt_token_ids") or []
        plan = make_plan(self._host.options, params, tokens, self._host.max_model_len)
        if self._raw:
            self.report.add_sampling_changes(apply_sampling_policy(plan, params))
            generation = _Generation(tokens, params, plan, plan.spec, self._started)
        else:
            plan = plan._replace(stood_down=self._plan.stood_down or plan.stood_down)
            generation = _Generation(tokens, params, plan, spec)
        return self._start(generation, self.engine.generate(prompt, params, *args, **kwargs))

    def read_beams(self, outputs: Outputs, prompt: Any, width: int) -> Outputs:
        """Beam search makes its own requests to the engine. Only its result comes through here."""
        tokens = prompt.get("prompt_token_ids") or []
        params, plan = SamplingParams(n=width), self._plan
        if open_message(tokens) is None:
            plan = Plan(plan.options.in_mode(Mode.OFF), stood_down="not_harmony")
        return self._start(_Generation(tokens, params, plan, plan.spec, self._started), outputs)

    def _start(self, generation: _Generation, outputs: Outputs) -> Outputs:
        self._started += generation.params.n
        self._running += generation.params.n
        return self._read(generation, outputs)

    async def _read(self, generation: _Generation, outputs: Outputs) -> Outputs:
        readings: dict[int, Reading] = {}
        unfinished = generation.params.n
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    for choice in output.outputs:
                        self._read_choice(generation, choice, readings)
                        self._running -= choice.finish_reason is not None
                        unfinished -= _ran_to_its_end(choice)
                    yield output
        finally:
            if unfinished > 0:
                mode = generation.plan.options.mode
                metrics.REQUESTS.labels(mode, Outcome.UNFINISHED).inc(unfinished)

    def _read_choice(
        self, generation: _Generation, choice: CompletionOutput, readings: dict[int, Reading]
    ) -> None:
        failure, choice.stop_reason = read_failure_note(choice.stop_reason)
        if self._raw and generation.plan.options.mode is Mode.OFF:
            if _ran_to_its_end(choice):
                self.report.add_unread_turn(generation.plan.stood_down)
            return
        with metrics.contained("parser"):
            if choice.index not in readings:
                prompt, params, _, spec, _ = generation
                readings[choice.index] = Reading(spec, params, prompt)
            readings[choice.index].read(choice)
            if _ran_to_its_end(choice):
                self._add_to_report(generation, choice.index, readings[choice.index], failure)
            return
        raise RuntimeError("harmony-guard failed to read this output; the server's log says where")

    def _add_to_report(
        self, generation: _Generation, index: int, reading: Reading, failure: str | None
    ) -> None:
        options, spec, stood_down = generation.plan
        if failure in metrics.HOOKS:
            metrics.ERRORS.labels(failure).inc()
            failure = "internal_error"
        stood_down = stood_down or failure
        masked = options.mode is Mode.GUARD and not stood_down
        cut = bool(masked and spec and Budget(spec).cut_reasoning(reading.tokens, reading.written))
        self.was_cut |= not all(message.complete for message in reading.turn.messages)
        self.report.add_turn(generation.first_choice + index, reading.turn, stood_down, cut)


def _ran_to_its_end(choice: CompletionOutput) -> bool:
    return choice.finish_reason not in (None, "abort", "error")
