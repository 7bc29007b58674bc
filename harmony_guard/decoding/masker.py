"""Apply a batch of masks to a batch of logits, in place, on whatever device they are.

A row whose legal tokens all have a logit of -inf or NaN already is *stuck*. Masking it would
leave the sampler nothing, so it is left as it was, and reported.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import xgrammar as xgr
from cachetools import LRUCache, cachedmethod

from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import TOKENIZER_SIZE

Masks = Sequence[rows.Bitmask | None]
"""One for each row of logits. None leaves the row alone."""

_CACHED_ROWS = 1024
_TRIAL_ROWS = 64
"""Bounds the copy in which stuck rows are found: 51 MB of float32."""


class Masker:
    """Runs xgrammar's kernel over the batch, with no wait for the device.

    Shared rows, which all of free text has, are uploaded once. Use it from one thread.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        if width < TOKENIZER_SIZE:
            raise ValueError(
                f"the model has {width} logits, but the Harmony vocabulary has {TOKENIZER_SIZE} "
                "tokens. Is it a gpt-oss model? `harmony-guard doctor MODEL` will say."
            )
        self.width, self.device = width, device
        self._anything = torch.full((-(-width // 32),), -1, dtype=torch.int32, device=device)
        self._shared = LRUCache[int, object](_CACHED_ROWS)
        self._unread: list[tuple[torch.Tensor, Masks, Callable[[int], None]]] = []

    def read(self, tokens: torch.Tensor) -> npt.NDArray[Any]:
        """Copy integers to the host, and with them the last step's stuck rows."""
        unread, self._unread = self._unread, []
        parts = [tokens.flatten(), *(stuck.to(tokens) for stuck, _, _ in unread)]
        sizes = np.cumsum([len(part) for part in parts])
        values, *flags = np.split(torch.cat(parts).cpu().numpy(), sizes[:-1])
        for stuck, (_, masks, on_stuck) in zip(flags, unread, strict=True):
            for index in np.flatnonzero(stuck).tolist():
                if masks[index] is not None:
                    on_stuck(index)
        return values.reshape(tokens.shape)

    def apply(self, logits: torch.Tensor, masks: Masks, on_stuck: Callable[[int], None]) -> None:
        """Mask `logits`. `on_stuck` gets each stuck row's index, by the next `read` at latest."""
        fresh = iter(self._upload([m for m in masks if m is not None and m.flags.writeable]))

        def on_device(mask: rows.Bitmask | None) -> torch.Tensor:
            if mask is None:
                return self._anything
            return next(fresh) if mask.flags.writeable else self._upload_once(mask)[0]

        bitmask = torch.stack([on_device(mask) for mask in masks])
        parts = zip(logits.detach().split(_TRIAL_ROWS), bitmask.split(_TRIAL_ROWS), strict=True)
        self._unread.append(
            (torch.cat([_mask_unless_stuck(*part) for part in parts]), masks, on_stuck)
        )

    @cachedmethod(lambda self: self._shared, key=lambda _, row: id(row))
    def _upload_once(self, row: rows.Bitmask) -> tuple[torch.Tensor, rows.Bitmask]:
        return self._upload([row])[0], row  # While it is held, no other row can have its id.

    def _upload(self, masks: Sequence[rows.Bitmask]) -> torch.Tensor:
        """The rows, cut or filled out to the model's width, in one transfer."""
        bitmask = np.zeros((len(masks), len(self._anything)), np.int32)
        for fitted, mask in zip(bitmask, masks, strict=True):
            fitted[: rows.WORDS] = mask[: len(fitted)]
        return torch.from_numpy(bitmask).to(self.device)


def _mask_unless_stuck(logits: torch.Tensor, bitmask: torch.Tensor) -> torch.Tensor:
    """Returns which rows are stuck. Nothing here waits for the device."""
    trial = logits.clone(memory_format=torch.contiguous_format)
    with torch.cuda.device_of(trial):  # Triton's kernel runs on the current device.
        xgr.apply_token_bitmask_inplace(trial, bitmask)
    stuck = (trial > -math.inf).view(torch.uint8).amax(dim=1) == 0  # On a CPU, `any` is slow.
    torch.where(stuck[:, None], logits, trial, out=logits)
    return stuck
