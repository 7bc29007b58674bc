"""The strings, numbers, booleans and null that a shape admits."""

import json
from fractions import Fraction

from harmony_guard.constraints import numerals
from harmony_guard.constraints.lark import Symbol
from harmony_guard.constraints.lengths import Lengths
from harmony_guard.constraints.multiples import Multiples
from harmony_guard.constraints.numerals import exact
from harmony_guard.constraints.refusal import Fuel
from harmony_guard.constraints.shapes import Scalar, Shape, named_types
from harmony_guard.constraints.steps import Step
from harmony_guard.constraints.strings import Strings
from harmony_guard.constraints.terms import NOTHING, Term, either, literal

_CONSTANTS: tuple[Scalar, ...] = (("boolean", True), ("boolean", False), ("null", None))


class Scalars:
    def __init__(self, fuel: Fuel, lengths: Lengths | None = None) -> None:
        self._fuel = fuel
        self._strings = Strings(fuel, lengths or Lengths())
        self.multiples = Multiples(fuel)

    def of(self, shape: Shape) -> list[Symbol]:
        if shape.scalars is not None:
            return [either(self.listed(shape).values())]
        constants = [
            literal(json.dumps(value)) for kind, value in _CONSTANTS if kind in shape.types
        ]
        return [self._strings.of(shape), self._numbers(shape), *constants]

    def listed(self, shape: Shape) -> dict[Scalar, Term]:
        """The members of `enum` that the shape's other keywords allow. Without one, constants."""
        interval, steps = shape.interval, shape.each("multipleOf")
        texts = self._strings.listed(shape)
        terms, is_brief = {}, not self._fuel.may_spell(len(shape.scalars or ()) - len(texts))
        for kind, value in _CONSTANTS if shape.scalars is None else shape.scalars:
            self._fuel.spend(2 + len(shape.nodes))
            term = NOTHING
            if kind == "string":
                term = texts.get(value, NOTHING)
            elif kind in ("number", "integer"):
                if interval.admits(value) and not any(exact(value) % exact(s) for s in steps):
                    term = numerals.spellings(value, _is_plain(shape), is_brief)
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
        if self._strings.is_filtered(shape) or any(
            bound.value < 0 for bound in shape.interval.lower
        ):
            return None
        integers = numerals.unbounded_integers(shape.interval, is_plain=_is_plain(shape))
        return self._strings.of(shape) | (integers if "integer" in shape.types else NOTHING)

    def _numbers(self, shape: Shape) -> Symbol:
        if "integer" not in shape.types:
            return NOTHING
        interval, integer = shape.interval, "number" not in shape.types
        self._fuel.spend(40 * sum(map(len, interval)))
        if nodes := shape.having("multipleOf"):
            with nodes[0].skippable("multipleOf"):
                steps = list(map(exact, shape.each("multipleOf")))
                step = Step.of([*steps, *[Fraction(1)] * integer], interval, _is_plain(shape))
                return self.multiples.rule(step)
        return numerals.within(interval, integer=integer, is_plain=_is_plain(shape))


def _is_plain(shape: Shape) -> bool:
    """Whether `1.0` would be the wrong way to write the value 1, as for an integer in draft 4."""
    old = (node.keywords["type"] for node in shape.having("type") if node.draft <= 4)
    return any("number" not in named_types(names) for names in old)
