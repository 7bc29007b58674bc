"""JSON numbers that a step divides, in exact decimal arithmetic: 19.99 is a multiple of 0.01.

A number is read as a whole count of the step's last decimal place. What may follow some of its
digits depends only on how many are left, on the remainder that they must make up, and on the
bounds that still bind. So the terms form a small graph, unless the remainders are many.
"""

import math
import sys
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction

from harmony_guard.constraints.limits import MAX_DECIMALS, MAX_REMAINDERS
from harmony_guard.constraints.numerals import LARGEST_EXACT, Interval
from harmony_guard.constraints.refusal import Fuel, Refusal
from harmony_guard.constraints.terms import EMPTY, NOTHING, Term, either, literal, regex

_MINUS, _POINT = literal("-"), literal(".")
_ZEROS, _ZERO_FRACTION = regex("0{0,16}"), regex(r"(\.0{1,16})?")
_STEPS_TO_WRITE = 16
_LARGEST_KEPT = 10**sys.float_info.dig - 1

_Terms = dict[tuple[int, int, int], Term]


class Multiples:
    """The graphs of one schema. They share `MAX_REMAINDERS`, which stands in for fuel."""

    def __init__(self, fuel: Fuel) -> None:
        self._fuel = fuel
        self._graphs: dict[tuple[Fraction, bool], _Terms] = {}

    def within(self, interval: Interval, steps: list[Fraction], *, integer: bool) -> Term:
        """Up to 2**53, and with no exponent. Raises `Refusal` if the graph is too large."""
        denominator = 1 if integer else math.gcd(*(step.denominator for step in steps))
        step = Fraction(math.lcm(*(step.numerator for step in steps)), denominator)
        places = next((n for n in range(MAX_DECIMALS + 1) if 10**n % denominator == 0), None)
        if places is None:
            raise Refusal(f"it has more than {MAX_DECIMALS} decimal places")
        scale, (least, most) = 10**places, interval.doubles()
        # Rounded to a double, a long numeral loses digits. Only a power of ten still divides it.
        largest = _LARGEST_KEPT if places and step * scale != 1 else LARGEST_EXACT * scale
        low = max(math.ceil(Fraction(least) * scale), -largest)
        high = min(math.floor(Fraction(most) * scale), largest)

        known = self._graphs.get((step, integer), {})
        terms = dict(known)
        room = MAX_REMAINDERS - sum(map(len, self._graphs.values())) + len(known)
        end = _ZEROS if places else EMPTY if integer else _ZERO_FRACTION
        graph = _Graph(int(step * scale), places, end, terms, room, self._fuel)
        term = graph.numerals(max(low, 0), high) | (_MINUS + graph.numerals(max(-high, 1), -low))
        self._graphs[step, integer] = terms
        self._fuel.grant(_STEPS_TO_WRITE * (len(terms) - len(known)))
        return term


@dataclass
class _Graph:
    step: int
    places: int
    end: Term
    terms: _Terms
    room: int
    fuel: Fuel

    def numerals(self, low: int, high: int) -> Term:
        shortest, forms = self.places + 1, []
        for width in range(shortest, max(len(str(high)), shortest) + 1):
            smallest = 10 ** (width - 1) if width > shortest else 0
            first = -(-max(low, smallest) // self.step) * self.step
            forms.append(self._digits(width, first, min(high, 10**width - 1)))
        return either(forms)

    def _digits(self, width: int, first: int, limit: int) -> Term:
        """The last `width` digits, worth `first` or some steps more, up to `limit`."""
        if first > limit:
            return NOTHING
        if not width:
            return self.end
        key = width, first, limit - (limit - first) % self.step
        if key not in self.terms:
            if len(self.terms) >= self.room:
                raise Refusal("it leaves too many remainders; bound the number more closely")
            self.terms[key] = self._choose(*key)
        return self.terms[key]

    def _choose(self, width: int, first: int, last: int) -> Term:
        self.fuel.spend(1)
        unit = 10 ** (width - 1)
        digits: defaultdict[Term, str] = defaultdict(str)
        for digit in range(first // unit, last // unit + 1):
            start = first - digit * unit
            start = start if start >= 0 else start % self.step
            digits[self._digits(width - 1, start, min(last - digit * unit, unit - 1))] += str(digit)
        digits.pop(NOTHING, None)
        heads = (f'"{each}"' if len(each) == 1 else f"/[{each}]/" for each in digits.values())
        term = Term(" | ".join(f"{head} {{}}" for head in heads), tuple(digits))
        if width > self.places:
            return term
        term = _POINT + term if width == self.places else term
        return term if first else term.repeat(0, 1)
