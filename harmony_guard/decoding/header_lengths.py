"""How few tokens can finish a header. The budget needs this to keep a header from being cut."""

import math
from functools import lru_cache
from typing import NamedTuple

from harmony_guard.protocol import forms
from harmony_guard.protocol.spec import Recipients
from harmony_guard.protocol.vocabulary import Marker, token_ids

ANY_MEMBER = ".x"
"""Stands for every `.member` of a namespace: all of them can go on in the same ways."""

ANY_NAME = "@"
"""Likewise for every ordinary name, where the recipient is open."""

_Slots = tuple[tuple[bytes, ...], ...]


class HeaderEnds(NamedTuple):
    """Numbers of tokens, up to and including `<|message|>`. Infinite where there is no way."""

    reasoning: float
    last: float
    """For the turn's last message: an answer or a call."""


def to_bytes(header: str) -> bytes:
    return header.encode("utf-8", "surrogateescape")


class HeaderLengths:
    def __init__(self, may_answer: bool, recipients: Recipients) -> None:
        names = (*recipients.names, *(name + ANY_MEMBER for name in recipients.namespaces))
        names += (ANY_NAME,) * recipients.is_open

        def options(slot: str | forms.Slot) -> tuple[bytes, ...]:
            if isinstance(slot, str):
                return (to_bytes(slot),)
            return tuple(map(to_bytes, names if slot is forms.RECIPIENT else slot.options))

        self._reasoning: list[_Slots] = []
        self._lasts: list[_Slots] = []
        for form in forms.allowed_forms(may_answer, bool(recipients), recipients.takes_slips):
            slots = tuple(map(options, (forms.OPENING, *form.slots, Marker.MESSAGE.symbol)))
            (self._reasoning if form.kind is forms.Kind.ASIDE else self._lasts).append(slots)

        self.longest = max(
            sum(max(map(len, slot)) for slot in slots) for slots in self._reasoning + self._lasts
        )
        """No header takes more tokens than this, not counting a namespace member."""
        # An answer's header is shorter than any call's, which spares measuring every name.
        self.shortest_last = int(
            min(_fewest(slots, b"") for slots in self._lasts[: 1 if may_answer else None])
        )

    def after(self, written: bytes) -> HeaderEnds:
        """The fewest tokens that finish a header of which `written` is the start."""
        return HeaderEnds(
            min(_fewest(slots, written) for slots in self._reasoning),
            min(_fewest(slots, written) for slots in self._lasts),
        )


header_lengths = lru_cache(maxsize=256)(HeaderLengths)


def _fewest(slots: _Slots, written: bytes) -> float:
    if not written:
        return sum(min(map(_token_count, slot)) for slot in slots)
    if not slots:
        return math.inf
    within = [option[len(written) :] for option in slots[0] if option.startswith(written)]
    beyond = [written[len(option) :] for option in slots[0] if written.startswith(option)]
    lengths = [_fewest(slots[1:], rest) for rest in beyond]
    if within:
        lengths.append(min(map(_token_count, within)) + _fewest(slots[1:], b""))
    return min(lengths, default=math.inf)


@lru_cache(maxsize=1 << 15)
def _token_count(text: bytes) -> int:
    """The fewest tokens that spell `text`. A marker's symbol is one byte, and so one token."""
    vocabulary = token_ids()
    fewest = [0]
    for end in range(1, len(text) + 1):
        starts = range(max(end - 32, 0), end)
        fewest.append(1 + min(fewest[start] for start in starts if text[start:end] in vocabulary))
    return fewest[-1]
