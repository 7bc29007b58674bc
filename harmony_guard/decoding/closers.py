"""For logits processors: give the right closer the probability of the tokens that are meant as it.

A mask alone would hand a model that ends its answers with `<|end|>` its second choice.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from harmony_guard.decoding.strays import ENDINGS, OPENERS, meant_as

_COLUMNS = (*ENDINGS, *OPENERS)


class Move(NamedTuple):
    """New logits for some rows' closers, to be written once the mask is applied."""

    rows: torch.Tensor
    closers: torch.Tensor
    values: torch.Tensor

    def write(self, logits: torch.Tensor) -> None:
        logits[self.rows, self.closers] = self.values


def plan_move(
    logits: torch.Tensor, closers: Sequence[int | None], temperatures: Sequence[float]
) -> Move | None:
    """Read the logits before they are masked. Nothing here waits for the device.

    Args:
        closers: for each row, the token that may end its body here, if one may.
        temperatures: for each row. At 0 the closer takes the highest of the logits.
    """
    if not any(closers):
        return None
    rows = [row for row, closer in enumerate(closers) if closer]
    kinds = [_COLUMNS.index(closers[row] or 0) for row in rows]
    indices = torch.tensor([rows, kinds]).to(logits.device)
    scale = torch.tensor([[max(temperatures[row], 1e-6)] for row in rows]).to(logits.device)
    columns, is_meant = _tables(logits.device)
    found = logits[indices[0, :, None], columns].float()
    own = found.gather(1, indices[1, :, None])
    found = found.where(is_meant[indices[1]] & ~found.isnan(), -math.inf)
    top = found.amax(dim=1, keepdim=True)
    merged = top + scale * ((found - top) / scale).logsumexp(dim=1, keepdim=True)
    # A closer that the host has ruled out, as `min_tokens` does, stays ruled out.
    values = merged.where((own > -math.inf) & merged.isfinite(), own)
    return Move(indices[0], columns[indices[1]], values[:, 0].to(logits.dtype))


@cache
def _tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    is_meant = [[token in meant_as(closer) for token in _COLUMNS] for closer in _COLUMNS]
    return torch.tensor(_COLUMNS, device=device), torch.tensor(is_meant, device=device)
