"""A guard that fails open, for hosts in which one turn's error must not end the others."""

from collections.abc import Callable, Sequence
from typing import TypeVar, TypeVarTuple

from harmony_guard.decoding import strays
from harmony_guard.decoding.guard import (
    Guard,
    current_row,
    current_stage,
    note_mended,
    runs_free,
    skip,
)
from harmony_guard.decoding.header import HeaderPhase
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import Marker

_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")
_Warn = Callable[[str, Exception | None], None]
_STOP = rows.only(Marker.RETURN.value)


class FailOpenGuard:
    """Follows one turn through any tokens: bad drafts, dead beams and padding among them.

    Once the guard has raised or been abandoned, every token is allowed.

    Args:
        warn: told, at most once, why the mask is off, and the error if there was one. An
            error's own message may quote the output.
    """

    def __init__(
        self, guard: Guard | None = None, warn: _Warn | None = None, failure: str | None = None
    ) -> None:
        self._guard, self._warn = guard, warn
        self._refused = 0
        """How many tokens `append` has had since, and with, one that the guard refused."""
        self.length = 0
        self.failure = failure
        """Why the mask is off: as given, `refused_token`, or the step in which the guard raised."""

    @property
    def is_over(self) -> bool:
        return self._guard is None or self._guard.finished

    def mask(self) -> rows.Bitmask | None:
        if self._guard is not None and self._guard.finished:
            # A host that goes on has missed <|call|> as a stop token. Every host knows this one.
            return _STOP
        return self._ask("mask", current_row)

    def due_closer(self) -> int | None:
        return self._ask("mask", strays.due_closer)

    def diagnose(self, token: int) -> strays.Stray | None:
        return self._ask("accept", strays.diagnose, token)

    def note_mended(self) -> None:
        self._ask("accept", note_mended)

    def is_in_header_since(self, position: int) -> bool:
        stage = self._ask("accept", current_stage)
        return bool(stage and isinstance(stage.phase, HeaderPhase) and stage.start <= position)

    def runs_free(self, count: int) -> bool:
        """Whether so many tokens of whole characters may pass unchecked, for `skip` to take."""
        try:  # As `_ask` does, which would cost more than the question.
            return self._guard is None or (not self._refused and runs_free(self._guard, count))
        except Exception as error:
            self._fail("accept", error)
            return False

    def skip(self, tokens: Sequence[int]) -> None:
        self._ask("accept", skip, tokens)
        self.length += len(tokens)

    def advance(self, tokens: Sequence[int]) -> int:
        """Take tokens up to the first that is illegal, and say how many that was."""
        count = 0
        try:
            for token in tokens:
                if self._guard is not None and not self._guard.accept(token):
                    break
                count += 1
        except Exception as error:
            self._fail("accept", error)
            count = len(tokens)
        self.length += count
        return count

    def append(self, token: int) -> None:
        """Take any token. Past an illegal one there is no mask, until that is taken back."""
        if self._refused or not self.advance((token,)):
            self._refused += 1
            self.length += 1

    def truncate(self, length: int) -> None:
        accepted, self.length = self.length - self._refused, min(length, self.length)
        self._refused = max(0, self.length - accepted)
        try:
            if self._guard is not None and length < accepted:
                self._guard.rollback(accepted - length)
        except Exception as error:
            self._fail("rollback", error)

    def abandon(self) -> None:
        """An illegal token is there to stay, so mask nothing from here on."""
        if self._guard is not None:
            self._guard, self.failure = None, "refused_token"
            self._say("a forbidden token was sampled")

    def note_no_legal_token(self) -> None:
        if not self.is_over:
            self._say("every legal token already had a logit of -inf or NaN")

    def _ask(self, step: str, question: Callable[[Guard, *_Ts], _T], *args: *_Ts) -> _T | None:
        try:
            return None if self._guard is None or self._refused else question(self._guard, *args)
        except Exception as error:
            self._fail(step, error)
            return None

    def _fail(self, step: str, error: Exception) -> None:
        self._guard, self.failure = None, step
        self._say("the schema engine gave up, or the guard failed", error)

    def _say(self, reason: str, error: Exception | None = None) -> None:
        warn, self._warn = self._warn, None
        if warn is not None:
            warn(reason, error)
