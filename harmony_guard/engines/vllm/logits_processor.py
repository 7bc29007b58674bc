"""The guard behind vLLM's public `--logits-processors` flag.

It runs in the worker, where an exception ends the engine. So whatever goes wrong for a request
takes that request's mask away, with a line in the log, and nothing else.
"""

import sys
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from harmony_guard.constraints.limits import stop_clock
from harmony_guard.decoding.closers import plan_move
from harmony_guard.decoding.fail_open import FailOpenGuard
from harmony_guard.decoding.guard import Guard, current_row, warm_up
from harmony_guard.decoding.masker import Masker
from harmony_guard.engines.vllm import compat
from harmony_guard.engines.vllm.channels import PROCESSOR, EnginePlan
from harmony_guard.engines.vllm.compat.engine import SamplingParams, VllmConfig
from harmony_guard.engines.vllm.compat.worker import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.params import raw_request
from harmony_guard.protocol import forms
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.rows import Bitmask
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.serving import log
from harmony_guard.serving.planner import plan
from harmony_guard.serving.settings import GuardSettings, Mode

# A processor cannot hold a request back, so the whole batch waits while its schemas compile.
_MAX_SCHEMAS = 32
_MAX_SCHEMA_CHARACTERS = 2**16


@dataclass
class _Request:
    params: SamplingParams
    guard: FailOpenGuard | None = None
    """Made at its first step: until then its tokens cannot be read."""
    prompt_length: int = 0


class _Step(NamedTuple):
    rows: dict[int, list[tuple[int, int]]]
    """By slot: the index and the input token of each row. All tokens but the first are drafts."""
    committed: dict[int, tuple[int, list[int]]]
    """By slot: how many tokens it holds, and the last of them. For a new request, all of them."""


class HarmonyLogitsProcessor(LogitsProcessor):
    """Applies the grammar and the budget. Parsing and sampling stay as vLLM has them."""

    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        if (model_type := vllm_config.model_config.hf_config.model_type) != "gpt_oss":
            raise ValueError(f"harmony-guard is for gpt_oss models, and this is {model_type}")
        compat.check("worker")
        if vllm_config.parallel_config.tensor_parallel_size > 1:
            stop_clock()  # Every rank samples for itself, and all must have the same mask.
        settings = GuardSettings.from_environment(Mode.GUARD)
        self._host = Host(settings, vllm_config.model_config.max_model_len)
        self._tokens_per_step = 1 + vllm_config.num_speculative_tokens
        self._states = req_states
        self._requests: dict[int, _Request] = {}
        self._masker = Masker(req_states.vocab_size, req_states.device)
        # Build the tables and the kernel now: later, every running request would wait for them.
        warm_up()
        logits = torch.zeros(
            1, req_states.vocab_size, dtype=torch.float32, device=req_states.device
        )
        self._masker.apply(logits, [current_row(Guard())], lambda row: None)

    @classmethod
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        """Runs in the API process, where a `SpecError` is a 400. The worker could only log it."""
        host = Host(GuardSettings.from_environment(Mode.GUARD), sys.maxsize)
        EnginePlan(host.settings.for_request(sampling_params.extra_args)).put_on(
            sampling_params, PROCESSOR
        )
        if _wants_mask(host, sampling_params):
            _new_guard(host, sampling_params, forms.to_tokens(forms.OPENING))

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        self._requests.pop(req_idx, None)
        try:
            if _wants_mask(self._host, sampling_params):
                self._requests[req_idx] = _Request(sampling_params)
        except Exception as error:
            _log_failure(error)
        return req_idx in self._requests

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        slots = [slot for slot in ctx.idx_mapping_np.tolist() if slot in self._requests]
        if slots:
            try:
                self._mask(logits, self._read(ctx, slots))
            except Exception as error:
                _log_failure(error)
                for slot in slots:
                    self._requests.pop(slot, None)
        return logits

    def _read(self, ctx: LogitsContext, slots: list[int]) -> _Step:
        """Bring the tokens that the step needs to the host, in one copy."""
        history, order = self._states.all_token_ids.gpu, ctx.idx_mapping.long()
        lengths = self._states.total_len.gpu[order]
        recent = lengths[:, None] + torch.arange(-self._tokens_per_step, 0, device=order.device)
        new = [slot for slot in slots if self._requests[slot].guard is None]
        parts = [
            ctx.expanded_idx_mapping,
            ctx.input_ids,
            lengths,
            history[order[:, None], recent.clamp(min=0)].flatten(),
            # A request that was preempted comes back as a new one, with its output so far.
            *(history[slot, : self._states.prefill_len.np[slot]] for slot in new),
        ]
        values = self._masker.read(torch.cat([part.int() for part in parts]))
        ends = np.cumsum([len(part) for part in parts])
        row_slots, inputs, totals, tails, *wholes = np.split(values, ends[:-1])

        rows: dict[int, list[tuple[int, int]]] = {slot: [] for slot in slots}
        for row, (slot, token) in enumerate(zip(row_slots.tolist(), inputs.tolist(), strict=True)):
            if slot in rows:
                rows[slot].append((row, token))
        latest = zip(totals.tolist(), tails.reshape(len(totals), -1).tolist(), strict=True)
        committed = dict(zip(ctx.idx_mapping_np.tolist(), latest, strict=True))
        for slot, whole in zip(new, wholes, strict=True):
            committed[slot] = len(whole), whole.tolist()
        return _Step(rows, committed)

    def _mask(self, logits: torch.Tensor, step: _Step) -> None:
        masks: list[Bitmask | None] = [None] * len(logits)
        closers: list[int | None] = [None] * len(logits)
        temperatures = [1.0] * len(logits)
        owners: dict[int, FailOpenGuard] = {}
        for slot, rows in step.rows.items():
            try:
                if guard := self._catch_up(slot, *step.committed[slot]):
                    own = _masks_after(guard, [token for _, token in rows[1:]])
                    for (row, _), (mask, closer) in zip(rows, own, strict=True):
                        masks[row], closers[row], owners[row] = mask, closer, guard
                        temperatures[row] = self._requests[slot].params.temperature
                    continue
            except Exception as error:
                _log_failure(error)
            del self._requests[slot]
        move = plan_move(logits, masks, closers, temperatures)
        self._masker.apply(logits, masks, lambda row: owners[row].note_no_legal_token())
        if move:
            move.write(logits)

    def _catch_up(self, slot: int, length: int, tokens: list[int]) -> FailOpenGuard | None:
        """The request's guard, past every committed token. None if it runs unguarded."""
        request = self._requests[slot]
        if request.guard is None:
            request.prompt_length = int(self._states.prompt_len.np[slot])
            prompt = tokens[: request.prompt_length]
            if not (new := _new_guard(self._host, request.params, prompt)):
                return None
            request.guard = FailOpenGuard(new, _log_lost_mask)
        guard = request.guard
        unseen = length - request.prompt_length - guard.length
        if not 0 <= unseen <= len(tokens):
            raise RuntimeError(f"{unseen} tokens were committed in one step")
        for token in tokens[len(tokens) - unseen :]:
            guard.append(token)
        if guard.mask() is None:
            guard.abandon()
            return None
        return guard


