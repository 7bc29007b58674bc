"""`uniqueItems` for strings and integers, which no grammar can express.

The grammar lets `MARK` follow an item of such a set, and nothing else. No text ever holds the
mark: asking whether it could come next is how this tells a set's items from other values. Then
it forbids each token that would finish an item a second time. That leaves no dead end, because
these items can always be made longer. Zero, and an integer with an exponent, cannot be, and so
are refused at their last digit.
"""

import json
from bisect import bisect_left, insort
from enum import Enum, auto
from functools import cache, partial
from typing import NamedTuple

from harmony_guard.constraints.interface import Layer, TextMatcher
from harmony_guard.constraints.terms import literal
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import ordinary_tokens

_MARK = b"\0"
MARK = literal(_MARK.decode())

_QUOTE, _BACKSLASH = b'"\\'


class _Mode(Enum):
    BETWEEN = auto()
    STRING = auto()
    ESCAPE = auto()
    INTEGER = auto()


class _State(NamedTuple):
    first: int = 0
    last: int = 0
    """The items of the current set, as a span of all the items so far. Sets do not nest."""
    mode: _Mode = _Mode.BETWEEN
    start: int = 0
    """Where in the text the unfinished scalar starts."""
    length: int = 0


class _Tokens(NamedTuple):
    unmarked: rows.Bitmask
    finishing: rows.Bitmask
    """Those that can finish a string, or the integer 0."""
    spanning: rows.Bitmask
    """Those that can finish one string and hold the whole of another."""


@cache
def sets_layer() -> Layer:
    tokens = _Tokens(
        rows.where(lambda text: _MARK not in text),
        rows.where(lambda text: _QUOTE in text or text == b"0"),
        rows.where(lambda text: text.count(_QUOTE) >= 3),
    )
    return partial(_SetMatcher, tokens=tokens)


class _SetMatcher:
    def __init__(self, grammar: TextMatcher, tokens: _Tokens) -> None:
        self._grammar, self._tokens = grammar, tokens
        self._text = bytearray()
        self._states = [_State()]
        self._items: list[bytes] = []
        self._seen: list[bytes] = []
        """The items of the current set, sorted."""

    def fill(self, row: rows.Bitmask) -> None:
        self._grammar.fill(row)
        row &= self._tokens.unmarked
        repeats = [
            token for token in rows.tokens_in(row & self._candidates(row)) if not self._after(token)
        ]
        if repeats:
            row &= ~rows.of(repeats)

    def accept(self, token: int) -> bool:
        if not rows.allows(self._tokens.unmarked, token):
            return False
        step = self._after(token)
        if step is None or not self._grammar.accept(token):
            return False
        state, items = step
        if state.first != self._states[-1].first:
            self._seen.clear()
        self._items += items
        for item in self._items[max(state.first, self._states[-1].last) :]:
            insort(self._seen, item)
        self._states.append(state)
        self._text += ordinary_tokens()[token]
        return True

    def rollback(self, count: int) -> None:
        self._grammar.rollback(count)
        before = self._states[-1]
        del self._states[len(self._states) - count :]
        first, last, _, _, length = self._states[-1]
        if first == before.first:
            for item in self._items[last:]:
                del self._seen[bisect_left(self._seen, item)]
        else:
            self._seen = sorted(self._items[first:last])
        del self._text[length:], self._items[last:]

    @property
    def complete(self) -> bool:
        return self._grammar.complete

    def _candidates(self, allowed: rows.Bitmask) -> rows.Bitmask:
        """The tokens that might repeat an item. Only these are tried, since that is slow."""
        *_, mode, start, _ = self._states[-1]
        if not self._seen:
            return self._tokens.spanning
        if mode is _Mode.BETWEEN:
            return self._tokens.finishing
        begun = bytes(self._text[start:])
        if mode is _Mode.INTEGER:
            is_new = begun.lstrip(b"-").isdigit() and self._from(begun) != begun
            return self._tokens.finishing if is_new else allowed
        before_escapes = begun.partition(b"\\")[0]
        may_repeat = self._from(before_escapes).startswith(before_escapes)
        return self._tokens.finishing if may_repeat else self._tokens.spanning

    def _from(self, item: bytes) -> bytes:
        """The first item of the current set that does not sort before `item`, or nothing."""
        index = bisect_left(self._seen, item)
        return self._seen[index] if index < len(self._seen) else b""

    def _after(self, token: int) -> tuple[_State, list[bytes]] | None:
        """The state that `token` leads to and the items that it finishes, or None on a repeat."""
        first, last, mode, start, length = self._states[-1]
        items: list[bytes] = []
        piece = ordinary_tokens()[token]
        for index, byte in enumerate(piece):
            end = None
            if mode is _Mode.ESCAPE:
                mode = _Mode.STRING
            elif mode is _Mode.STRING:
                if byte == _QUOTE:
                    mode, end = _Mode.BETWEEN, index + 1
                elif byte == _BACKSLASH:
                    mode = _Mode.ESCAPE
            elif mode is _Mode.INTEGER:
                if byte not in b"0123456789.eE+-":
                    mode, end = _Mode.BETWEEN, index
            elif byte in b'"-0123456789':
                mode, start = _Mode.STRING if byte == _QUOTE else _Mode.INTEGER, length + index

            if end is not None and self._grammar.would_take(piece[:end] + _MARK):
                item = _canonical(bytes(self._text[start:]) + piece[max(start - length, 0) : end])
                in_token = item in items[max(first - last, 0) :]
                if in_token or (first < last and self._from(item) == item):
                    return None
                items.append(item)
            if mode is _Mode.BETWEEN and byte in b"[]":
                first = last + len(items)
        if mode is _Mode.INTEGER:
            item = bytes(self._text[start:]) + piece[max(start - length, 0) :]
            is_final = item == b"0" or b"e" in item.lower()
            is_item = is_final and first < last and self._grammar.would_take(piece + _MARK)
            if is_item and self._from(item := _canonical(item)) == item:
                return None
        return _State(first, last + len(items), mode, start, length + len(piece)), items


def _canonical(item: bytes) -> bytes:
    """A string as its opening quote and its characters, unescaped. An integer as its digits."""
    if item[0] == _QUOTE:
        return f'"{json.loads(item)}'.encode()
    return item if item.lstrip(b"-").isdigit() else b"%d" % float(item)
