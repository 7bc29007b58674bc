"""JSON numbers within bounds, with or without a fraction or an exponent.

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
_FRACTION = r"(\.[0-9]+)?"
_ZEROS = r"(\.0{1,20})?"
_UP, _DOWN = r"[eE]\+?0{0,2}", "[eE]-0{0,2}"
_FINITE = regex(
    rf"-?(0|[1-9][0-9]{{0,199}}){_FRACTION}({_UP}[0-9]{{1,2}}|{_DOWN}[0-9]{{1,3}})?"
    rf"|-?(0|[1-9][0-9]{{0,7}}){_FRACTION}{_UP}[12][0-9][0-9]"
    rf"|-?[0-9]{_FRACTION}{_UP}30[0-7]|-?1(\.([0-6][0-9]*|7([0-8][0-9]*)?))?{_UP}308"
)
_WHOLE = regex(
    rf"-?([0-9]+{_ZEROS}|[0-9]+(\.[0-9]{{1,20}})?{_UP}([2-9][0-9]|[1-9][0-9][0-9])|"
    + "|".join(
        rf"[0-9]+(\.[0-9]{{0,{n}}}0{{0,20}})?{_UP}{n}|[0-9]*0{{{n}}}{_ZEROS}{_DOWN}{n}"
        for n in range(20)
    )
    + ")"
)
"""Of the numerals, those whose value is an integer: `12`, `12.0`, `1.2e1` and `120e-1`."""
_ZERO = regex(rf"-?0(\.0+|(\.0+)?({_UP}|{_DOWN})[0-9]{{1,2}})")
_MANTISSAS = range(-4, 16)
"""The orders of magnitude that a bounded numeral may have before its exponent."""
_MINUS, _NO_FRACTION = literal("-"), regex(_ZEROS)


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


def spellings(number: Number, is_plain: bool, is_brief: bool) -> Term:
    """`is_plain` allows an integer only its digits, and `is_brief` no exponent."""
    if not number:
        return regex("-?0") if is_plain else _ZERO | regex("-?0")
    is_large = abs(number) > LARGEST_EXACT
    if is_plain or (is_large and (abs(number) > _LARGEST or float(number) != number)):
        return literal(json.dumps(number if is_large else int(number)))
    if is_brief and not is_large and number == int(number):
        return literal(str(int(number))) + _NO_FRACTION
    value = Decimal(json.dumps(abs(number)))
    order, digits = value.adjusted(), _significant(value)
    forms = [str(int(value))] if is_large and value == abs(number) else []
    for mantissa in {
        min(order, 0),
        *(m for m in _MANTISSAS if min(order, 0) <= m <= max(order, 0)),
    }:
        padded = "0" * -mantissa + digits if mantissa < 0 else digits.ljust(mantissa + 1, "0")
        whole, fraction = padded[: max(mantissa, 0) + 1], padded[max(mantissa, 0) + 1 :]
        written = rf"{whole}\.{fraction}0{{0,20}}" if fraction else whole + _ZEROS
        exponent = _exponents(order - mantissa, order - mantissa)
        forms.append(written + exponent + "?" * (mantissa == order))
    return regex(f"{'-' * (number < 0)}({'|'.join(forms)})")


def within(interval: Interval, *, integer: bool, is_plain: bool = False) -> Term:
    if any(interval):
        least, most = map(Decimal, interval.integers(int(exact(_LARGEST))))
        low, high = interval.doubles()
        low, high = (max(low, least), min(high, most)) if integer else (low, high)
        plain, others = _signed(least, most, is_plain=True), _signed(low, high, is_plain=False)
    else:
        plain, others = _INTEGER, _FINITE
    return plain if is_plain else plain | (others & _WHOLE if integer else others)


def unbounded_integers(interval: Interval, *, is_plain: bool) -> Term:
    """Integers that can always be made longer. There is no upper bound."""
    spelled = within(interval, integer=True, is_plain=is_plain)
    if interval.lower:
        longer = within(interval, integer=True, is_plain=True) + regex("[0-9]*")
        return (longer | spelled) & regex("[^-]+")
    return regex("-?[1-9][0-9]*") | (spelled & regex("[^-]+|-[1-9][^-]*"))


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


def _signed(low: Decimal, high: Decimal, *, is_plain: bool) -> Term:
    """Plain integers, or else the numerals that have a fraction or an exponent."""
    if low > high:
        return NOTHING
    least = Decimal(1 if is_plain else "5e-324")
    zero = (regex("-?0") if is_plain else _ZERO) if low <= 0 <= high else NOTHING
    positive = _between(max(low, least), high, is_plain)
    negative = _between(max(high.copy_negate(), least), low.copy_negate(), is_plain)
    return zero | positive | (_MINUS + negative)


def _between(low: Decimal, high: Decimal, is_plain: bool) -> Term:
    """Positive numerals, compared by order of magnitude, and at the two ends by their digits.

    A mantissa must not show by itself that it is out of bounds. If `150` could begin `150e-1`
    under a maximum of 100, a model that meant 150 would be left with only that.
    """
    if low > high:
        return NOTHING
    first, last = low.adjusted(), high.adjusted()
    from_low, past_high = _digits_from(low, exclusive=False), _digits_from(high, exclusive=True)
    mantissas = [m for m in _MANTISSAS if (first < 0 or m >= 0) and m <= max(last, 0)]

    def orders(least: int, most: int) -> Term:
        return _orders(least, most, None if is_plain else mantissas)

    if first == last:
        return (orders(first, last) & from_low) - past_high
    lower = (orders(first, first) & from_low) | orders(first + 1, last - 1)
    if last in mantissas and last > 0 and not is_plain:
        lower -= regex(f"[0-9]{{{last + 1}}}.*") & past_high
    return lower | (orders(last, last) - past_high)


def _orders(first: int, last: int, mantissas: Sequence[int] | None) -> Term:
    """Numerals whose leading digit is worth from `10**first` to `10**last`.

    With no `mantissas`, they are plain integers.
    """
    if first > last:
        return NOTHING
    forms = []
    if last >= 0:
        forms.append(f"[1-9][0-9]{{{max(first, 0)},{last}}}" + (r"\.[0-9]+" if mantissas else ""))
    if first < 0:
        forms.append(rf"0\.0{{{max(-last, 1) - 1},{-first - 1}}}[1-9][0-9]*")
    for order in mantissas or ():
        reach = 29 if order else 400  # Each ten of exponents lengthens the grammar.
        least, most = max(first - order, -reach), min(last - order, reach)
        if least <= most:
            whole, small = f"[1-9][0-9]{{{order}}}{_FRACTION}", rf"0\.0{{{~order}}}[1-9][0-9]*"
            forms.append((small if order < 0 else whole) + _exponents(least, most))
    return regex("|".join(forms))


def _exponents(first: int, last: int) -> str:
    signs = {_UP: range(max(first, 0), last + 1), _DOWN: range(max(-last, 0), -first + 1)}
    return "(" + "|".join(f"{e}({_listed(sizes)})" for e, sizes in signs.items() if sizes) + ")"


def _listed(numbers: Iterable[int]) -> str:
    decades = groupby(map(str, numbers), lambda number: number[:-1])
    return "|".join(f"{head}[{''.join(each[-1] for each in run)}]" for head, run in decades)


def _significant(number: Decimal) -> str:
    return "".join(map(str, number.as_tuple().digits)).strip("0")


def _digits_from(number: Decimal, *, exclusive: bool) -> Term:
    """Numerals whose significant digits sort at or after those of `number`, or strictly after."""
    term = regex("[0.]*[1-9].*" if exclusive else ".*")
    for digit in map(int, reversed(_significant(number))):
        greater = regex(rf"\.?[{digit + 1}-9].*") if digit < 9 else NOTHING
        term = either([greater, regex(rf"\.?{digit}") + term])
    return regex(r"(0\.0*)?") + term
