"""From text to token ids, and back."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain

from harmony_guard import cancellation
from harmony_guard.protocol.vocabulary import (
    LOGITS_WIDTH,
    encode,
    encode_text,
    linear_encoding,
    token_bytes,
)

_INVALID_BYTE = 187
"""The token of the byte 0xFF."""

# The library's tokenizer holds the GIL, and is quadratic in the length of a word. So it gets short
# blocks that end between words, and a longer word goes to the linear one. That would overflow
# its stack on an endless word, which is therefore cut, though never inside a spelled marker.
_SHORT, _LONG = 512, 65_536
_END = r'(?:\Z|(?<=[^\W_])(?=[\s,.;:"/+=)\]}\uff0c\u3001\u3002]))'
_BLOCK = re.compile(
    rf".{{1,{_SHORT}}}{_END}|.{{1,{_LONG}}}?{_END}|.{{1,{_LONG}}}(?=<\|)|.{{1,{_LONG}}}", re.DOTALL
)
_SHORT_BYTES = 4 * _SHORT
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def tokenize(source: str) -> list[int]:
    """Tokenise saved output. A spelled marker is that marker, and a lone surrogate a bad byte."""
    tokens: list[int] = []
    for run in _SURROGATE.split(source):
        tokens += chain.from_iterable(in_blocks(run, reads_markers=True))
        tokens.append(_INVALID_BYTE)
    return tokens[:-1]


def tokenize_text(text: str) -> list[int]:
    """Tokenise a body. A spelled marker stays text."""
    return list(chain.from_iterable(in_blocks(text)))


def in_blocks(text: str, reads_markers: bool = False) -> Iterator[list[int]]:
    """Its tokens, a few at a time, so that the caller can stop and other threads can run."""
    for match in _BLOCK.finditer(text):
        cancellation.check()
        if len((block := match[0]).encode(errors="replace")) <= _SHORT_BYTES:
            yield encode(block) if reads_markers else encode_text(block)
        elif reads_markers:
            yield linear_encoding().encode(block, allowed_special="all")
        else:
            yield linear_encoding().encode_ordinary(block)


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
