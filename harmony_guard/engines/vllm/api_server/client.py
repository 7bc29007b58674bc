"""One HTTP request in mode `guard` or `repair`, from its first generation to its report."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from typing import Any

from harmony_guard.engines.vllm.api_server.admission import Source
from harmony_guard.engines.vllm.api_server.joining import JoinedOutputs, Outputs
from harmony_guard.engines.vllm.api_server.outputs import TrackedRequest
from harmony_guard.engines.vllm.channels import ReadTokens
from harmony_guard.engines.vllm.compat.api import BeamSearchParams, EngineClient, tokens_input
from harmony_guard.engines.vllm.compat.engine import SamplingParams
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.params import params_for
from harmony_guard.parsing.bodies import Allowance
from harmony_guard.parsing.events import Event
from harmony_guard.serving import metrics
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.report import Report
from harmony_guard.serving.settings import GuardSettings, Mode


class GuardedClient:
    """Stands in for the engine client, so that it sees every generation of its request.

    `settings` are the request's own. If it is `raw`, its generations are prompts, whose text no
    parser reads.
    """

    def __init__(
        self, engine: EngineClient, host: Host, settings: GuardSettings, source: Source, raw: bool
    ) -> None:
        self.engine, self.host, self.settings, self.source = engine, host, settings, source
        self.plans: Iterator[Plan] = iter(())
        """One for each generation: a prompt of a batch, or a pass of a tool loop."""
        self._raw = raw
        self._started = self._running = 0
        self._allowance = Allowance()
        recorder = None
        if host.capture and source.body:
            recorder = host.capture.recorder(source.route, source.body, source.is_batch_line)
        self.report = Report(settings.mode, recorder)
        self.withheld = 0
        """How many sampled tokens the client does not get."""
        self.prompt: Sequence[int] = ()
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        """These three are of the latest generation."""
        self.on_events: Callable[[list[Event]], None] = lambda _: None
        """Gets those of each output before vLLM's handler does."""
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
        def send(tracked: TrackedRequest, prompt: Any, name: str) -> Outputs:
            params = params_for(tracked.plan, tracked.params, tracked.number)
            return self.engine.generate(prompt, params, name, **rest)

        def resume(tracked: TrackedRequest, choice: int) -> Outputs:
            longer = tokens_input(list(tracked.prompt), cache_salt=prompt.get("cache_salt"))
            return send(tracked, longer, f"{request_id}-retry-{choice}")

        tracked = self._track(prompt, params)
        return self._read(tracked, send(tracked, prompt, request_id), resume)

    def search(
        self, stock: Callable[..., Outputs], *, prompt: Any, params: BeamSearchParams, **rest: Any
    ) -> Outputs:
        """A beam search makes its own requests, which we leave alone."""
        tracked = self._track(prompt, SamplingParams(n=params.beam_width))
        return self._read(tracked, stock(prompt=prompt, params=params, **rest))

    def _track(self, prompt: Any, params: SamplingParams) -> TrackedRequest:
        tokens = self.prompt = prompt.get("prompt_token_ids") or []
        plan = next(self.plans).for_prompt(tokens, self.host.room(tokens, params.max_tokens))
        self.report.add_plan(plan)
        return TrackedRequest(plan, params, tokens, self._allowance)

    def _read(
        self,
        tracked: TrackedRequest,
        outputs: Outputs,
        resume: Callable[[TrackedRequest, int], Outputs] | None = None,
    ) -> Outputs:
        first_choice = self._started if self._raw else 0
        self._started += tracked.params.n
        self._running += tracked.params.n
        if self._raw and tracked.plan.settings.mode is Mode.OFF:
            return self._count(tracked, None, outputs)
        generation = JoinedOutputs(tracked, resume, self.host.max_model_len)
        return self._count(tracked, first_choice, generation.read(outputs))

    async def _count(
        self, tracked: TrackedRequest, first_choice: int | None, outputs: Outputs
    ) -> Outputs:
        """`first_choice` is None for turns that nothing reads."""
        unfinished = tracked.params.n
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    for choice in output.outputs:
                        if isinstance(choice.token_ids, ReadTokens):
                            self.on_events(choice.token_ids.events)
                        self.finish_reason = choice.finish_reason
                        self.stop_reason = choice.stop_reason
                        self._running -= choice.finish_reason is not None
                        if choice.finish_reason in (None, "abort", "error"):
                            continue
                        unfinished -= 1
                        if first_choice is None:
                            self.report.add_unread_turn(tracked.plan.stood_down)
                            continue
                        reader = tracked.reader(choice.index)
                        self.withheld += reader.sampled - len(reader.tokens)
                        self.was_cut |= not all(each.complete for each in reader.turn.messages)
                        self.report.add_turn(first_choice + choice.index, reader, output.request_id)
                    yield output
        finally:
            if unfinished > 0:
                mode = tracked.plan.settings.mode
                metrics.REQUESTS.labels(mode, metrics.TurnOutcome.UNFINISHED).inc(unfinished)
