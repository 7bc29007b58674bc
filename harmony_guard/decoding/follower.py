"""A guard for hosts that report tokens and never ask whether they may take them."""

from collections.abc import Callable

from harmony_guard.decoding.guard import Guard, current_row
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import Marker

_STOP = rows.only(Marker.RETURN.value)
_GAVE_UP = "the schema engine gave up"  # Its own message may quote the output.


class Follower:
    """Follows one turn through any tokens: bad drafts, dead beams and padding among them.

    Past a token that the guard refuses there is no mask, until that token is taken back.

    Args:
        warn: told, at most once, why the mask stood down.
    """

    def __init__(self, guard: Guard, warn: Callable[[str], None]) -> None:
        self._guard: Guard | None = guard
        self._warn: Callable[[str], None] | None = warn
        self._accepted = 0
        self.length = 0

    def mask(self) -> rows.Bitmask | None:
        guard = self._guard
        if guard is None:
            return None
        if guard.finished:
            # A host that goes on has missed <|call|> as a stop token. Every host knows this one.
            return _STOP
        return current_row(guard) if self._accepted == self.length else None

    def append(self, token: int) -> None:
        if self._guard is not None and self._accepted == self.length:
            try:
                self._accepted += self._guard.accept(token)
            except RuntimeError:
                self.abandon(_GAVE_UP)
        self.length += 1

    def truncate(self, length: int) -> None:
        if self._guard is not None and length < self._accepted:
            try:
                self._guard.rollback(self._accepted - length)
            except RuntimeError:
                self.abandon(_GAVE_UP)
            self._accepted = length
        self.length = min(self.length, length)

    def abandon(self, reason: str) -> None:
        """Mask nothing from here on."""
        self._guard = None
        self._say(reason)

    def note_no_legal_token(self) -> None:
        if self._guard is not None and not self._guard.finished:
            self._say("every legal token already had a logit of -inf or NaN")

    def _say(self, reason: str) -> None:
        warn, self._warn = self._warn, None
        if warn is not None:
            warn(reason)
