"""The strings, numbers, booleans and null that a shape admits."""

import json
import math
from functools import reduce
from operator import and_

from harmony_guard.constraints import characters, guidance, numerals, patterns
from harmony_guard.constraints.formats import FORMATS
from harmony_guard.constraints.lark import Symbol
from harmony_guard.constraints.numerals import exact
from harmony_guard.constraints.refusal import Fuel
from harmony_guard.constraints.shapes import Exclusion, Scalar, Shape, named_types
from harmony_guard.constraints.terms import NOTHING, Term, concat, either, literal, regex

_QUOTE = literal('"')
_CHARACTER = characters.as_json(characters.ALL)
_ANY_CHARACTER = regex(
    r'[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2})'
    r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
)
_CONSTANTS: tuple[Scalar, ...] = (("boolean", True), ("boolean", False), ("null", None))
_REHEARSAL = 6
_MAX_STEP = 2**31 - 1
_MAX_DENOMINATOR = 256

KEY = concat([_QUOTE, _CHARACTER.repeat(), _QUOTE])
"""Any string, spelled so that a pattern or a declared name cannot be dodged by an escape."""


class Scalars:
    def __init__(self, fuel: Fuel) -> None:
        self._fuel = fuel
        self._patterns: dict[tuple[str, bool], Term] = {}

    def of(self, shape: Shape) -> list[Symbol]:
        if shape.scalars is not None:
            return [either(self.listed(shape).values())]
        constants = [
            literal(json.dumps(value)) for kind, value in _CONSTANTS if kind in shape.types
        ]
        return [self.strings(shape), self._numbers(shape), *constants]

    def listed(self, shape: Shape) -> dict[Scalar, Term]:
        """The members of `enum` that the shape's other keywords allow. Without one, constants."""
        interval, steps = shape.interval, shape.each("multipleOf")
        least, most = shape.counts("Length")
        filters = self._filters(shape) if "string" in shape.types else []
        program = filters and guidance.Program(reduce(and_, filters), self._fuel)
        terms = {}
        for kind, value in _CONSTANTS if shape.scalars is None else shape.scalars:
            self._fuel.spend(2 + len(shape.nodes))
            term = NOTHING
            if kind == "string":
                fits = len(value) >= least and (most is None or len(value) <= most)
                raw, escaped = json.dumps(value, ensure_ascii=False), json.dumps(value)
                if fits and (not program or program.matches(raw, self._fuel)):
                    term = literal(raw) if raw == escaped else literal(raw) | literal(escaped)
            elif kind in ("number", "integer"):
                if interval.admits(value) and all(_divides(step, value) for step in steps):
                    term = numerals.spellings(value, integer=_only_integers(shape))
            elif kind in shape.types:
                term = literal(json.dumps(value))
            if term is not NOTHING:
                terms[kind, value] = term
        return terms

    def extensible(self, shape: Shape) -> Term | None:
        """The shape's values, if they are strings or integers that can always be made longer."""
        limits = ("enum", "const", "maxLength", "multipleOf", "maximum", "exclusiveMaximum")
        if not shape.types <= {"string", "integer"} or any(map(shape.having, limits)):
            return None
        if self._filters(shape) or any(bound.value < 0 for bound in shape.interval.lower):
            return None
        integers = numerals.unending(shape.interval) if "integer" in shape.types else NOTHING
        return self.strings(shape) | integers

    def spelled(self, text: str) -> Term:
        self._fuel.spend(len(text) // 20 if text.isascii() else 2 * len(text))
        return characters.json_string(text)

    def strings(self, shape: Shape) -> Term:
        if "string" not in shape.types:
            return NOTHING
        if shape.scalars is not None:
            return either(
                term for (kind, _), term in self.listed(shape).items() if kind == "string"
            )
        counts = shape.counts("Length")
        if not (filters := self._filters(shape)):
            return _quoted(_ANY_CHARACTER.repeat(*counts))
        if counts != (0, None):
            filters.append(_quoted(_CHARACTER.repeat(*counts)))
        if len(filters) == 1 and not shape.having("pattern"):
            return filters[0]
        keyword = "pattern" if shape.having("pattern") else "format"
        with (shape.having(keyword) or shape.nodes)[0].waivable(keyword):
            return guidance.settle(reduce(and_, filters), self._fuel, _REHEARSAL)
        return _quoted(_ANY_CHARACTER.repeat(*counts))

    def matching(self, pattern: str, *, sure: bool = True) -> Term:
        if (pattern, sure) not in self._patterns:
            self._patterns[pattern, sure] = _quoted(patterns.search(pattern, self._fuel, sure=sure))
        return self._patterns[pattern, sure]

    def _filters(self, shape: Shape) -> list[Term]:
        filters = [self.matching(FORMATS[name]) for name in shape.each("format") if name in FORMATS]
        for node in shape.having("pattern"):
            with node.waivable("pattern"):
                filters.append(self.matching(node.keywords["pattern"]))
        excluded = (node.value for node in shape.nodes if isinstance(node, Exclusion))
        return filters + [KEY - either(map(self.spelled, texts)) for texts in excluded if texts]

    def _numbers(self, shape: Shape) -> Symbol:
        if "integer" not in shape.types:
            return NOTHING
        interval, integer = shape.interval, "number" not in shape.types
        self._fuel.spend(40 * sum(map(len, interval)))
        if not (nodes := shape.having("multipleOf")):
            return numerals.within(interval, integer=integer)

        steps = [exact(step) for step in shape.each("multipleOf")]
        if any(step.denominator.bit_count() > 1 for step in steps):
            reason = "validators that use floating point disagree on the multiples of this step"
            nodes[0].waive("multipleOf", f"{reason}; count whole units, such as cents")
            return numerals.within(interval, integer=integer)
        numerator = math.lcm(*(step.numerator for step in steps))
        denominator = 1 if integer else math.gcd(*(step.denominator for step in steps))
        if denominator == 1 and numerator <= _MAX_STEP:
            self._fuel.spend(500)
            return numerals.multiples(interval, numerator)
        if numerator == 1 and denominator <= _MAX_DENOMINATOR:
            return guidance.settle(numerals.fractions(interval, denominator), self._fuel)
        reason = f"it must be an integer up to {_MAX_STEP}, or 1/2, 1/4 ... 1/{_MAX_DENOMINATOR}"
        nodes[0].waive("multipleOf", reason)
        return numerals.within(interval, integer=integer)


def _quoted(inside: Term) -> Term:
    return concat([_QUOTE, inside, _QUOTE])


def _only_integers(shape: Shape) -> bool:
    """Whether `1.0` would be the wrong way to write the value 1."""
    return any("number" not in named_types(names) for names in shape.each("type"))


def _divides(step: numerals.Number, value: numerals.Number) -> bool:
    """Both exactly, and by the floating-point division that many validators use."""
    if exact(value) % exact(step):
        return False
    try:
        return isinstance(step, int) or (value / step).is_integer()
    except OverflowError:
        return False
