"""The structured-output backend: the part that runs inside the engine.

An exception in the scheduler kills the engine, and with it every request. So whatever goes
wrong here, one request loses its mask and runs on.
"""

import copy
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from harmony_guard.decoding.guard import Guard
from harmony_guard.engines.vllm import log
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.options import Mode
from harmony_guard.engines.vllm.params import planned
from harmony_guard.engines.vllm.plan import make_plan
from harmony_guard.protocol.errors import PromptError, SpecError
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import encode

_NOTE = "harmony_guard failed "
_OPEN_ANSWER = encode("<|start|>assistant<|channel|>final<|message|>")


class Grammar(StructuredOutputGrammar):
    """A `Guard` as vLLM's scheduler drives it. Once it has failed, it allows everything."""

    def __init__(self, guard: Guard | None, failure: str | None = None) -> None:
        self._guard = guard
        self._accepted = 0
        self.failure = failure
        """The hook that raised, or another reason why the turn is not guarded."""

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        try:
            if self._guard is not None:
                self._guard.fill_mask(_as_array(bitmask)[batch_index])
                return
        except Exception as error:
            self._fail("mask", error)
        bitmask[batch_index] = -1

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        """Draft tokens come through here too, so a refusal is not yet a failure."""
        count = self._advance(tokens)
        if count < len(tokens):
            self.rollback(count)
        return count == len(tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        count = self._advance(tokens)
        self.rollback(count)
        return tokens[:count]

    def rollback(self, num_tokens: int) -> None:
        try:
            if self._guard is not None:
                self._guard.rollback(num_tokens)
                self._accepted -= num_tokens
        except Exception as error:
            self._fail("rollback", error)

    def is_terminated(self) -> bool:
        return self._guard is None or self._guard.finished

    def reset(self) -> None:
        self.rollback(self._accepted)

    def give_up(self) -> None:
        """A sampled token was refused. The client is better served by the parser than by a 500."""
        self._guard, self.failure = None, "refused_token"
        log.warn(self.failure, "a token got past the mask, so one request goes on without it")

    def _advance(self, tokens: list[int]) -> int:
        """Accept tokens up to the first that is refused, and say how many that was."""
        try:
            if self._guard is not None:
                for count, token in enumerate(tokens):
                    if not self._guard.accept(token):
                        return count
                    self._accepted += 1
        except Exception as error:
            self._fail("accept", error)
        return len(tokens)

    def _fail(self, hook: str, error: Exception) -> None:
        self._guard, self.failure = None, hook
        log.warn_of_error(hook, error)


@lru_cache(maxsize=1)
def _as_array(bitmask: torch.Tensor) -> npt.NDArray[np.int32]:
    """The scheduler keeps one bitmask, and indexing it as a tensor costs more than a mask."""
    return bitmask.numpy()


class Admission(NamedTuple):
    params: SamplingParams
    grammar: Future[StructuredOutputGrammar] | None = None


class Backend:
    def __init__(self, host: Host, in_lockstep: bool) -> None:
        """`in_lockstep`: several schedulers must see a grammar become ready in the same step."""
        self._host = host
        self._in_lockstep = in_lockstep
        # Two queues, so that a request with no schema never waits behind a thousand of them.
        self._header_queue = ThreadPoolExecutor(1, "harmony-guard-headers")
        self._schema_queue = ThreadPoolExecutor(4, "harmony-guard-schemas")
        log.logger.info("harmony-guard: the default mode is %s", host.options.mode)

    def admit(self, request: EngineCoreRequest) -> Admission | None:
        """Plan a request and start to compile its grammar. None leaves it as it is."""
        params, prompt = request.sampling_params, request.prompt_token_ids
        if params is None or request.resumable:
            return None
        try:
            plan = make_plan(self._host.options, params, prompt, self._host.max_model_len)
            if plan.stood_down and plan.options.mode is Mode.REPAIR:
                log.warn(plan.stood_down, f"a request runs unmasked: {plan.stood_down}")
            if plan.options.mode is Mode.OFF:
                return None
            params = planned(params, plan)
            if plan.options.mode is Mode.REPAIR or not (spec := plan.spec):
                return Admission(params)
        except SpecError as error:
            # vLLM answers an error from here with a 500, and one from a grammar with a 400.
            log.warn("refused", f"a request was refused: {error}")
            refused: Future[StructuredOutputGrammar] = Future()
            refused.set_exception(error)
            return Admission(copy.copy(params), refused)
        except Exception as error:
            log.warn_of_error("admit", error)
            if params.structured_outputs is not None:
                return None  # vLLM can still enforce the client's own constraint.
            unmasked = self._start(self._header_queue, lambda: Grammar(None, "admit"))
            return Admission(copy.copy(params), unmasked)

        def build() -> Grammar:
            try:
                return _compile(spec, prompt)
            except SpecError:
                raise
            except Exception as error:
                log.warn_of_error("compile", error)
                return Grammar(None, "compile")

        queue = self._schema_queue if spec.is_constrained else self._header_queue
        return Admission(params, self._start(queue, build))

    def _start(
        self, queue: Executor, build: Callable[[], StructuredOutputGrammar]
    ) -> Future[StructuredOutputGrammar]:
        future = queue.submit(build)
        if self._in_lockstep:
            future.exception()
        return future


def _compile(spec: TurnSpec, prompt: Sequence[int] | None) -> Grammar:
    try:
        return Grammar(Guard(spec, prompt=prompt))
    except PromptError as error:
        log.warn("bad_prefill", f"a request runs unmasked: {error}")
    if spec.answer_constraint is None:
        return Grammar(None, "bad_prefill")
    # The client's own constraint must still hold: on the new text, as in stock vLLM.
    answer = TurnSpec(response_format=spec.answer_constraint.to_response_format())
    return Grammar(Guard(answer, prompt=_OPEN_ANSWER), "bad_prefill")


def failure_note(failure: str, stop_reason: int | str | None) -> str:
    """A stop reason that also carries a failure: no other field of ours reaches the API process."""
    return _NOTE + json.dumps([failure, stop_reason])


def read_failure_note(stop_reason: int | str | None) -> tuple[str | None, int | str | None]:
    """The failure, if there was one, and the true stop reason."""
    if isinstance(stop_reason, str) and stop_reason.startswith(_NOTE):
        failure, true_reason = json.loads(stop_reason.removeprefix(_NOTE))
        return failure, true_reason
    return None, stop_reason
