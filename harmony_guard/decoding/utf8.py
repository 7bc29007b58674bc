"""Which tokens keep text valid UTF-8.

A token may start or end inside a character, so text is always in one of eight states. A
state is named by the shortest bytes that lead to it: empty at a character boundary, and
otherwise a lead byte that needs the same continuation.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, ordinary_tokens

# state: (first byte, last byte, next state). The narrow ranges exclude overlong forms,
# surrogates and everything past U+10FFFF (RFC 3629).
_TRANSITIONS = {
    b"": (
        (0x00, 0x7F, b""),
        (0xC2, 0xDF, b"\xc2"),
        (0xE0, 0xE0, b"\xe0"),
        (0xE1, 0xEC, b"\xe1"),
        (0xED, 0xED, b"\xed"),
        (0xEE, 0xEF, b"\xe1"),
        (0xF0, 0xF0, b"\xf0"),
        (0xF1, 0xF3, b"\xf1"),
        (0xF4, 0xF4, b"\xf4"),
    ),
    b"\xc2": ((0x80, 0xBF, b""),),
    b"\xe0": ((0xA0, 0xBF, b"\xc2"),),
    b"\xe1": ((0x80, 0xBF, b"\xc2"),),
    b"\xed": ((0x80, 0x9F, b"\xc2"),),
    b"\xf0": ((0x90, 0xBF, b"\xe1"),),
    b"\xf1": ((0x80, 0xBF, b"\xe1"),),
    b"\xf4": ((0x80, 0x8F, b"\xe1"),),
}
STATES = tuple(_TRANSITIONS)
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
    for byte in data:
        for first, last, following in _TRANSITIONS[state]:
            if first <= byte <= last:
                state = following
                break
        else:
            return None
    return state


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
