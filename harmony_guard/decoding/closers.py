"""For logits processors: give the right closer the probability of the tokens that are meant as it.

A mask alone would hand a model that ends its answers with `<|end|>` its second choice.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from harmony_guard.decoding.masker import Masks
from harmony_guard.decoding.strays import ENDINGS, OPENERS, meant_as

_COLUMNS = (*map(int, ENDINGS), *map(int, OPENERS))
_WORDS, _BITS = np.divmod(_COLUMNS, 32)
_IS_MEANT = np.array([[token in meant_as(closer) for token in _COLUMNS] for closer in _COLUMNS])


class Move(NamedTuple):
    """New logits for some rows' closers, to be written once the mask is applied."""

    rows: torch.Tensor
    closers: torch.Tensor
    values: torch.Tensor

    def write(self, logits: torch.Tensor) -> None:
        logits[self.rows, self.closers] = self.values


def plan_move(
    logits: torch.Tensor, masks: Masks, closers: Sequence[int | None], temperatures: Sequence[float]
) -> Move | None:
    """Read the logits before they are masked.

    The sums are done on the host: they are few, and each would be a kernel to launch.

    Args:
        closers: for each row, the token that may end its body here, if one may.
        temperatures: for each row. At 0 the closer takes the highest of the logits.
    """
    if not any(closers):
        return None
    rows = [row for row, closer in enumerate(closers) if closer]
    kinds = [_COLUMNS.index(closers[row] or 0) for row in rows]
    scale = np.maximum(temperatures, 1e-6)[rows]
    found = logits.detach().index_select(1, _columns(logits.device)).cpu().float().numpy()[rows]
    own = found[range(len(rows)), kinds]
    is_moved = _IS_MEANT[kinds] & ~np.isnan(found) & ~_legal([masks[row] for row in rows])
    is_moved[range(len(rows)), kinds] = True
    meant = np.where(is_moved, found, -math.inf)
    merged = scale * np.logaddexp.reduce(meant / scale[:, None], axis=1)
    # A closer that the host has ruled out, as `min_tokens` does, stays ruled out.
    values = np.where((own > -math.inf) & np.isfinite(merged), merged, own)
    at = torch.from_numpy(np.array([rows, np.take(_COLUMNS, kinds)])).to(logits.device)
    return Move(at[0], at[1], torch.from_numpy(values.astype(np.float32)).to(logits))


def _legal(masks: Masks) -> npt.NDArray[np.bool_]:
    """A body may have two closers, and each then keeps its own probability."""
    words = np.array([mask[_WORDS] for mask in masks if mask is not None])
    return np.asarray(words >> _BITS & 1, np.bool_)


@cache
def _columns(device: torch.device) -> torch.Tensor:
    return torch.tensor(_COLUMNS, device=device)
