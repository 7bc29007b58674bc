"""The logits processor.

transformers tells a processor nothing but the tokens so far. So each step compares them with
the last step's, and rolls every row's guard back to where the two part. That one rule covers
reordered beams and rejected drafts. Tokens that continue nothing begin a new generation.
"""

import warnings
from collections.abc import Sequence
from functools import partial

import numpy as np
import numpy.typing as npt
import torch
from transformers import LogitsProcessor

from harmony_guard.decoding.bodies import validate
from harmony_guard.decoding.closers import plan_move
from harmony_guard.decoding.effect import Effect, Meter
from harmony_guard.decoding.fail_open import FailOpenGuard
from harmony_guard.decoding.guard import Guard
from harmony_guard.decoding.masker import Masker
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.policy import NO_POLICY, Policy, Unoffered
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import STOP_TOKENS, Marker

_Tokens = npt.NDArray[np.int64]


class HarmonyLogitsProcessor(LogitsProcessor):
    """Keeps every row of `generate` well-formed. It serves one call at a time, of any number.

    Args:
        spec: what the turns may do, or a list with one spec for each prompt.
        measure: record the mask's effect, for `effects`. It costs passes over the logits.
        temperature: the one that `generate` samples at, or 0 for greedy.
        in_place: False masks a copy, which keeps the result of `output_logits=True` raw.
        open_recipient: as for `Guard`. By default it is on where the model can choose a tool.

    Raises:
        SpecError: a spec cannot be enforced.
    """

    supports_continuous_batching = False

    def __init__(
        self,
        spec: TurnSpec | Sequence[TurnSpec] | None = None,
        *,
        measure: bool = False,
        temperature: float = 1.0,
        in_place: bool = True,
        open_recipient: bool | None = None,
        policy: Policy = NO_POLICY,
    ) -> None:
        self._specs = list(spec) if isinstance(spec, Sequence) else [spec or TurnSpec()]
        if not self._specs or not all(isinstance(each, TurnSpec) for each in self._specs):
            raise SpecError("spec must be a TurnSpec, or a list with a TurnSpec for each prompt")
        for each in self._specs:
            validate(each)  # Now, so that a bad spec fails before the model has run.
        self._meter = Meter(temperature) if measure else None
        self._temperature, self._in_place = temperature, in_place
        self._open_recipient = open_recipient
        self._policy = policy._replace(keeps_fractions=not policy.has_gate)
        self._masker: Masker | None = None
        self._guards: list[FailOpenGuard] = []
        self._seen: _Tokens = np.empty((0, 0), np.int64)
        self._prompt_length = 0
        self._reordered = False

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        # Prompt lookup, which takes one row only, tries draft after draft on the same scores.
        if len(scores) == 1 or not self._in_place:
            scores = scores.clone()
        masker = self._masker
        if masker is None or (masker.width, masker.device) != (scores.shape[1], scores.device):
            masker = self._masker = Masker(scores.shape[1], scores.device)
        tokens = masker.read(input_ids)
        if not self._follow(tokens):
            self._begin(tokens)
        self._seen = tokens

        guards = self._guards
        masks = [guard.mask() for guard in guards]
        closers = [guard.due_closer() for guard in guards]
        move = plan_move(scores, masks, closers, [self._temperature] * len(closers))
        before = self._meter.weigh(scores) if self._meter else None
        masker.apply(scores, masks, lambda row: guards[row].note_no_legal_token())
        if self._meter and before is not None:
            self._meter.record(tokens.shape[1] - self._prompt_length, before, scores, move)
        if move:
            move.write(scores)
        return scores

    def effects(self, sequences: torch.Tensor) -> list[Effect]:
        """The mask's effect on each of the sequences that the last `generate` returned."""
        if self._meter is None or not self._guards:
            raise ValueError("nothing was measured: pass measure=True, then call generate")
        if self._reordered or len(sequences) != len(self._guards):
            raise ValueError("effects are for the rows of one generate call, with no beam search")
        turns = sequences[:, self._prompt_length :].tolist()
        return self._meter.effects(map(until_stop, turns))

    def _follow(self, tokens: _Tokens) -> bool:
        """Bring the guards up to `tokens`, if each row is a token past something seen before."""
        seen, start, stem = self._seen, self._prompt_length, tokens.shape[1] - 1
        if len(tokens) != len(seen) or not start <= stem <= seen.shape[1]:
            return False
        differs = tokens[:, :stem] != seen[:, :stem]
        for row in np.flatnonzero(differs.any(axis=1)).tolist():
            fork = int(differs[row].argmax())
            if fork < start or not (seen[:, :stem] == tokens[row, :stem]).all(axis=1).any():
                return False
            self._reordered = True
            self._guards[row].truncate(fork - start)
            for token in tokens[row, fork:stem].tolist():
                self._guards[row].append(token)
        if stem < seen.shape[1]:
            for guard in self._guards:
                guard.truncate(stem - start)
        for guard, token in zip(self._guards, tokens[:, stem].tolist(), strict=True):
            guard.append(token)
        return True

    def _begin(self, prompts: _Tokens) -> None:
        self._guards, self._seen = [], prompts[:0]
        # Beams and `num_return_sequences` repeat each prompt in adjacent rows.
        repeats, left_over = divmod(len(prompts), len(self._specs))
        if left_over:
            raise SpecError(f"{len(self._specs)} specs do not fit a batch of {len(prompts)} rows")
        self._guards = [
            self._new_guard(self._specs[row // repeats], prompt, row)
            for row, prompt in enumerate(prompts.tolist())
        ]
        self._prompt_length, self._reordered = prompts.shape[1], False

    def _new_guard(self, spec: TurnSpec, prompt: list[int], row: int) -> FailOpenGuard:
        if (is_open := self._open_recipient) is None:
            is_open = Unoffered.without_retry(spec) is Unoffered.DELIVER
        is_harmony = Marker.START.value in prompt
        if prompt and not is_harmony:  # With `inputs_embeds`, transformers shows no prompt.
            warnings.warn(
                "harmony-guard: a prompt is not in the Harmony format, so it is guarded as if it "
                "ended in <|start|>assistant. Render it with the model's chat template.",
                RuntimeWarning,
                stacklevel=1,
            )
        begun = prompt if is_harmony else None
        try:
            guard = Guard(spec, prompt=begun, open_recipient=is_open, policy=self._policy)
        except SpecError as error:
            raise SpecError(
                f"row {row}: {error}. Pad on the left, and render with add_generation_prompt=True."
            ) from None
        return FailOpenGuard(guard, partial(_warn, row))


def until_stop(tokens: list[int], stop_tokens: Sequence[int] = STOP_TOKENS) -> list[int]:
    """Up to and including the first stop token."""
    end = next((index for index, token in enumerate(tokens) if token in stop_tokens), len(tokens))
    return tokens[: end + 1]


def _warn(row: int, reason: str, error: Exception | None) -> None:
    message = (
        f"harmony-guard has stopped masking row {row}: {reason}. Parse the turn for its faults."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)
