"""Mask rows in xgrammar's layout: bit `id % 32` of word `id // 32` is set if `id` is allowed."""

from collections.abc import Callable, Iterable
from functools import cache
from threading import Lock

import numpy as np
import numpy.typing as npt
from cachetools import LRUCache, cached

from harmony_guard.protocol.vocabulary import LOGITS_WIDTH, ordinary_tokens

Bitmask = npt.NDArray[np.int32]

WORDS = LOGITS_WIDTH // 32
"""The length of every row inside this package. `Guard` fits rows to the model's own width."""


def blank() -> Bitmask:
    return np.zeros(WORDS, np.int32)


def pack(allowed: npt.NDArray[np.bool_]) -> Bitmask:
    """A row from one flag per id. Ids past the end of `allowed` are forbidden."""
    row = blank()
    packed = np.packbits(allowed, bitorder="little")
    row.view(np.uint8)[: len(packed)] = packed
    return row


def unpack(row: Bitmask) -> npt.NDArray[np.bool_]:
    return np.unpackbits(row.view(np.uint8), bitorder="little").view(np.bool_)


def of(tokens: Iterable[int]) -> Bitmask:
    row, ids = blank(), np.fromiter(tokens, np.uint32)
    np.bitwise_or.at(row.view(np.uint32), ids >> 5, np.uint32(1) << (ids & 31))
    return row


def where(holds: Callable[[bytes], object]) -> Bitmask:
    """The ordinary tokens of whose bytes `holds` is true."""
    return of(token for token, data in enumerate(ordinary_tokens()) if holds(data))


@cache
def only(token: int) -> Bitmask:
    """A shared row that allows one token."""
    return frozen(of([token]))


def adding(row: Bitmask, token: int) -> Bitmask:
    """`row` with one more token. It is shared if `row` is."""
    return row | only(token) if row.flags.writeable else _adding_to_shared(row, token)[0]


@cached(LRUCache(256), key=lambda row, token: (id(row), token), lock=Lock())
def _adding_to_shared(row: Bitmask, token: int) -> tuple[Bitmask, Bitmask]:
    return frozen(row | only(token)), row  # While it is held, no other row can have its id.


def tokens_in(row: Bitmask) -> list[int]:
    tokens: list[int] = np.flatnonzero(unpack(row)).tolist()
    return tokens


def allows(row: Bitmask, token: int) -> bool:
    return 0 <= token < LOGITS_WIDTH and row.item(token >> 5) >> (token & 31) & 1 == 1


def frozen(row: Bitmask) -> Bitmask:
    """Mark a row as shared: it never changes again, so its identity can key a cache."""
    row.flags.writeable = False
    return row
