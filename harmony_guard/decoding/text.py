"""The free-text phase, where most tokens are: a precomputed row and a few bytes of history each."""

import copy
import math
from collections.abc import Sequence
from functools import cache

from harmony_guard.decoding import utf8
from harmony_guard.protocol import rows
from harmony_guard.protocol.loops import LoopWatch
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker


class TextPhase:
    """Valid UTF-8 in ordinary tokens, up to `closer`."""

    def __init__(self, closer: Marker, may_be_empty: bool) -> None:
        self.closer = closer
        self.ends_loops = False
        """Whether a loop leaves only the closer."""
        self._may_be_empty = may_be_empty
        self._rows = _rows(closer)
        self._following = utf8.tables().following
        self._states = bytearray([utf8.BOUNDARY])
        self._watch = LoopWatch()

    @property
    def is_at_boundary(self) -> bool:
        return self._states[-1] == utf8.BOUNDARY

    @property
    def is_whole(self) -> bool:
        return self.is_at_boundary and (self._may_be_empty or len(self._states) > 1)

    @property
    def has_looped(self) -> bool:
        return self._watch.found_at is not None

    def row(self) -> rows.Bitmask:
        if self._watch.found_at is not None:
            return self.closing_row()
        if len(self._states) == 1 and not self._may_be_empty:
            return utf8.tables().valid[utf8.BOUNDARY]
        return self._rows[self._states[-1]]

    def push(self, token: int) -> bool:
        if token >= FIRST_SPECIAL:
            return False
        state, watch = self._following[self._states[-1]][token], self._watch
        if state == utf8.INVALID or (watch.found_at and not rows.allows(self.row(), token)):
            return False
        self._states.append(state)
        watch.tokens.append(token)
        if len(watch.tokens) >= watch.next_review and self.ends_loops:
            watch.review()
        return True

    def free_run(self, wanted: int) -> float:
        """How many tokens of whole characters are sure to be legal."""
        watch = self._watch
        if self.has_looped or not self.is_at_boundary:
            return 0
        if not self.ends_loops:
            return math.inf
        if watch.next_review - len(watch.tokens) <= wanted + 1:
            watch.review()
        return watch.next_review - len(watch.tokens) - 1

    def skip(self, tokens: Sequence[int]) -> None:
        """Take tokens of such a run."""
        self._states += self._states[-1:] * len(tokens)
        self._watch.tokens.extend(tokens)

    def pop(self, count: int) -> None:
        del self._states[-count:]
        self._watch.pop(count)

    def fork(self) -> "TextPhase":
        twin = copy.copy(self)
        twin._states, twin._watch = self._states[:], copy.deepcopy(self._watch)
        return twin

    def closing_row(self) -> rows.Bitmask:
        """Only what ends the text: the rest of an open character, or else the closer."""
        state = self._states[-1]
        return rows.only(self.closer) if state == utf8.BOUNDARY else utf8.tables().finishing[state]


@cache
def _rows(closer: Marker) -> tuple[rows.Bitmask, ...]:
    by_state = list(utf8.tables().valid)
    by_state[utf8.BOUNDARY] = rows.frozen(by_state[utf8.BOUNDARY] | rows.only(closer))
    return tuple(by_state)
