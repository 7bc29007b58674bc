"""How much the mask changed what a model would have written."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import torch

from harmony_guard.decoding.closers import Move


class Effect(NamedTuple):
    """Of the mask on one turn. Probabilities are at the sampling temperature."""

    tokens: int
    top_masked: int
    """At how many of those tokens the model's first choice was forbidden."""
    removed: float
    """The probability that the mask removed, summed over the tokens."""
    kept: float
    """The turn's probability without the guard, over its probability with it."""


class Estimate(NamedTuple):
    value: float
    standard_error: float
    """NaN from a single turn."""


def well_formed_alone(effects: Iterable[Effect]) -> Estimate:
    """How often the model would have stayed inside the mask with no guard.

    The guard raises a turn's probability by the factor 1 / `kept`. So over guarded samples the
    mean of `kept` is the unguarded probability of all the turns that the mask allows. This holds
    for plain sampling: no top-k, top-p or beams.
    """
    kept = [effect.kept for effect in effects]
    if not kept:
        raise ValueError("an estimate needs at least one measured turn")
    spread = statistics.stdev(kept) if len(kept) > 1 else math.nan
    return Estimate(statistics.fmean(kept), spread / math.sqrt(len(kept)))


class Meter:
    """Measures a batch, step by step. The figures stay on the device until they are asked for."""

    def __init__(self, temperature: float) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0, for greedy, or more, not {temperature}")
        self._temperature = temperature
        self._steps: list[torch.Tensor] = []

    def weigh(self, logits: torch.Tensor) -> torch.Tensor:
        """Each row's top logit, and the logarithm of its total weight."""
        top = logits.amax(dim=1).float()
        if self._temperature == 0:
            return torch.stack([top, top])
        return torch.stack([top, (logits.float() / self._temperature).logsumexp(dim=1)])

    def record(
        self, position: int, before: torch.Tensor, masked: torch.Tensor, move: Move | None
    ) -> None:
        """Take the weights before the mask, and the logits after it but before the move.

        Drafts from `position` on are dropped.
        """
        after = self.weigh(masked)
        top_masked = after[0] < before[0]
        gain, added, closer = after.new_zeros(3, len(masked))
        if self._temperature == 0:
            log_legal = torch.where(top_masked, -math.inf, 0.0)
        else:
            # A row of NaNs was left as it was, so nothing was removed from it.
            log_legal = (after[1] - before[1]).nan_to_num(0.0).clamp(max=0)
            if move:
                was = masked[move.rows, move.closers].float() / self._temperature
                now, total = move.values.float() / self._temperature, after[1, move.rows]
                gain[move.rows] = (now - was).nan_to_num(0.0)
                closer[move.rows] = move.closers.float()
                others = (-(was - total).exp()).log1p()
                added[move.rows] = torch.logaddexp(others, now - total).nan_to_num(0.0)
        self._steps[position:] = [torch.stack([top_masked.float(), log_legal, added, gain, closer])]

    def effects(self, turns: Iterable[list[int]]) -> list[Effect]:
        """The effect on each row, over as many steps as its turn has tokens."""
        by_row = torch.stack(self._steps).cpu().double().permute(2, 1, 0)
        effects = []
        for steps, turn in zip(by_row, turns, strict=True):
            top_masked, log_legal, added, gain, closer = steps[:, : len(turn)]
            removed = abs(float(log_legal.expm1().sum()))
            # The move adds to a step's total weight, and all of that goes to the closer.
            closed = closer == torch.tensor(turn[: len(closer)], dtype=closer.dtype)
            kept = math.exp(log_legal.sum() + added.sum() - gain[closed].sum())
            effects.append(Effect(len(turn), int(top_masked.sum()), removed, kept))
        return effects
