"""The structured-output backend: the part that runs inside the engine.

An exception in the scheduler kills the engine, and with it every request. So whatever goes
wrong here, one request loses its mask and runs on.
"""

import copy
import json
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache
from typing import cast

from harmony_guard.constraints.limits import stop_clock
from harmony_guard.decoding.fail_open import FailOpenGuard
from harmony_guard.engines.vllm import compat
from harmony_guard.engines.vllm.channels import EnginePlan
from harmony_guard.engines.vllm.compat.engine import (
    AsyncScheduler,
    EngineCore,
    EngineCoreRequest,
    Request,
    SamplingParams,
    Scheduler,
    StructuredOutputGrammar,
    StructuredOutputManager,
    StructuredOutputsParams,
    VllmConfig,
    allocate_bitmask,
    has_old_runner,
    refresh_stop_tokens,
)
from harmony_guard.engines.vllm.engine_core.grammar import Grammar
from harmony_guard.engines.vllm.engine_core.scheduler import SchedulerHooks
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.params import params_for, raw_request
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.serving import background, guards, log
from harmony_guard.serving.checker import TurnChecker
from harmony_guard.serving.planner import plan
from harmony_guard.serving.settings import NAME, MaskPolicy


class Backend:
    def __init__(self, host: Host, manager: StructuredOutputManager, config: VllmConfig) -> None:
        self._host, self._manager, self._config = host, manager, config
        self._in_lockstep = not manager._use_async_grammar_compilation
        """Each rank has a scheduler, and all must decide alike and in the same step."""
        if self._in_lockstep:
            stop_clock()
        self._hooks: SchedulerHooks | None = None
        self._constraint = StructuredOutputsParams(grammar=NAME)
        """What makes vLLM ask for a request's mask."""
        self._constraint._backend = NAME
        allocate_bitmask(manager, config)
        compat.wrap(manager, "grammar_init", _grammar_init)
        if config.parallel_config.pipeline_parallel_size > 1:
            compat.wrap(manager, "grammar_bitmask", _copied)

    def admit(
        self,
        stock: Callable[..., tuple[Request, int]],
        core: EngineCore,
        request: EngineCoreRequest,
    ) -> tuple[Request, int]:
        """Every front end's requests pass here, the Rust one's too, with their prompt."""
        grammar = None if request.resumable else self._prepare(core, request)
        if grammar is None or request.sampling_params is None:
            return stock(core, request)
        params = request.sampling_params = copy.copy(request.sampling_params)
        params.structured_outputs = self._constraint
        request.reasoning_ended = True  # Mask from the first token.
        if self._in_lockstep and isinstance(grammar, Future):
            grammar.exception()
        admitted, wave = stock(core, request)
        assert admitted.structured_output_request is not None
        admitted.structured_output_request.grammar = grammar
        return admitted, wave

    def _prepare(
        self, core: EngineCore, request: EngineCoreRequest
    ) -> Grammar | Future[StructuredOutputGrammar] | None:
        """Start to compile the request's grammar, if it is to have one."""
        if (params := request.sampling_params) is None:
            return None
        prompt = () if request.prompt_token_ids is None else request.prompt_token_ids
        name, sent, spec = request.request_id, None, None
        try:
            sent = EnginePlan.of(params)
            if sent is None or sent.policy is None:  # Such as from the Rust front end.
                settings = self._host.settings_for(params, sent)
                raw = raw_request(self._host, settings, params, prompt, compiles_schemas=False)
                request.sampling_params = params_for(plan(raw), params)
                sent = EnginePlan.of(request.sampling_params)
            refresh_stop_tokens(request.sampling_params or params)
            if sent is None or not sent.spec:
                return None
            spec = _read_spec(sent.spec)
        except SpecError as error:
            log.warn("refused", f"refused: {error}", name)
            return _failed(error)
        except Exception as error:
            log.warn_of_error("admit", error)
            if params.structured_outputs is not None:
                return None  # vLLM can still enforce the client's own constraint.

        if self._hooks is None:  # An engine that guards nothing keeps its scheduler as it is.
            self._hooks = SchedulerHooks(
                cast(Scheduler, core.scheduler), self._manager, self._config
            )
        always = sent is not None and sent.settings.mask is MaskPolicy.ALWAYS
        # vLLM would mask it too, and take logprobs after that: the odds among the client's options.
        is_constrained = spec and (spec.is_constrained or not spec.may_answer)
        is_scored = is_constrained and params.num_logprobs is not None
        reason = None if always else "logprobs" if is_scored else self._why_no_redraws(core, params)

        def build() -> Grammar:
            guard = FailOpenGuard(failure="admit")
            if spec and sent and sent.policy:
                guard = guards.new_guard(spec, sent.policy, prompt, name)
            checker = TurnChecker(guard, always, reason, params.min_tokens)
            return Grammar(checker, sent is not None and sent.number is not None)

        if spec and guards.is_slow(spec, prompt):
            return background.submit(build, spec.is_constrained)
        try:  # Most requests have nothing to compile, and must not queue behind those that do.
            return build()
        except SpecError as error:
            return _failed(error)

    def _why_no_redraws(self, core: EngineCore, params: SamplingParams) -> str | None:
        """Why rewinding this request is not known to be safe."""
        scores_prompt = (params.prompt_logprobs, params.prompt_logprob_token_ids)
        if type(scheduler := core.scheduler) not in (Scheduler, AsyncScheduler):
            return "custom_scheduler"  # Even a subclass may preempt in its own way.
        assert isinstance(scheduler, Scheduler)
        reasons = {
            # The scheduler asserts that a step with such scores has a token.
            "prompt_logprobs": any(each is not None for each in scores_prompt),
            # A preemption tells each connector that the request has left the workers.
            "kv_connector": scheduler.connector is not None,
            "ec_connector": scheduler.ec_connector is not None,
            "routed_experts": scheduler.aux_output_connector is not None,
            "pipeline_parallel": self._config.parallel_config.pipeline_parallel_size > 1,
            "v1_model_runner": has_old_runner(self._config),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)


@lru_cache(maxsize=16)  # The choices of a request, and most of a batch, have the same.
def _read_spec(arguments: bytes) -> TurnSpec:
    return TurnSpec(**json.loads(arguments))


def _failed(error: SpecError) -> Future[StructuredOutputGrammar]:
    """vLLM answers an error from `admit` with a 500, and one from a grammar with a 400."""
    future: Future[StructuredOutputGrammar] = Future()
    future.set_exception(error)
    return future


def _grammar_init(stock: Callable[[Request], None], request: Request) -> None:
    """`admit` has started the compile. vLLM's interface would not show it the prompt."""
    constraint = request.sampling_params and request.sampling_params.structured_outputs
    if not constraint or constraint._backend != NAME:
        stock(request)


def _copied(stock: Callable[..., object], *args: object) -> object:
    """vLLM reuses one buffer, which an earlier step may still be sending to its workers."""
    return copy.copy(stock(*args))