def _masks_after(
    guard: FailOpenGuard, drafts: list[int]
) -> list[tuple[Bitmask | None, int | None]]:
    """The mask and the closer before any draft, and after each. The guard is left as it was."""
    length, masks = guard.length, [(guard.mask(), guard.due_closer())]
    for token in drafts:
        guard.append(token)
        masks.append((guard.mask(), guard.due_closer()))
    guard.truncate(length)
    return masks


def _wants_mask(host: Host, params: SamplingParams) -> bool:
    settings = host.settings_for(params, EnginePlan.of(params, PROCESSOR))
    backends = EnginePlan.of(params)
    if settings.mode is not Mode.GUARD or (backends and backends.settings.mode is not Mode.OFF):
        return False
    if params.structured_outputs is not None:
        # vLLM has masked the logits for the client already, and two masks could leave no token.
        _log_stand_down("structured_outputs", "it brings its own structured_outputs")
    return params.structured_outputs is None


def _new_guard(host: Host, params: SamplingParams, prompt: list[int]) -> Guard | None:
    sent = EnginePlan.of(params, PROCESSOR)
    request = raw_request(host, host.settings_for(params, sent), params, prompt)
    _check_compile_cost(TurnSpec(**request.arguments or {}))
    planned = plan(request)
    if planned.unenforced:
        log.warn_of_gaps(planned.unenforced)
    # vLLM's profiling and warm-up passes have made-up prompts, and come through no front end.
    if planned.stood_down and (sent or planned.settings.mode is not Mode.OFF):
        _log_stand_down(planned.stood_down, planned.stood_down)
    spec = planned.guarded_spec
    return Guard(spec, prompt=prompt, policy=planned.policy) if spec else None


def _check_compile_cost(spec: TurnSpec) -> None:
    constraints = {spec.answer_constraint, *(tool.constraint for tool in spec.functions.values())}
    sizes = [len(constraint.source) for constraint in constraints if constraint]
    if len(sizes) > _MAX_SCHEMAS or sum(sizes) > _MAX_SCHEMA_CHARACTERS:
        raise SpecError(
            f"the logits processor enforces up to {_MAX_SCHEMAS} schemas of "
            f"{_MAX_SCHEMA_CHARACTERS} characters in all, and this request has {len(sizes)} of "
            f"{sum(sizes)}. Make fewer tools strict, or serve with the harmony_guard backend"
        )


def _log_stand_down(topic: str, reason: str) -> None:
    log.warn(f"processor {topic}", f"the logits processor leaves a request unmasked: {reason}")


def _log_lost_mask(reason: str, error: Exception | None) -> None:
    _log_failure(error) if error else _log_stand_down("mask", reason)


def _log_failure(error: Exception) -> None:
    if isinstance(error, SpecError):
        _log_stand_down("spec", str(error))
    else:
        log.warn_of_error("logits processor", error)
