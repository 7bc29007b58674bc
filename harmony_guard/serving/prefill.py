"""What a prompt already holds of the assistant's turn. All choices of a request share it."""

from collections.abc import Sequence
from functools import cached_property

from harmony_guard.parsing.events import Event
from harmony_guard.parsing.parser import HostedParser
from harmony_guard.protocol import forms
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker, encoding, token_bytes

_OPENING = forms.to_tokens(forms.OPENING)
_EMPTY_REASONING = [*forms.write_header(forms.Channel.ANALYSIS), Marker.END.value]
_LONGEST_HEADER = 320


class Prefill:
    """`written` is the open message. A parser gets the middle of a long one as a single piece."""

    def __init__(self, written: list[int] = _OPENING) -> None:
        self.written = written
        self.is_fresh = written == _OPENING

    @property
    def length(self) -> int:
        """The position that a parser gives to the first generated token."""
        head, _, tail = self._pieces
        return len(head) + len(tail)

    @property
    def tokens(self) -> list[int]:
        """What a parser reads before the generated tokens."""
        # The parser starts after an opening. Any other start is a point after a closed message.
        opened = self.written[: len(_OPENING)] == _OPENING
        return (self.written if opened else _EMPTY_REASONING + self.written)[len(_OPENING) :]

    def read_into(self, parser: HostedParser) -> list[Event]:
        head, middle, tail = self._pieces
        events = parser.feed(head)
        if middle:
            parser.feed_text(middle)
        return events + parser.feed(tail)

    @cached_property
    def _pieces(self) -> tuple[list[int], str, list[int]]:
        tokens = self.tokens
        start = _character_start(tokens, min(_LONGEST_HEADER, len(tokens)))
        end = max(start, _character_start(tokens, len(tokens) - 1))
        middle = [token for token in tokens[start:end] if token < FIRST_SPECIAL]
        return tokens[:start], encoding().decode(middle), tokens[end:]


def _character_start(tokens: Sequence[int], at: int) -> int:
    """The nearest place up to `at` that is not inside a character."""
    least = max(0, at - 8)
    while least < at < len(tokens) and 0x80 <= token_bytes(tokens[at])[0] < 0xC0:
        at -= 1
    return at
