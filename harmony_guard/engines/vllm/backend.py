"""The structured-output backend: the part that runs inside the engine.

An exception in the scheduler kills the engine, and with it every request. So whatever goes
wrong here, one request loses its mask and runs on.
"""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from harmony_guard.constraints.limits import stop_clock
from harmony_guard.decoding.guard import Guard
from harmony_guard.engines.vllm import compat
from harmony_guard.engines.vllm.channels import Ticket, with_note
from harmony_guard.engines.vllm.compat.engine import (
    EngineCoreRequest,
    Request,
    StructuredOutputGrammar,
    StructuredOutputManager,
    StructuredOutputsParams,
    VllmConfig,
    allocate_bitmask,
    refresh_stop_tokens,
)
from harmony_guard.engines.vllm.grammar import Grammar
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.params import params_for, plan_params
from harmony_guard.protocol import forms
from harmony_guard.protocol.errors import PromptError, SpecError
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.serving import log
from harmony_guard.serving.settings import NAME

_Admit = Callable[[EngineCoreRequest], tuple[Request, int]]


class Backend:
    def __init__(self, host: Host, manager: StructuredOutputManager, config: VllmConfig) -> None:
        self._host = host
        self._in_lockstep = not manager._use_async_grammar_compilation
        """Each rank has a scheduler, and all must decide alike and in the same step."""
        if self._in_lockstep:
            stop_clock()
        # Two queues, so that a request with no schema never waits behind a thousand of them.
        self._header_queue = ThreadPoolExecutor(1, "harmony-guard-headers")
        self._schema_queue = ThreadPoolExecutor(4, "harmony-guard-schemas")
        allocate_bitmask(manager, config)
        compat.wrap(manager, "grammar_init", _grammar_init)
        compat.wrap(manager, "accept_tokens", _accept_tokens)
        if config.parallel_config.pipeline_parallel_size > 1:
            compat.wrap(manager, "grammar_bitmask", _copied)

    def admit(self, stock: _Admit, request: EngineCoreRequest) -> tuple[Request, int]:
        """Every front end's requests pass here, the Rust one's too, with their prompt."""
        grammar = None if request.resumable else self._prepare(request)
        if grammar is None or request.sampling_params is None:
            return stock(request)
        params = request.sampling_params = copy.copy(request.sampling_params)
        params.structured_outputs = StructuredOutputsParams(grammar=NAME)
        params.structured_outputs._backend = NAME
        request.reasoning_ended = True  # Mask from the first token.
        if self._in_lockstep:
            grammar.exception()
        admitted, wave = stock(request)
        assert admitted.structured_output_request is not None
        admitted.structured_output_request.grammar = grammar
        return admitted, wave

    def _prepare(self, request: EngineCoreRequest) -> Future[StructuredOutputGrammar] | None:
        """Plan a request, and start to compile its grammar if it is to have one."""
        if (params := request.sampling_params) is None:
            return None
        prompt, watched = request.prompt_token_ids, False
        try:
            ticket = Ticket.of(params)
            watched = ticket is not None and ticket.watcher is not None
            plan = plan_params(self._host, params, prompt, ticket)
            request.sampling_params = params if ticket and ticket.spec else params_for(plan, params)
            refresh_stop_tokens(request.sampling_params)
        except SpecError as error:
            # vLLM answers an error from here with a 500, and one from a grammar with a 400.
            log.warn("refused", f"a request was refused: {error}")
            refused: Future[StructuredOutputGrammar] = Future()
            refused.set_exception(error)
            return refused
        except Exception as error:
            log.warn_of_error("admit", error)
            if params.structured_outputs is not None:
                return None  # vLLM can still enforce the client's own constraint.
            return self._header_queue.submit(Grammar, None, watched, "admit")
        if (spec := plan.guarded_spec) is None:
            return None
        queue = self._schema_queue if spec.is_constrained else self._header_queue
        return queue.submit(_compile, spec, prompt, watched)


def _compile(spec: TurnSpec, prompt: Sequence[int] | None, watched: bool) -> Grammar:
    try:
        return Grammar(Guard(spec, prompt=prompt), watched)
    except PromptError as error:
        log.warn("bad_prefill", f"a request runs unmasked: {error}")
    except SpecError:
        raise
    except Exception as error:
        log.warn_of_error("compile", error)
        return Grammar(None, watched, "compile")
    if spec.answer_constraint is None:
        return Grammar(None, watched, "bad_prefill")
    # The client's own constraint must still hold: on the new text, as in stock vLLM.
    answer = TurnSpec(response_format=spec.answer_constraint.to_response_format())
    guard = Guard(answer, prompt=forms.write_header(forms.Channel.FINAL))
    return Grammar(guard, watched, "bad_prefill")


def _grammar_init(stock: Callable[[Request], None], request: Request) -> None:
    """`admit` has started the compile. vLLM's interface would not show it the prompt."""
    constraint = request.sampling_params and request.sampling_params.structured_outputs
    if not constraint or constraint._backend != NAME:
        stock(request)


def _accept_tokens(stock: Callable[..., bool], request: Request, tokens: list[int]) -> bool:
    """Only sampled tokens come through here, never drafts, just before their output is made."""
    structured = request.structured_output_request
    if structured is None or not isinstance(grammar := structured.grammar, Grammar):
        return stock(request, tokens)
    grammar.commit(tokens)
    if (note := grammar.take_note()) or request.trace_headers:
        request.trace_headers = with_note(request.trace_headers, note)
    return True


def _copied(stock: Callable[..., object], *args: object) -> object:
    """vLLM reuses one buffer, which an earlier step may still be sending to its workers."""
    return copy.copy(stock(*args))
