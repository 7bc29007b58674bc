"""JSON numbers within bounds.

A reader takes `12` for an exact integer, and `12.0` or `1.2e1` for the nearest double. So each
spelling gets its own inclusive range, within which both the written and the read value lie.
"""

import json
import math
from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple

from harmony_guard.constraints.terms import NOTHING, Term, either, literal, regex

Number = int | float

_LARGEST = 1.79e308
"""A double, with few digits: each one of a bound costs terms."""
LARGEST_EXACT = 2**53 - 1
_INTEGER = regex("-?(0|[1-9][0-9]{0,307})")
_FINITE = regex(
    r"-?(0|[1-9][0-9]{0,199})(\.[0-9]+)?([eE](-[0-9]{1,3}|\+?0?[0-9]{1,2}))?"
    r"|-?[0-9](\.[0-9]+)?[eE]\+?([12][0-9][0-9]|30[0-7])"
)
_FRACTION = r"(\.[0-9]+)?"
_MINUS = literal("-")


class Bound(NamedTuple):
    value: Number | Fraction
    exclusive: bool

    def admits(self, number: Number | Fraction) -> bool:
        """As a lower bound."""
        return number > self.value if self.exclusive else number >= self.value


class Interval(NamedTuple):
    lower: Sequence[Bound]
    upper: Sequence[Bound]
    """Negated, so that the code for lower bounds serves for both."""

    def admits(self, number: Number) -> bool:
        above = all(bound.admits(number) for bound in self.lower)
        return above and all(bound.admits(-number) for bound in self.upper)

    def integers(self, limit: int) -> tuple[int, int]:
        low, high = (max([-limit, *map(_least_integer, bounds)]) for bounds in self)
        return low, -high

    def doubles(self) -> tuple[Decimal, Decimal]:
        low, high = (max([-_LARGEST, *map(_least_double, bounds)]) for bounds in self)
        return Decimal(repr(low)), Decimal(repr(-high))


def exact(number: Number | Fraction) -> Fraction:
    """The value as the schema's author wrote it: 0.1 is a tenth."""
    return Fraction(str(number))


def spellings(number: Number, *, integer: bool) -> Term:
    if number != int(number) or abs(number) > LARGEST_EXACT:
        return literal(json.dumps(number))
    whole = literal(str(int(number)))
    return whole if integer else whole + regex(r"(\.0{1,16})?")


def within(interval: Interval, *, integer: bool) -> Term:
    if not any(interval):
        return _INTEGER if integer else _INTEGER | _FINITE
    low, high = map(Decimal, interval.integers(int(exact(_LARGEST))))
    integers = _signed(low, high, integer=True)
    return integers if integer else integers | _signed(*interval.doubles(), integer=False)


def unbounded_integers(interval: Interval) -> Term:
    """Integers with one spelling each, and no cap on their digits. There is no upper bound."""
    if not interval.lower:
        return regex("0|-?[1-9][0-9]*")
    return (within(interval, integer=True) + regex("[0-9]*")) & regex("0|[1-9][0-9]*")


def _least_integer(bound: Bound) -> int:
    value = max(Fraction(bound.value), exact(bound.value))
    return math.floor(value) + 1 if bound.exclusive else math.ceil(value)


def _least_double(bound: Bound) -> float:
    if bound.value > _LARGEST:
        return math.inf
    double = float(max(-_LARGEST, bound.value))
    written = Bound(exact(bound.value), bound.exclusive)
    while not (bound.admits(double) and written.admits(exact(double))):
        double = math.nextafter(double, math.inf)
    return double


def _signed(low: Decimal, high: Decimal, *, integer: bool) -> Term:
    if low > high:
        return NOTHING
    least = Decimal(1 if integer else "5e-324")
    zero = regex("-?0" if integer else r"-?0\.0+") if low <= 0 <= high else NOTHING
    positive = _between(max(low, least), high, integer)
    negative = _between(max(high.copy_negate(), least), low.copy_negate(), integer)
    return zero | positive | (_MINUS + negative)


def _between(low: Decimal, high: Decimal, integer: bool) -> Term:
    """Positive numerals, compared by order of magnitude, and at the two ends by their digits."""
    if low > high:
        return NOTHING
    first, last = low.adjusted(), high.adjusted()
    from_low, past_high = _digits_from(low, exclusive=False), _digits_from(high, exclusive=True)
    if first == last:
        return (_orders(first, last, integer) & from_low) - past_high
    return (
        (_orders(first, first, integer) & from_low)
        | _orders(first + 1, last - 1, integer)
        | (_orders(last, last, integer) - past_high)
    )


def _orders(first: int, last: int, integer: bool) -> Term:
    """Numerals whose leading digit is worth from `10**first` to `10**last`.

    Unless `integer`, they have a fraction or an exponent.
    """
    if first > last:
        return NOTHING
    forms = []
    if last >= 0:
        forms.append(f"[1-9][0-9]{{{max(first, 0)},{last}}}" + ("" if integer else r"\.[0-9]+"))
    if first < 0:
        forms.append(rf"0\.0{{{max(-last, 1) - 1},{-first - 1}}}[1-9][0-9]*")
    if not integer:
        signs = {r"\+?": range(max(first, 0), last + 1), "-": range(max(-last, 1), -first + 1)}
        for sign, exponents in signs.items():
            if exponents:
                forms.append(f"[1-9]{_FRACTION}[eE]{sign}0?({_listed(exponents)})")
    return regex("|".join(forms))


def _listed(numbers: Iterable[int]) -> str:
    decades = groupby(map(str, numbers), lambda number: number[:-1])
    return "|".join(f"{head}[{''.join(each[-1] for each in run)}]" for head, run in decades)


def _digits_from(number: Decimal, *, exclusive: bool) -> Term:
    """Numerals whose significant digits sort at or after those of `number`, or strictly after."""
    digits = "".join(map(str, number.as_tuple().digits)).strip("0")
    term = regex("[0.]*[1-9].*" if exclusive else ".*")
    for digit in map(int, reversed(digits)):
        greater = regex(rf"\.?[{digit + 1}-9].*") if digit < 9 else NOTHING
        term = either([greater, regex(rf"\.?{digit}") + term])
    return regex(r"(0\.0*)?") + term
