"""The phase for a body that follows a schema, a regex, a choice or a grammar."""

from harmony_guard.constraints import Compiled
from harmony_guard.decoding import utf8
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import Marker


class ConstrainedPhase:
    """What the constraint's matcher allows, as non-empty valid UTF-8, and then `closer`."""

    def __init__(self, constraint: Compiled, closer: Marker) -> None:
        self._matcher = constraint.matcher()
        self._closer = closer
        self._utf8 = utf8.tables()
        self._states = bytearray([utf8.BOUNDARY])

    def row(self) -> rows.Bitmask:
        state, row = self._states[-1], rows.blank()
        self._matcher.fill(row)
        row &= self._utf8.valid[state]
        if state == utf8.BOUNDARY and len(self._states) > 1 and self._matcher.complete:
            row |= rows.only(self._closer)
        elif not row.any():
            raise RuntimeError("the constraint allows no next token")
        return row

    def push(self, token: int) -> rows.Bitmask:
        if not self._matcher.accept(token):
            raise RuntimeError("the constraint refused a token that its mask allowed")
        self._states.append(self._utf8.following[self._states[-1]][token])
        return self.row()

    def pop(self, count: int) -> None:
        self._matcher.rollback(count)
        del self._states[-count:]
