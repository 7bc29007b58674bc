"""What a prompt already holds of the assistant's turn. All choices of a request share it."""

from collections.abc import Sequence
from functools import cached_property

from harmony_guard.parsing import StreamParser
from harmony_guard.parsing.events import Delta, Event
from harmony_guard.protocol import forms
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker, encoding, token_bytes

_OPENING = forms.to_tokens(forms.OPENING)
_EMPTY_REASONING = [*forms.write_header(forms.Channel.ANALYSIS), Marker.END.value]
_LONGEST_HEADER = 320


class Lead:
    """`written` is the open message. A parser gets the middle of a long one as a single piece."""

    def __init__(self, written: list[int] = _OPENING) -> None:
        self.written = written
        self.is_fresh = written == _OPENING
        # The parser starts after an opening. Any other start is a point after a closed message.
        opened = written[: len(_OPENING)] == _OPENING
        tokens = (written if opened else _EMPTY_REASONING + written)[len(_OPENING) :]
        start = _character_start(tokens, min(_LONGEST_HEADER, len(tokens)))
        end = max(start, _character_start(tokens, len(tokens) - 1))
        self._head, self._middle, self._tail = tokens[:start], tokens[start:end], tokens[end:]
        self.length = len(self._head) + len(self._tail)
        """The position that a parser then gives to the first generated token."""

    @property
    def tokens(self) -> list[int]:
        """What a parser reads before the generated tokens."""
        return self._head + self._middle + self._tail

    def read_into(self, parser: StreamParser) -> list[Event]:
        events = parser.feed(self._head)
        if self._middle:
            parser._add(Delta(self._middle_text, len(self._head) - 1))
        return events + parser.feed(self._tail)

    @cached_property
    def _middle_text(self) -> str:
        return encoding().decode([token for token in self._middle if token < FIRST_SPECIAL])


def _character_start(tokens: Sequence[int], at: int) -> int:
    """The nearest place up to `at` that is not inside a character."""
    least = max(0, at - 8)
    while least < at < len(tokens) and 0x80 <= token_bytes(tokens[at])[0] < 0xC0:
        at -= 1
    return at
