"""The strings that a shape admits, quotes included."""

import json
from collections.abc import Iterable
from functools import reduce
from operator import and_
from typing import NamedTuple

from harmony_guard.constraints import characters, guidance
from harmony_guard.constraints.characters import ALL, QUOTE, Ranges
from harmony_guard.constraints.formats import FORMATS
from harmony_guard.constraints.lengths import LONG, STRIDE, Lengths, MarkedLengths
from harmony_guard.constraints.limits import MAX_COUNT
from harmony_guard.constraints.patterns import Pattern
from harmony_guard.constraints.refusal import Fuel, Refusal
from harmony_guard.constraints.shapes import Exclusion, Shape
from harmony_guard.constraints.terms import NOTHING, Term, concat, either, literal

_CHARACTER = characters.as_json(ALL)
_DRY_RUN_TOKENS, _MARGIN = 6, 3

KEY = concat([QUOTE, _CHARACTER.repeat(), QUOTE])


class _Filter(NamedTuple):
    term: Term
    reach: int
    least: int = 0
    most: int | None = None


class Strings:
    def __init__(self, fuel: Fuel, lengths: Lengths) -> None:
        self._fuel, self._lengths = fuel, lengths
        self._searches: dict[tuple[str, bool], Term] = {}
        self._filters: dict[tuple[str, bool], _Filter] = {}
        self._checked: dict[tuple[tuple[_Filter, ...], int, int | None], Term] = {}

    def of(self, shape: Shape) -> Term:
        if "string" not in shape.types:
            return NOTHING
        if shape.scalars is not None:
            return either(self.listed(shape).values())
        filters, least, most = self._read(shape)
        if filters:
            keyword = "pattern" if shape.having("pattern") else "format"
            if (len(filters), keyword, least, most) == (1, "format", 0, None):
                return filters[0].term
            with (shape.having(keyword) or shape.nodes)[0].skippable(keyword):
                if (key := (tuple(filters), least, most)) not in self._checked:
                    self._checked[key] = self._filtered(filters, least, most)
                return self._checked[key]
        return _quoted(self._lengths.between(_CHARACTER, least, most))

    def _filtered(self, filters: list[_Filter], least: int, most: int | None) -> Term:
        wanted = reduce(and_, (each.term for each in filters))
        reach = sum(each.reach for each in filters)
        limit = self._fuel.limits.counted
        if limit < min(reach, MAX_COUNT if most is None else most, MAX_COUNT):
            raise Refusal(f"it counts over {limit} characters; use `maxLength` for that")
        if (least, most) == (0, None):
            return guidance.check_cost(wanted, self._fuel, _DRY_RUN_TOKENS)
        if most is not None and most > reach:
            # The costliest steps come just before `maxLength`, so try those too.
            near_end = _quoted(self._spell(ALL).repeat(0, reach))
            guidance.check_cost(wanted & near_end, self._fuel, margin=_MARGIN)
        length = self._lengths.between(_CHARACTER, least, most, reach)
        return guidance.check_cost(wanted & _quoted(length), self._fuel, _DRY_RUN_TOKENS)

    def listed(self, shape: Shape) -> dict[str, Term]:
        """The strings of `enum` that the shape's other keywords allow."""
        if not (texts := [value for kind, value in shape.scalars or () if kind == "string"]):
            return {}
        filters, least, most = self._read(shape)
        texts = [
            each for each in texts if len(each) >= least and (most is None or len(each) <= most)
        ]
        if filters:
            wanted = reduce(and_, (each.term for each in filters), KEY)
            program = guidance.Program(wanted, self._fuel)
            texts = [
                t for t in texts if program.matches(json.dumps(t, ensure_ascii=False), self._fuel)
            ]
        is_spelled = self._fuel.may_spell(sum(1 if text.isascii() else 8 for text in texts))
        return {text: (self._fixed if is_spelled else self._usual)(text) for text in texts}

    def is_filtered(self, shape: Shape) -> bool:
        return bool(self._read(shape)[0])

    def name(self, text: str) -> Term:
        self._fuel.spend(len(text) // 20 if text.isascii() else 2 * len(text))
        return _quoted(characters.json_text(text))

    def matching(self, source: str, *, sure: bool) -> Term:
        if (source, sure) not in self._searches:
            pattern = Pattern(source, self._fuel)
            self._searches[source, sure] = pattern.search(self._spell, sure=sure)
        return self._searches[source, sure]

    def _spell(self, ranges: Ranges) -> Term:
        return self._lengths.character(characters.as_json(ranges))

    def _fixed(self, text: str) -> Term:
        return _quoted(self._joined(map(characters.json_text, _pieces(text))))

    def _usual(self, text: str) -> Term:
        """Raw, or as `json.dumps` escapes it."""
        spellings = []
        for is_escaped in (False,) if text.isascii() else (False, True):
            pieces = [json.dumps(each, ensure_ascii=is_escaped)[1:-1] for each in _pieces(text)]
            pieces[0] = '"' + pieces[0]
            pieces[-1] += '"'
            spellings.append(self._joined(map(literal, pieces)))
        return either(spellings)

    def _joined(self, pieces: Iterable[Term]) -> Term:
        first, *others = pieces
        return concat([first, *map(self._lengths.character, others)])

    def _read(self, shape: Shape) -> tuple[list[_Filter], int, int | None]:
        """What a string must match, and the least and the most characters that it may have."""
        least, most = shape.counts("Length")
        bounded = (least, most) != (0, None)
        names = (name for name in shape.each("format") if name in FORMATS)
        filters = [self._filter(FORMATS[name], bounded) for name in names]
        for node in shape.having("pattern"):
            with node.skippable("pattern"):
                filters.append(self._filter(node.keywords["pattern"], bounded))
        for node in shape.nodes:
            if isinstance(node, Exclusion) and node.value:
                filters.append(self._excluding(node.value))
        limits = [each for each in (most, *(each.most for each in filters)) if each is not None]
        return filters, max([least, *(each.least for each in filters)]), min(limits, default=None)

    def _filter(self, source: str, bounded: bool) -> _Filter:
        if (source, bounded) not in self._filters:
            pattern = Pattern(source, self._fuel)
            pattern.shorten()
            counts = pattern.take_length(LONG)
            term = pattern.search(self._spell, whole=not bounded)
            self._filters[source, bounded] = _Filter(term, pattern.reach, *counts)
        return self._filters[source, bounded]

    def _excluding(self, texts: list[str]) -> _Filter:
        if isinstance(self._lengths, MarkedLengths):
            self._fuel.spend(sum(map(len, texts)))
            spelled = (_quoted(concat(self._spell(characters.of(c)) for c in t)) for t in texts)
        else:
            spelled = (self.name(text) for text in texts)
        return _Filter(
            _quoted(self._spell(ALL).repeat()) - either(spelled), max(map(len, texts)) + 1
        )


def _pieces(text: str) -> list[str]:
    """A mark may come between them."""
    return [text[at : at + STRIDE] for at in range(0, len(text) or 1, STRIDE)]


def _quoted(inside: Term) -> Term:
    return concat([QUOTE, inside, QUOTE])
