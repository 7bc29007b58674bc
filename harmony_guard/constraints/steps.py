"""The arithmetic of `multipleOf`. It is exact in decimal: 19.99 is a multiple of 0.01."""

import math
import re
import sys
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from harmony_guard.constraints.limits import MAX_DECIMALS
from harmony_guard.constraints.numerals import LARGEST_EXACT, Interval
from harmony_guard.constraints.refusal import Refusal

_TRAILING_ZEROS = 16
_BEYOND = Decimal(2 * LARGEST_EXACT)
"""Stands for any larger bound, which may be infinite."""
_PREFIX = re.compile(rb"(-?)(\d*)(?:(?<=\d)(\.)(\d*))?")


class Step(NamedTuple):
    """The multiples of `size` from `low` to `high`, all in units of the last decimal place."""

    size: int
    low: int
    high: int
    places: int

    @classmethod
    def of(cls, steps: list[Fraction], interval: Interval, *, integer: bool) -> "Step":
        denominator = 1 if integer else math.gcd(*(step.denominator for step in steps))
        step = Fraction(math.lcm(*(step.numerator for step in steps)), denominator)
        places = next((n for n in range(MAX_DECIMALS + 1) if 10**n % denominator == 0), None)
        if places is None:
            raise Refusal(f"it has more than {MAX_DECIMALS} decimal places")
        largest = Fraction(LARGEST_EXACT)
        if places and step * 10**places != 1:
            # A longer numeral would no longer be a multiple once it is rounded to a double.
            largest = Fraction(10**sys.float_info.dig - 1, 10**places)
            if 256 % denominator == 0:
                largest = max(largest, Fraction(10**12))
        places += 0 if integer else _TRAILING_ZEROS
        scale = 10**places
        least, most = (Fraction(min(max(each, -_BEYOND), _BEYOND)) for each in interval.doubles())
        low, high = max(least, -largest) * scale, min(most, largest) * scale
        return cls(int(step * scale), math.ceil(low), math.floor(high), places)

    def can_start(self, text: bytes) -> bool:
        """Whether a multiple starts with `text`."""
        return any(self._completions(text))

    def matches(self, text: bytes) -> bool:
        if not text[-1:].isdigit() or not self.can_start(text):
            return False
        value = Fraction(text.decode()) * 10**self.places
        return self.low <= value <= self.high and not value % self.size

    def next_digits(self, text: bytes) -> Iterator[tuple[int, slice | list[int]]]:
        """The groups of up to three digits that can follow `text`, by length and value."""
        for digits, span, offsets in self._completions(text):
            for length in range(1, min(digits, 3) + 1):
                unit = span // 10**length
                if self.size <= unit:
                    yield length, slice(offsets[0] // unit, offsets[-1] // unit + 1)
                else:
                    yield length, [offset // unit for offset in offsets]

    def _completions(self, text: bytes) -> Iterator[tuple[int, int, range]]:
        """The multiples that start with `text`, for each length that its last part can have.

        Yields the count of digits still to come, the span of values that they cover, and where
        in that span the multiples are.
        """
        if not (parts := _PREFIX.fullmatch(text)):
            return
        minus, whole, point, fraction = parts.groups(b"")
        if point and not 0 < self.places >= len(fraction):
            return
        low, high = (max(-self.high, 1), -self.low) if minus else (self.low, self.high)
        places, value = 0 if point else self.places, int(whole + fraction or 0)
        most = self.places - len(fraction) if point else len(str(LARGEST_EXACT)) - len(whole)
        for digits in [most] if point else range(not whole, most + 1):
            span, width = 10 ** (digits + places), len(whole) + (0 if point else digits)
            # Only a single digit may start with 0.
            smallest = 10 ** (width - 1 + self.places) if width > 1 else 0
            start = value * span
            first = -(-max(start, low, smallest) // self.size) * self.size
            if offsets := range(first - start, min(span, high - start + 1), self.size):
                yield digits, span, offsets
