"""Bounds on the length of a JSON string, at a cost that does not grow with them.

A lexer needs a state for each count, and can reuse no mask: with a large `maxLength`, llguidance's
own schemas run out of states after some 9,000 tokens. Instead, `counting` inserts a *mark* into the
grammar's input after every `STRIDE` characters of a string. Each mark encodes its position. A bound
waits for the one shortly before its limit, and counts single characters only from there.
"""

import math

from harmony_guard.constraints import characters
from harmony_guard.constraints.limits import MAX_COUNT, SERVER
from harmony_guard.constraints.refusal import Refusal
from harmony_guard.constraints.terms import NOTHING, Term, concat, literal, regex

STRIDE = 64
LONGEST_TOKEN = 128
"""Counting starts at least this early, so a mask need not predict the marks in a token."""

LONG = LONGEST_TOKEN + STRIDE
"""The shortest bound that a mark can serve."""

LEAD = "\x01"
"""A mark's first character, which no JSON text holds."""

_FIRST_POSITION, _LAST_POSITION = 0x10000, 0x10FFFF
_ANY_MARK = regex(r"(\x01[\x{10000}-\x{10ffff}])?")


def mark(position: int) -> str:
    return LEAD + chr(min(_FIRST_POSITION + position // STRIDE, _LAST_POSITION))


class MarksNeeded(Exception):
    """A bound is long, and the strings so far were translated without marks."""


class Lengths:
    """Counts every character in the lexer, with no marks."""

    def __init__(self, max_counted: float = math.inf) -> None:
        self._max_counted = max_counted

    def character(self, spellings: Term) -> Term:
        return spellings

    def between(self, character: Term, least: int, most: int | None, reach: int = 0) -> Term:
        """From `least` to `most` characters.

        Args:
            reach: of the patterns that the string must match as well. See `Pattern.reach`.
        """
        if max(least, most or 0) > self._max_counted:
            raise Refusal(f"with its length, it would count over {self._max_counted} characters")
        return character.repeat(least, most)


class ShortLengths(Lengths):
    """Raises `MarksNeeded` where they would help."""

    def between(self, character: Term, least: int, most: int | None, reach: int = 0) -> Term:
        if max(least, most or 0) >= min(LONG + reach, SERVER.counted):
            raise MarksNeeded
        return super().between(character, least, most)


class MarkedLengths(Lengths):
    def character(self, spellings: Term) -> Term:
        return _ANY_MARK + spellings

    def between(self, character: Term, least: int, most: int | None, reach: int = 0) -> Term:
        if most is not None and most < least:
            return NOTHING
        most = most and min(most, MAX_COUNT)

        def last_mark(limit: int) -> int:
            return max(limit - LONGEST_TOKEN - reach, 0) // STRIDE * STRIDE

        def counted(fewest: int, limit: int | None) -> Term:
            return Lengths.between(self, self.character(character), fewest, limit)

        def before(position: int) -> Term:
            others = characters.complement(
                ((0, _FIRST_POSITION - 1), *characters.of(mark(position)[1]))
            )
            return ((literal(LEAD) + characters.as_text(others)).repeat(0, 1) + character).repeat()

        def at(position: int) -> Term:
            return literal(mark(position)) + character

        # Whether a pattern can end between close bounds may depend on the very first character.
        start = 0 if most is not None and most - least < reach else last_mark(least)
        head = before(start) + at(start) if start else concat([])
        passed = start and start + 1
        if most is None or (end := last_mark(most)) < max(least, 1):
            return head + counted(least - passed, most and most - passed)
        tail = before(end) + (at(end) + counted(0, most - end - 1)).repeat(0, 1)
        return head + counted(least - passed, least - passed) + tail
