"""Which regular parts of a grammar can be left whole, as terminals.

Terminals are what makes llguidance quick. But its lexer is greedy: while any terminal can take
the next character, none ends. That changes the language, and can leave a dead end, exactly where
one reading of a text would go on with a terminal and another would begin one. So this looks for
such places, in an automaton that accepts all that the grammar does, and splits those terminals.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count, pairwise

from harmony_guard.constraints.refusal import Fuel
from harmony_guard.constraints.syntax import Character, Choice, Expression, Repeat

_NON_ASCII = 128
"""Every other character shares this bit, since the lexer decides on a character's first byte."""


def to_split(root: Expression, fuel: Fuel) -> set[Expression]:
    split: set[Expression] = set()
    while conflicts := _Automaton(root, split, fuel).conflicts():
        split |= conflicts
    return split


class _Automaton:
    """It forgets counts, and lets a rule return to any of its callers."""

    def __init__(self, root: Expression, split: set[Expression], fuel: Fuel) -> None:
        self._split, self._fuel = split, fuel
        self._states = count()
        self._moves: defaultdict[int, list[int]] = defaultdict(list)
        self._steps: dict[int, tuple[int, int, Expression]] = {}
        """From a state: the characters that it takes, the next state, and whose step this is."""
        self._ends: set[int] = set()
        """The states at which a terminal has ended."""
        self._recursive: dict[Expression, tuple[int, int]] = {}
        self._start, _ = self._add(root, None)

    def conflicts(self) -> set[Expression]:
        found = set()
        pending: list[tuple[frozenset[int], frozenset[int]]] = []
        pending.append((frozenset(), self._reach([self._start], within=False)[0]))
        seen = set()
        while pending:
            continuing, beginning = pending.pop()
            active = continuing | beginning
            for characters in _classes({self._steps[state][0] for state in active}):
                self._fuel.spend(1 + len(active) // 10)
                taken = frozenset(s for s in active if self._steps[s][0] & characters)
                if taken & beginning:
                    found |= {self._steps[state][2] for state in taken & continuing}
                if taken not in seen:
                    seen.add(taken)
                    inside, ends = self._reach([self._steps[s][1] for s in taken], within=True)
                    pending.append((inside, self._reach(ends, within=False)[0]))
        return found

    def _reach(self, states: list[int], *, within: bool) -> tuple[frozenset[int], list[int]]:
        """The steps that come next, and the ends of terminals on the way. `within` stops there."""
        seen = set(states)
        for state in (queue := list(seen)):
            if not (within and state in self._ends):
                queue += (fresh := set(self._moves[state]) - seen)
                seen |= fresh
        self._fuel.spend(len(seen) // 4)
        return frozenset(seen & self._steps.keys()), list(seen & self._ends)

    def _add(self, expression: Expression, terminal: Expression | None) -> tuple[int, int]:
        if expression in self._recursive:
            return self._recursive[expression]
        self._fuel.spend(1)
        start, end = next(self._states), next(self._states)
        if not expression.regular:
            self._recursive[expression] = start, end
        elif terminal is None and expression not in self._split:
            terminal = expression
            self._ends.add(end)

        spans = [self._add(part, terminal) for part in expression.parts]
        if isinstance(expression, Character):
            self._steps[start] = _bits(expression), end, terminal or expression
        elif isinstance(expression, Choice):
            for first, last in spans:
                self._moves[start].append(first)
                self._moves[last].append(end)
        else:
            for (_, last), (first, _) in pairwise([(start, start), *spans, (end, end)]):
                self._moves[last].append(first)
        if isinstance(expression, Repeat):
            if expression.least == 0:
                self._moves[start].append(end)
            if expression.most != 1:
                self._moves[spans[0][1]].append(spans[0][0])
        return start, end


def _bits(character: Character) -> int:
    bits = 0
    for low, high in character.ranges:
        bits |= (2 << min(high, _NON_ASCII)) - (1 << min(low, _NON_ASCII))
    return bits


def _classes(sets: Iterable[int]) -> list[int]:
    """The groups of characters that none of `sets` tells apart."""
    classes = [(2 << _NON_ASCII) - 1]
    for bits in sets:
        classes = [part for whole in classes for part in (whole & bits, whole & ~bits) if part]
    return classes
