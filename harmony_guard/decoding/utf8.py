"""Which tokens keep text valid UTF-8.

A token may start or end inside a character, so text is always in one of eight states. A
state is named by the shortest bytes that lead to it: empty at a character boundary, and
otherwise a lead byte that needs the same continuation.
"""

import codecs
from functools import cache
from typing import NamedTuple

import numpy as np

from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, ordinary_tokens

_MISSING = (b"", b"\xc2", b"\xe1", b"\xf1")
"""By how many continuation bytes are still to come."""
STATES = (*_MISSING, b"\xe0", b"\xed", b"\xf0", b"\xf4")
"""The last four narrow the next byte: no overlong form, surrogate or code past U+10FFFF."""
BOUNDARY = STATES.index(b"")
INVALID = 0xFF


class Tables(NamedTuple):
    """Each is indexed by a state's place in `STATES`."""

    following: tuple[bytes, ...]
    """The state after each ordinary token."""
    valid: tuple[rows.Bitmask, ...]
    """The ordinary tokens that may come next."""
    finishing: tuple[rows.Bitmask, ...]
    """Those that continue the open character and start no other."""


def advance(state: bytes, data: bytes) -> bytes | None:
    """The state after `data`, or None if it cannot be valid UTF-8."""
    text = state + data
    try:
        _, decoded = codecs.utf_8_decode(text)
    except UnicodeDecodeError:
        return None
    if (begun := text[decoded:]) in STATES:
        return begun
    if begun[0] == 0xED and begun[1] >= 0xA0:  # Python refuses a surrogate only once it is whole.
        return None
    length = 2 if begun[0] < 0xE0 else 3 if begun[0] < 0xF0 else 4
    return _MISSING[length - len(begun)]


@cache
def tables() -> Tables:
    following = np.full((len(STATES), FIRST_SPECIAL), INVALID, np.uint8)
    following[BOUNDARY] = BOUNDARY
    only_continues = np.zeros(FIRST_SPECIAL, np.bool_)
    for token, data in enumerate(ordinary_tokens()):
        try:
            data.decode()
        except UnicodeDecodeError:  # Under 1% of the tokens are such fragments.
            only_continues[token] = all(0x80 <= byte <= 0xBF for byte in data)
            for index, state in enumerate(STATES):
                after = advance(state, data)
                following[index, token] = INVALID if after is None else STATES.index(after)
    valid = following != INVALID
    return Tables(
        following=tuple(table.tobytes() for table in following),
        valid=tuple(rows.frozen(rows.pack(flags)) for flags in valid),
        finishing=tuple(rows.frozen(rows.pack(flags & only_continues)) for flags in valid),
    )


@cache
def fragments() -> frozenset[int]:
    """The ordinary tokens that are not whole characters."""
    following = np.frombuffer(tables().following[BOUNDARY], np.uint8)
    return frozenset(np.flatnonzero(following != BOUNDARY).tolist())
