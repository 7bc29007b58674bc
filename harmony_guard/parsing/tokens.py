"""From text to token ids, and back."""

import codecs
import re
from collections.abc import Iterable
from functools import cache

from harmony_guard.protocol.vocabulary import LOGITS_WIDTH, encode, encode_text, token_bytes

_INVALID_BYTE = 187
"""The token of the byte 0xFF."""


# The tokenizer takes quadratic time on a long run of one character, and then overflows its stack.
# So it gets blocks, which end between words where they can, and never inside a spelled marker.
_WORD_END = r'(?<=[^\W_])(?=[\s,.;:"/+=)\]}\uff0c\u3001\u3002])'
_BLOCK = re.compile(r".{1,2048}(?:\Z|" + _WORD_END + r")|.{1,2048}(?=<\|)|.{1,2048}", re.DOTALL)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def tokenize(source: str) -> list[int]:
    """Tokenise saved output. A spelled marker is that marker, and a lone surrogate a bad byte."""
    tokens: list[int] = []
    for run in _SURROGATE.split(source):
        tokens += [token for block in _BLOCK.findall(run) for token in encode(block)]
        tokens.append(_INVALID_BYTE)
    return tokens[:-1]


def tokenize_text(text: str) -> list[int]:
    """Tokenise a body. A spelled marker stays text."""
    return [token for block in _BLOCK.findall(text) for token in encode_text(block)]


def spell(tokens: Iterable[int]) -> str:
    """Any ids as text, with special tokens spelled out."""
    return b"".join(map(_spelling, tokens)).decode(errors="replace")


def _spelling(token: int) -> bytes:
    return token_bytes(token) if 0 <= token < LOGITS_WIDTH else b"<|no such token|>"


@cache
def whole_text(token: int) -> str | None:
    """The text of an ordinary token, or None unless it is made of whole characters."""
    try:
        return token_bytes(token).decode()
    except UnicodeDecodeError:
        return None


def decode(data: bytes) -> tuple[str, bytes, bytes]:
    """The text in `data`, the start of a character left at its end, and the first bad bytes."""
    try:
        text, used = codecs.utf_8_decode(data)
        bad = b""
    except UnicodeDecodeError as error:
        text, used = codecs.utf_8_decode(data, "replace")
        bad = data[error.start : error.end]
    return text, data[used:], bad
