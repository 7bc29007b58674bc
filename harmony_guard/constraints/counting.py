"""Counts the characters of each JSON string, and feeds the grammar the marks of `lengths`."""

from functools import cache, partial

from harmony_guard.constraints.interface import Layer, TextMatcher
from harmony_guard.constraints.lengths import LEAD, STRIDE, mark
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import ordinary_tokens

_QUOTE, _BACKSLASH, _LEAD = ord('"'), ord("\\"), ord(LEAD)
_OUTSIDE = -1
_HIGH_SURROGATES = (b"\\ud8", b"\\ud9", b"\\uda", b"\\udb")


_State = tuple[int, bytes]
"""The characters begun in the open string, and the last of them if it is an unfinished escape.
The garbage collector skips a plain tuple of these."""


@cache
def marks_layer() -> Layer:
    return partial(_CountingMatcher, unmarked=rows.where(lambda text: _LEAD not in text))


class _CountingMatcher:
    def __init__(self, grammar: TextMatcher, unmarked: rows.Bitmask) -> None:
        self._grammar, self._unmarked = grammar, unmarked
        self._states: list[_State] = [(_OUTSIDE, b"")]

    def fill(self, row: rows.Bitmask) -> None:
        self._grammar.fill(row)
        row &= self._unmarked

    def accept(self, token: int) -> bool:
        if not rows.allows(self._unmarked, token):
            return False
        piece = ordinary_tokens()[token]
        text, length, escape = self._marked(piece)
        if not (self._grammar.accept(token) if text is piece else self._grammar.accept_text(text)):
            return False
        self._states.append((length, escape))
        return True

    def would_take(self, text: bytes) -> bool:
        return self._grammar.would_take(self._marked(text)[0])

    def rollback(self, count: int) -> None:
        self._grammar.rollback(count)
        del self._states[len(self._states) - count :]

    @property
    def complete(self) -> bool:
        return self._grammar.complete

    def _marked(self, piece: bytes) -> tuple[bytes, int, bytes]:
        """`piece` with the marks that fall in it, and the length and escape after it."""
        length, escape = self._states[-1]
        text = piece
        for index, byte in enumerate(piece):
            if escape:
                escape += bytes([byte])
                if len(escape) == _size(escape):
                    escape = b""
            elif byte == _QUOTE:
                length = 0 if length == _OUTSIDE else _OUTSIDE
            elif length != _OUTSIDE and not 0x80 <= byte < 0xC0:
                if length and length % STRIDE == 0:
                    before = text[: len(text) - len(piece) + index]
                    # A key takes no marks.
                    if self._grammar.would_take(before + LEAD.encode()):
                        text = before + mark(length).encode() + piece[index:]
                length += 1
                if byte == _BACKSLASH:
                    escape = b"\\"
        return text, length, escape


def _size(escape: bytes) -> int:
    if not escape.startswith(b"\\u"):
        return 2
    return 12 if escape.lower().startswith(_HIGH_SURROGATES) else 6
