"""The free-text phase, where most tokens are: a precomputed row and a few bytes of history each."""

from functools import cache

from harmony_guard.decoding import utf8
from harmony_guard.protocol import rows
from harmony_guard.protocol.loops import LoopWatch
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker


class TextPhase:
    """Valid UTF-8 in ordinary tokens, up to `closer`."""

    def __init__(self, closer: Marker, may_be_empty: bool) -> None:
        self.closer = closer
        self._may_be_empty = may_be_empty
        self._rows = _rows(closer)
        self._following = utf8.tables().following
        self._watch = LoopWatch()
        self.tokens = self._watch.tokens
        """Within a `free_run`, to append a token of whole characters is to push it."""
        self._unfinished: dict[int, int] = {}
        """The UTF-8 state at each length where the text ends inside a character."""

    @property
    def _state(self) -> int:
        return self._unfinished.get(len(self.tokens), utf8.BOUNDARY)

    @property
    def is_at_boundary(self) -> bool:
        return len(self.tokens) not in self._unfinished

    @property
    def is_whole(self) -> bool:
        return self.is_at_boundary and (self._may_be_empty or bool(self.tokens))

    @property
    def has_looped(self) -> bool:
        return self._watch.found_at is not None

    def end_loops(self, span: int | None) -> None:
        """From now on, a loop of so many tokens leaves only the closer."""
        if span:
            self._watch.start(span)

    def row(self) -> rows.Bitmask:
        if self.has_looped:
            return self.closing_row()
        if not (self.tokens or self._may_be_empty):
            return utf8.tables().valid[utf8.BOUNDARY]
        return self._rows[self._state]

    def push(self, token: int) -> bool:
        if token >= FIRST_SPECIAL:
            return False
        state, watch = self._following[self._state][token], self._watch
        if state == utf8.INVALID or (watch.found_at and not rows.allows(self.row(), token)):
            return False
        self.tokens.append(token)
        if state != utf8.BOUNDARY:
            self._unfinished[len(self.tokens)] = state
        if len(self.tokens) >= watch.next_review:
            watch.review()
        return True

    def free_run(self, wanted: int) -> float:
        """How many tokens of whole characters are sure to be legal."""
        watch, length = self._watch, len(self.tokens)
        if watch.found_at is not None or length in self._unfinished:
            return 0
        if watch.next_review - length <= wanted + 1:
            watch.review()
        return watch.next_review - length - 1

    def pop(self, count: int) -> None:
        self._watch.pop(count)
        while self._unfinished and next(reversed(self._unfinished)) > len(self.tokens):
            self._unfinished.popitem()

    def closing_row(self) -> rows.Bitmask:
        """Only what ends the text: the rest of an open character, or else the closer."""
        return (
            rows.only(self.closer) if self.is_at_boundary else utf8.tables().finishing[self._state]
        )


@cache
def _rows(closer: Marker) -> tuple[rows.Bitmask, ...]:
    by_state = list(utf8.tables().valid)
    by_state[utf8.BOUNDARY] = rows.frozen(by_state[utf8.BOUNDARY] | rows.only(closer))
    return tuple(by_state)
