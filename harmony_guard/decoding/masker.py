"""Apply a batch of masks to a batch of logits, in place, on whatever device they are.

A row whose legal tokens all have a logit of -inf or NaN already is *stuck*. Masking it would
leave the sampler nothing, so it is left as it was, and reported.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import xgrammar as xgr

from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import TOKENIZER_SIZE

Masks = Sequence[rows.Bitmask | None]
"""One for each row of logits. None leaves the row alone."""

_CACHED_ROWS = 1024
_TRIAL_ROWS = 64
"""Bounds the copy in which stuck rows are found: 51 MB of float32."""
_FEW = 8192
"""Up to this many ids, writing them by index beats xgrammar's CPU kernel."""

_Form = TypeVar("_Form")


def masker_for(width: int, device: torch.device) -> "Masker":
    return (CpuMasker if device.type == "cpu" else Masker)(width, device)


class Masker:
    """The general way: xgrammar's kernel over the batch, with no wait for the device.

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
        self._uploaded = _SharedRows(lambda row: self._upload([row])[0])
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
            return next(fresh) if mask.flags.writeable else self._uploaded[mask]

        bitmask = torch.stack([on_device(mask) for mask in masks])
        parts = zip(logits.split(_TRIAL_ROWS), bitmask.split(_TRIAL_ROWS), strict=True)
        self._unread.append(
            (torch.cat([_mask_unless_stuck(*part) for part in parts]), masks, on_stuck)
        )

    def _upload(self, masks: Sequence[rows.Bitmask]) -> torch.Tensor:
        """The rows, cut or filled out to the model's width, in one transfer."""
        bitmask = np.zeros((len(masks), len(self._anything)), np.int32)
        for fitted, mask in zip(bitmask, masks, strict=True):
            fitted[: rows.WORDS] = mask[: len(fitted)]
        return torch.from_numpy(bitmask).to(self.device)


class CpuMasker(Masker):
    """The same result from few reads and writes, since on the CPU a pass over a row is costly.

    Free text forbids few tokens and a header allows few, so only those are touched. One legal
    token with a finite logit proves that a row is not stuck.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__(width, device)
        self._stencils = _SharedRows(self._stencil)

    def read(self, tokens: torch.Tensor) -> npt.NDArray[Any]:
        return tokens.cpu().numpy().copy()

    def apply(self, logits: torch.Tensor, masks: Masks, on_stuck: Callable[[int], None]) -> None:
        integer, minus_infinity, exponent = _bit_patterns(logits.dtype)
        values, last = logits.view(integer).numpy(), None  # numpy has no bfloat16
        for index, (row, mask) in enumerate(zip(values, masks, strict=True)):
            if mask is None:
                continue
            if mask is not last:
                stencil = self._stencil(mask) if mask.flags.writeable else self._stencils[mask]
                (bitmask, witness, allowed, forbidden, end), last = stencil, mask
            if row.item(witness) & exponent == exponent:
                if _mask_unless_stuck(logits[index : index + 1], bitmask):
                    on_stuck(index)
            elif forbidden is not None:
                row[forbidden] = minus_infinity
                row[end:] = minus_infinity
            elif allowed is not None:
                kept = row[allowed]
                row.fill(minus_infinity)
                row[allowed] = kept
            else:
                _run_kernel(logits[index : index + 1], bitmask)

    def _stencil(self, mask: rows.Bitmask) -> "_Stencil":
        bitmask = self._upload([mask])
        words = bitmask.numpy()[0]
        used = np.flatnonzero(words)
        word, end = used.item(0), used.item(-1) + 1
        witness = word * 32 + (words.item(word) & -words.item(word)).bit_length() - 1
        allowed = self._few_ids(words)
        forbidden = self._few_ids(~words[:end]) if allowed is None else None
        return _Stencil(bitmask, witness, allowed, forbidden, end * 32)

    def _few_ids(self, words: rows.Bitmask) -> npt.NDArray[np.intp] | None:
        """The ids whose bits are set, unless there are many."""
        if np.bitwise_count(words.view(np.uint32)).sum() > _FEW:
            return None
        used = np.flatnonzero(words)
        bits = np.flatnonzero(rows.unpack(words[used]))
        ids: npt.NDArray[np.intp] = used[bits >> 5] * 32 + (bits & 31)
        return ids[ids < self.width]


class _Stencil(NamedTuple):
    bitmask: torch.Tensor
    witness: int
    """Some allowed id."""
    allowed: npt.NDArray[np.intp] | None
    forbidden: npt.NDArray[np.intp] | None
    """Those below `end`, from which on no id is allowed."""
    end: int


class _SharedRows(Generic[_Form]):
    """What `convert` made of the shared rows that were used last."""

    def __init__(self, convert: Callable[[rows.Bitmask], _Form]) -> None:
        self._convert = convert
        # An entry holds its row, so that no other row can come to have the same id.
        self._entries: OrderedDict[int, tuple[_Form, rows.Bitmask]] = OrderedDict()

    def __getitem__(self, row: rows.Bitmask) -> _Form:
        key = id(row)
        if key in self._entries:
            self._entries.move_to_end(key)
        else:
            self._entries[key] = self._convert(row), row
            if len(self._entries) > _CACHED_ROWS:
                self._entries.popitem(last=False)
        return self._entries[key][0]


def _mask_unless_stuck(logits: torch.Tensor, bitmask: torch.Tensor) -> torch.Tensor:
    """Returns which rows are stuck. Nothing here waits for the device."""
    trial = logits.clone()
    _run_kernel(trial, bitmask)
    stuck = ~(trial > -math.inf).any(dim=1)
    _run_kernel(logits, bitmask.masked_fill(stuck[:, None], -1))
    return stuck


def _run_kernel(logits: torch.Tensor, bitmask: torch.Tensor) -> None:
    # The kernels take a row's logits to be adjacent, and Triton's runs on the current device.
    packed = logits if logits.stride(1) == 1 else logits.contiguous()
    with torch.cuda.device_of(packed):
        xgr.apply_token_bitmask_inplace(packed, bitmask)
    if packed is not logits:
        logits.copy_(packed)


@cache
def _bit_patterns(dtype: torch.dtype) -> tuple[torch.dtype, int, int]:
    """The integer type of the same size, -inf in it, and the bits that only inf and NaN fill."""
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"logits must be float32, float16 or bfloat16, not {dtype}")
    integer = torch.int32 if dtype.itemsize == 4 else torch.int16
    low, high = (
        torch.tensor([-math.inf, math.inf], dtype=dtype, device="cpu").view(integer).tolist()
    )
    return integer, low, high
