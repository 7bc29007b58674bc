"""The ids that llama.cpp leaves out of a stream.

It sends no event for a token that ends inside a character. The next event has the text of
both, and a count that shows the gap.
"""

from collections.abc import Iterator

from harmony_guard.protocol.vocabulary import encode_text, token_bytes, token_ids

INVALID = token_ids()[b"\xff"]
"""Stands for bytes that were not UTF-8, which reach us only as U+FFFD."""

_REPLACEMENT = "\ufffd"
_LONGEST_TOKEN = 128


def fill_gap(text: str, last: int, count: int | None = None) -> list[int]:
    """The tokens that spell `text` together with the token `last`: `count`, or the fewest."""
    data, end = text.encode(), token_bytes(last)
    for tokens in _splits(data, len(data) - len(end)) if data.endswith(end) else ():
        if count in (None, len(tokens)):
            return tokens
    first, *others = text.removesuffix(end.decode(errors="replace")).split(_REPLACEMENT)
    tokens = encode_text(first)
    for part in others:
        tokens += [INVALID, *encode_text(part)]
    return tokens if INVALID in tokens else [*tokens, INVALID]


def _splits(data: bytes, length: int) -> Iterator[list[int]]:
    """`data[:length]` as tokens that each end inside a character: one way for each count."""
    ways: dict[int, list[int]] = {0: []}
    while ways:
        ways = {
            end: [*tokens, token]
            for start, tokens in ways.items()
            for end in range(start + 1, min(start + _LONGEST_TOKEN, length) + 1)
            if data[end] & 0xC0 == 0x80 and (token := token_ids().get(data[start:end])) is not None
        }
        if length in ways:
            yield ways[length]
