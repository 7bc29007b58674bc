"""The arithmetic of `multipleOf`. It is exact in decimal: 19.99 is a multiple of 0.01."""

import math
import re
import sys
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from harmony_guard.constraints.limits import MAX_DECIMALS
from harmony_guard.constraints.numerals import LARGEST_EXACT, Interval
from harmony_guard.constraints.refusal import Refusal

_TRAILING_ZEROS = 16
_BEYOND = Decimal(2 * LARGEST_EXACT)
"""Stands for any larger bound, which may be infinite."""
_EXPONENTS = range(-MAX_DECIMALS, len(str(LARGEST_EXACT)))
_PREFIX = re.compile(rb"(-?)(\d*)(?:(?<=\d)(\.)(\d*))?")


class Step(NamedTuple):
    """The multiples of `size` from `low` to `high`, all in units of the last decimal place."""

    size: int
    low: int
    high: int
    places: int

    @classmethod
    def of(cls, steps: list[Fraction], interval: Interval, is_plain: bool) -> "Step":
        """`is_plain` allows an integer only its digits."""
        denominator = math.gcd(*(step.denominator for step in steps))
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
        places += 0 if is_plain else _TRAILING_ZEROS
        scale = 10**places
        least, most = (Fraction(min(max(each, -_BEYOND), _BEYOND)) for each in interval.doubles())
        low, high = max(least, -largest) * scale, min(most, largest) * scale
        return cls(int(step * scale), math.ceil(low), math.floor(high), places)

    def can_start(self, text: bytes) -> bool:
        """Whether a multiple starts with `text`."""
        return bool(self._exponent_endings(text)) or any(self._completions(text))

    def matches(self, text: bytes) -> bool:
        if b"e" in text.lower():
            return b"" in self._exponent_endings(text)
        return text[-1:].isdigit() and self.can_start(text) and self.holds(Fraction(text.decode()))

    def holds(self, number: Fraction) -> bool:
        units = number * 10**self.places
        return self.low <= units <= self.high and not units % self.size

    def next_digits(self, text: bytes) -> Iterator[tuple[int, slice | list[int]]]:
        """The groups of up to three digits that can follow `text`, by length and value."""
        for rest in filter(bytes.isdigit, self._exponent_endings(text)):
            yield from (
                (length, [int(rest[:length])]) for length in range(1, min(len(rest), 3) + 1)
            )
        for digits, span, offsets in self._completions(text):
            for length in range(1, min(digits, 3) + 1):
                unit = span // 10**length
                if self.size <= unit:
                    yield length, slice(offsets[0] // unit, offsets[-1] // unit + 1)
                else:
                    yield length, [offset // unit for offset in offsets]

    def _exponent_endings(self, text: bytes) -> list[bytes]:
        """If `text` has begun an exponent, each way in which that can go on."""
        mantissa, e, begun = text.lower().partition(b"e")
        options = _exponents(self, mantissa) if e and self.places else ()
        return [each[len(begun) :] for each in options if each.startswith(begun)]

    def _completions(self, text: bytes) -> Iterator[tuple[int, int, range]]:
        """The multiples that start with `text`, for each length that its last part can have.

        Yields the count of digits still to come, the span of values that they cover, and where
        in that span the multiples are. Only after a single digit does it count on an exponent:
        if `33.333` could begin `33.333e1`, a model that meant 33.333 would be left with only that.
        """
        if not (parts := _PREFIX.fullmatch(text)):
            return
        minus, whole, point, fraction = parts.groups(b"")
        low, high = (max(-self.high, 1), -self.low) if minus else (self.low, self.high)
        value = int(whole + fraction or 0)
        is_scientific = self.places and len(whole) <= 1 and whole != b"0"
        for exponent in _EXPONENTS if is_scientific else [0]:
            if (places := self.places + exponent) < len(fraction) or (point and not places):
                continue
            longest = 1 if exponent else len(str(LARGEST_EXACT))
            counts = range(not whole, longest - len(whole) + 1)
            for digits in [places - len(fraction)] if point else counts:
                span = 10 ** (digits + (0 if point else places))
                width = len(whole) + (0 if point else digits)
                # Only a single digit may start with 0.
                smallest = 10 ** (width - 1 + places) if width > 1 or exponent else 0
                start = value * span
                first = -(-max(start, low, smallest) // self.size) * self.size
                if offsets := range(first - start, min(span, high - start + 1), self.size):
                    yield digits, span, offsets


@lru_cache(maxsize=256)
def _exponents(step: Step, mantissa: bytes) -> list[bytes]:
    """The spellings of each exponent that makes a multiple of it."""
    if not mantissa[-1:].isdigit() or not step.can_start(mantissa):
        return []
    value = Fraction(mantissa.decode())
    return [
        sign + zeros + b"%d" % abs(exponent)
        for exponent in _EXPONENTS
        if step.holds(value * Fraction(10) ** exponent)
        for sign, zeros in product((b"", b"+", b"-"), (b"", b"0", b"00"))
        if not exponent or (sign == b"-") == (exponent < 0)
    ]
