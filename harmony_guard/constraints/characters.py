"""Sets of characters, and how they are spelled: as plain text, or inside a JSON string."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from string import ascii_letters

from harmony_guard.constraints.terms import NOTHING, Term, concat, literal, regex

Ranges = tuple[tuple[int, int], ...]
"""Code points, as sorted and separate inclusive ranges. Surrogates are never among them."""

ALL: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
QUOTE = literal('"')

_UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF))
_NUMBERED: Ranges = ((0, 0xFFFF),)
_ASTRAL: Ranges = ((0x10000, 0x10FFFF),)
_SHORT_ESCAPES = dict(zip(b'"\\/\b\f\n\r\t', ['"', r"\\", r"\/", *"bfnrt"], strict=True))


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        elif low <= high:
            merged.append((low, high))
    return _clip(merged, ALL)


def complement(ranges: Ranges) -> Ranges:
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(low - 1 for low, _ in ranges), 0x10FFFF]
    return _clip(zip(starts, ends, strict=True), ALL)


def of(characters: str) -> Ranges:
    return union((ord(character),) * 2 for character in characters)


def holds(ranges: Ranges, point: int) -> bool:
    return any(low <= point <= high for low, high in ranges)


def in_either_case(ranges: Ranges) -> Ranges:
    """Only ASCII letters are folded."""
    letters = "".join(each for each in ascii_letters if holds(ranges, ord(each)))
    return union(ranges + of(letters.swapcase()))


@lru_cache(256)
def as_text(ranges: Ranges) -> Term:
    return regex(_class(ranges)) if ranges else NOTHING


@lru_cache(256)
def as_json(ranges: Ranges) -> Term:
    """Raw, or with any escape."""
    spellings = [_class(raw)] if (raw := _clip(ranges, _UNESCAPED)) else []
    spellings += (rf"\\{name}" for point, name in _SHORT_ESCAPES.items() if holds(ranges, point))
    if numbered := _clip(ranges, _NUMBERED):
        spellings.append(_escapes(numbered))
    for low, high in _clip(ranges, _ASTRAL):
        for (first, last), (start, end) in _split(low - 0x10000, high - 0x10000, 1024):
            lead, trail = (0xD800 + first, 0xD800 + last), (0xDC00 + start, 0xDC00 + end)
            spellings.append(_escapes((lead,)) + _escapes((trail,)))
    return regex("|".join(spellings)) if spellings else NOTHING


def json_text(text: str) -> Term:
    """Its spellings inside a JSON string."""
    text.encode()  # Raises on a lone surrogate.
    return concat(map(_spellings, text))


@lru_cache(4096)
def _spellings(character: str) -> Term:
    return as_json(of(character))


def _clip(ranges: Iterable[tuple[int, int]], windows: Ranges) -> Ranges:
    overlaps = ((max(a, c), min(b, d)) for a, b in ranges for c, d in windows)
    return tuple((low, high) for low, high in overlaps if low <= high)


def _class(ranges: Ranges) -> str:
    return "[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges) + "]"


def _escapes(ranges: Ranges) -> str:
    return r"\\u(" + "|".join(each for low, high in ranges for each in _hex(low, high, 4)) + ")"


def _hex(low: int, high: int, width: int) -> Iterator[str]:
    """Regexes that together match `low` to `high` in `width` hexadecimal digits."""
    if width == 0:
        yield ""
        return
    for (first, last), (start, end) in _split(low, high, 16 ** (width - 1)):
        digits = "0123456789abcdef"[first : last + 1]
        digits += digits.lstrip("0123456789").upper()
        head = f"[{digits}]" if len(digits) > 1 else digits
        yield from (head + tail for tail in _hex(start, end, width - 1))


def _split(low: int, high: int, base: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Cut a range into blocks, each a range of quotients by a range of remainders."""
    (first, start), (last, end) = divmod(low, base), divmod(high, base)
    if first == last:
        yield (first, last), (start, end)
        return
    if start > 0:
        yield (first, first), (start, base - 1)
        first += 1
    if end < base - 1:
        yield (last, last), (0, end)
        last -= 1
    if first <= last:
        yield (first, last), (0, base - 1)
