"""The guard in vLLM's scheduler: checking each sampled token, and drawing an illegal one again.

A request is masked for as long as it has a `structured_output_request`. Without one it costs the
workers nothing, and its tokens are checked here before the scheduler sees them. So an illegal
token reaches no client, stop check or cached block. To draw again, the request is rewound.
"""

from collections.abc import Callable

from harmony_guard.decoding import utf8
from harmony_guard.engines.vllm import compat
from harmony_guard.engines.vllm.channels import with_status
from harmony_guard.engines.vllm.compat.engine import (
    EngineCoreOutputs,
    ModelRunnerOutput,
    Request,
    Scheduler,
    SchedulerOutput,
    StructuredOutputManager,
    VllmConfig,
)
from harmony_guard.engines.vllm.engine_core.grammar import Grammar
from harmony_guard.engines.vllm.engine_core.rewind import Rewinder
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL
from harmony_guard.serving import log
from harmony_guard.serving.settings import NAME

_Outputs = dict[int, EngineCoreOutputs]
_REVIEW_STEPS = 128


class SchedulerHooks:
    def __init__(
        self, scheduler: Scheduler, manager: StructuredOutputManager, config: VllmConfig
    ) -> None:
        self._scheduler = scheduler
        special = range(FIRST_SPECIAL, config.model_config.get_vocab_size())
        self._is_plain_text = frozenset([*utf8.fragments(), *special]).isdisjoint
        self._tokens_per_step = 1 + config.num_speculative_tokens
        self._in_free_text: set[str] = set()
        """Requests in which any plain text is legal until the next review empties this set."""
        self._steps_to_review = 0
        self._touched: dict[str, tuple[Request, Grammar]] = {}
        """Requests whose mask may change after this step, or that have a status to send."""
        self._stock_accept = manager.accept_tokens
        vars(manager).update(accept_tokens=self._accept_tokens)
        compat.wrap(scheduler, "update_from_output", self._update_from_output)
        if isinstance(scheduler, Scheduler):  # Under any other the mask never comes off.
            self._rewinder = Rewinder(scheduler)
            compat.wrap(scheduler, "_handle_blocked_waiting_request", self._unblock)

    def _unblock(self, stock: Callable[[Request], bool], request: Request) -> bool:
        """vLLM holds a request back until its grammar has compiled. Then the mask can come off."""
        if ready := stock(request):
            structured = request.structured_output_request
            if structured is not None and isinstance(grammar := structured.grammar, Grammar):
                grammar.structured = structured
                self._set_mask(request, grammar)
        return ready

    def _update_from_output(
        self, stock: Callable[..., _Outputs], step: SchedulerOutput, output: ModelRunnerOutput
    ) -> _Outputs:
        in_free_text, is_plain_text = self._in_free_text, self._is_plain_text
        if self._steps_to_review == 0:
            self._steps_to_review = _REVIEW_STEPS
            in_free_text.clear()
        self._steps_to_review -= 1
        for name, tokens in zip(output.req_ids, output.sampled_token_ids or (), strict=False):
            if name not in in_free_text or not is_plain_text(tokens):  # All that most tokens cost.
                self._check(name, tokens)
        outputs = stock(step, output)
        if self._touched:
            self._settle(outputs)
        return outputs

    def _check(self, name: str, tokens: list[int]) -> None:
        request = self._scheduler.requests.get(name)
        grammar: Grammar | None = getattr(request, NAME, None)
        if request is None or grammar is None:
            self._in_free_text.add(name)
            return
        is_discarded = request.drop_stale_output and request.num_stale_output_tokens > 0
        if is_discarded or not tokens:
            return
        checker = grammar.checker
        guard = checker.guard
        if guard.length < request.num_output_tokens:
            guard.skip(request.output_token_ids[guard.length :])
        if (count := checker.check(tokens)) < len(tokens) or grammar.has_news:
            del tokens[count:]
            self._touched[name] = request, grammar
        if guard.runs_free(self._steps_to_review * self._tokens_per_step):
            self._in_free_text.add(name)
        else:
            self._in_free_text.discard(name)

    def _accept_tokens(self, request: Request, tokens: list[int]) -> bool:
        """Only sampled tokens come through here, never drafts. False would fail the request."""
        if (structured := request.structured_output_request) is None:
            return True
        if not isinstance(grammar := structured.grammar, Grammar):
            return self._stock_accept(request, tokens)
        known = len(grammar.checker.interventions)
        grammar.checker.commit(tokens)
        for kind, position in grammar.checker.interventions[known:]:
            log.warn(kind, f"stepped in at token {position} ({kind})", request.request_id)
        if not grammar.checker.always or grammar.has_news:
            self._touched[request.request_id] = request, grammar
        return True

    def _settle(self, outputs: _Outputs) -> None:
        touched, self._touched = self._touched, {}
        for request, grammar in touched.values():
            if not request.is_finished():
                if grammar.checker.has_strayed:
                    grammar.checker.redraw()
                    self._rewinder.rewind(request)
                self._set_mask(request, grammar)
        if news := {name: grammar for name, (_, grammar) in touched.items() if grammar.has_news}:
            for output in (each for client in outputs.values() for each in client.outputs):
                if changed := news.get(output.request_id):
                    output.trace_headers = with_status(output.trace_headers, changed.take_status())

    def _set_mask(self, request: Request, grammar: Grammar) -> None:
        """Put the mask on or take it off. Only a request without one carries its grammar."""
        if grammar.structured is not None:
            masked = grammar.checker.wants_mask
            request.structured_output_request = grammar.structured if masked else None
            setattr(request, NAME, None if masked else grammar)
            self._in_free_text.discard(request.request_id)
