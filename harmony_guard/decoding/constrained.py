"""The phase for a body that follows a schema, a regex, a choice or a grammar."""

from array import array

from harmony_guard.constraints import Compiled
from harmony_guard.decoding import utf8
from harmony_guard.decoding.fractions import EXPONENT, LINE_BREAK, fraction_length
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker


class ConstrainedPhase:
    """What the constraint's matcher allows, as non-empty valid UTF-8, and then `closer`."""

    def __init__(self, constraint: Compiled, closer: Marker, is_json: bool = False) -> None:
        self.closer, self._is_json = closer, is_json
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
        return self._states[-1] == utf8.BOUNDARY and bool(self.tokens) and self._matcher.complete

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

    def row(self) -> rows.Bitmask:
        valid, row = self._utf8.valid[self._states[-1]], rows.blank()
        try:
            self._matcher.fill(row)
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
        if state == utf8.INVALID or not self._matcher.accept(token):
            return False
        self._states.append(state)
        self.tokens.append(token)
        return True

    def pop(self, count: int) -> None:
        self._matcher.rollback(count)
        del self._states[-count:], self.tokens[-count:]
