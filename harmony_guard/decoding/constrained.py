"""The phase for a body that follows a schema, a regex, a choice or a grammar."""

from array import array

from harmony_guard.constraints import Compiled
from harmony_guard.decoding import utf8
from harmony_guard.decoding.fractions import EXPONENT, LINE_BREAK, fraction_length
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker


class ConstrainedPhase:
    """What the constraint's matcher allows, as non-empty valid UTF-8, and then `closer`.

    Under `keeps_fractions`, a numeral that `lacks_exponent` may end all the same. The matcher then
    reads a line break in the fraction's place.
    """

    def __init__(
        self, constraint: Compiled, closer: Marker, is_json: bool, keeps_fractions: bool = False
    ) -> None:
        self.closer, self._is_json, self._keeps_fractions = closer, is_json, keeps_fractions
        self._hidden: list[int] = []
        """Where each fraction ends that the matcher has not read."""
        self.tokens = array("I")
        self.constraint, self._matcher = constraint, constraint.matcher()
        self._utf8 = utf8.tables()
        self._states = bytearray([utf8.BOUNDARY])
        self._error: RuntimeError | None = None
        """From a mask. It waits for the next token, since only `Guard.accept` may raise."""

    @property
    def is_whole(self) -> bool:
        if self._error:
            raise self._error
        is_complete = self._matcher.complete
        if not is_complete and self._hide_fraction():
            is_complete = self._matcher.complete
            self._show_fraction()
        return self._states[-1] == utf8.BOUNDARY and bool(self.tokens) and is_complete

    @property
    def lacks_exponent(self) -> bool:
        """Whether it ends in a numeral that needs one, and that would do without its fraction."""
        count = fraction_length(self.tokens) if self._is_json and not self._error else 0
        if not count or self._takes(LINE_BREAK) or not self._takes(EXPONENT):
            return False
        self._matcher.rollback(count)
        would_do = self._takes(LINE_BREAK)
        return all(map(self._matcher.accept, self.tokens[-count:])) and would_do

    def _takes(self, token: int) -> bool:
        if is_taken := self._matcher.accept(token):
            self._matcher.rollback(1)
        return is_taken

    def _hide_fraction(self) -> bool:
        if may_end := self._keeps_fractions and self.lacks_exponent:
            self._matcher.rollback(fraction_length(self.tokens))
            self._matcher.accept(LINE_BREAK)
        return may_end

    def _show_fraction(self) -> None:
        self._matcher.rollback(1)
        for token in self.tokens[-fraction_length(self.tokens) :]:
            self._matcher.accept(token)

    def row(self) -> rows.Bitmask:
        valid, row = self._utf8.valid[self._states[-1]], rows.blank()
        try:
            self._matcher.fill(row)
            if self._hide_fraction():
                self._matcher.fill(endings := rows.blank())
                self._show_fraction()
                row |= endings
            row &= valid
            if self.is_whole:
                row |= rows.only(self.closer)
            elif not row.any():
                raise RuntimeError("the constraint allows no next token")
        except RuntimeError as error:
            self._error = error
            return valid
        return row

    def push(self, token: int) -> bool:
        if self._error:
            raise self._error
        if token >= FIRST_SPECIAL:
            return False
        state = self._utf8.following[self._states[-1]][token]
        if state == utf8.INVALID or not (self._matcher.accept(token) or self._ends_fraction(token)):
            return False
        self._states.append(state)
        self.tokens.append(token)
        return True

    def _ends_fraction(self, token: int) -> bool:
        if self._hide_fraction():
            if self._matcher.accept(token):
                self._hidden.append(len(self.tokens))
                return True
            self._show_fraction()
        return False

    def pop(self, count: int) -> None:
        length = len(self.tokens) - count
        while self._hidden and self._hidden[-1] >= length:
            self._cut(self._hidden.pop())
            self._show_fraction()
        self._cut(length)

    def _cut(self, length: int) -> None:
        if count := len(self.tokens) - length:
            self._matcher.rollback(count)
            del self._states[-count:], self.tokens[-count:]
