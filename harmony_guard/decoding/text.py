"""The free-text phase, where most tokens are: a precomputed row and one byte of history each."""

from functools import cache

from harmony_guard.decoding import utf8
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker


class TextPhase:
    """Valid UTF-8 in ordinary tokens, up to `closer`."""

    def __init__(self, closer: Marker, may_be_empty: bool) -> None:
        self.closer = closer
        self._may_be_empty = may_be_empty
        self._rows = _rows(closer)
        self._following = utf8.tables().following
        self._states = bytearray([utf8.BOUNDARY])

    @property
    def is_at_boundary(self) -> bool:
        return self._states[-1] == utf8.BOUNDARY

    @property
    def is_whole(self) -> bool:
        return self.is_at_boundary and (self._may_be_empty or len(self._states) > 1)

    def row(self) -> rows.Bitmask:
        if len(self._states) == 1 and not self._may_be_empty:
            return utf8.tables().valid[utf8.BOUNDARY]
        return self._rows[self._states[-1]]

    def push(self, token: int) -> bool:
        if token >= FIRST_SPECIAL:
            return False
        state = self._following[self._states[-1]][token]
        if state == utf8.INVALID:
            return False
        self._states.append(state)
        return True

    def skip(self, count: int) -> None:
        """Take, at a boundary, so many tokens that are known to be whole characters."""
        self._states += self._states[-1:] * count

    def pop(self, count: int) -> None:
        del self._states[-count:]

    def closing_row(self) -> rows.Bitmask:
        """Only what ends the text: the rest of an open character, or else the closer."""
        state = self._states[-1]
        return rows.only(self.closer) if state == utf8.BOUNDARY else utf8.tables().finishing[state]


@cache
def _rows(closer: Marker) -> tuple[rows.Bitmask, ...]:
    by_state = list(utf8.tables().valid)
    by_state[utf8.BOUNDARY] = rows.frozen(by_state[utf8.BOUNDARY] | rows.only(closer))
    return tuple(by_state)
