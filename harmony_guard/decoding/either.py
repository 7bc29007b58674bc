"""A body that may follow any of several constraints."""

from typing import NamedTuple

from harmony_guard.constraints import Compiled, Matcher
from harmony_guard.protocol import rows


class Either(NamedTuple):
    choices: tuple[Compiled, ...]

    @property
    def size(self) -> int:
        return sum(each.size for each in self.choices)

    def matcher(self) -> Matcher:
        return _SideBySide([each.matcher() for each in self.choices])


class _SideBySide:
    """A matcher stays behind at the first token that it refuses, until a rollback returns there."""

    def __init__(self, matchers: list[Matcher]) -> None:
        self._matchers, self._taken, self._length = matchers, [0] * len(matchers), 0

    @property
    def _level(self) -> dict[int, Matcher]:
        return {n: each for n, each in enumerate(self._matchers) if self._taken[n] == self._length}

    @property
    def complete(self) -> bool:
        return any(each.complete for each in self._level.values())

    def fill(self, row: rows.Bitmask) -> None:
        first, *others = self._level.values()
        first.fill(row)
        for each in others:
            each.fill(more := rows.blank())
            row |= more

    def accept(self, token: int) -> bool:
        takers = [n for n, each in self._level.items() if each.accept(token)]
        self._length += bool(takers)
        for n in takers:
            self._taken[n] = self._length
        return bool(takers)

    def rollback(self, count: int) -> None:
        self._length -= count
        for n, each in enumerate(self._matchers):
            if self._taken[n] > self._length:
                each.rollback(self._taken[n] - self._length)
                self._taken[n] = self._length
