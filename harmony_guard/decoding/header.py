"""The header phase.

A header's state is the bytes written so far, however they were tokenised. Each state's mask is
worked out once for a set of tools; after that a step is two cache hits.
"""

import re
from collections import defaultdict
from functools import cache, lru_cache

from harmony_guard.decoding.header_lengths import (
    ANY_MEMBER,
    ANY_NAME,
    HeaderEnds,
    header_lengths,
    to_bytes,
)
from harmony_guard.decoding.header_masks import SYMBOLS, HeaderMasks
from harmony_guard.parsing.headers import read_slip
from harmony_guard.protocol import forms, rows
from harmony_guard.protocol.spec import Recipients
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker, token_bytes

_MEMBER = to_bytes(forms.MEMBER_CHARACTERS + "+")
_NAME = forms.NAME_CHARACTERS + "+"
_OPEN_NAME = re.compile(f"(?<={forms.TO})({_NAME})[\udc80-\udcf7]*\\Z")
_RECIPIENT = re.compile(f"{forms.TO}([^ \udcf8-\udcfe]+)")
_OPENING = to_bytes(forms.OPENING)
_FIRST_SYMBOL = min(SYMBOLS.values())[0]
_IN_HEADERS = (Marker.START, Marker.CHANNEL, Marker.CONSTRAIN, Marker.MESSAGE)
_BEFORE_CHANNEL = _OPENING + SYMBOLS[Marker.CHANNEL]


class Headers:
    """Every header that one set of tools allows. Shared between turns and threads."""

    def __init__(self, may_answer: bool, recipients: Recipients) -> None:
        self.recipients = recipients
        self.masks = HeaderMasks(may_answer, recipients)
        self.lengths = header_lengths(may_answer, recipients)
        names = b"|".join(re.escape(to_bytes(forms.TO + name)) for name in recipients.namespaces)
        self._member = re.compile(b"(%s)[.]%s\\Z" % (names, _MEMBER)) if names else None

    def advance(self, state: bytes, token: int) -> bytes:
        state += SYMBOLS.get(token) or token_bytes(token)
        if self._member and (match := self._member.search(state)):
            return state[: match.end(1)] + to_bytes(ANY_MEMBER)
        if self.recipients.is_open and (name := _OPEN_NAME.search(text := _decode(state))):
            odd = (*self.recipients.names, *self.recipients.namespaces)
            if not any(each.startswith(name[1]) for each in odd):
                return to_bytes(text[: name.start()] + ANY_NAME + text[name.end(1) :])
        return state


headers = lru_cache(maxsize=256)(Headers)


def extend(written: bytes, token: int) -> bytes | None:
    """None for a special token that no header holds, and for a byte that would pass for one."""
    if token < FIRST_SPECIAL:
        return written + token_bytes(token) if max(token_bytes(token)) < _FIRST_SYMBOL else None
    return written + SYMBOLS[token] if token in _IN_HEADERS else None


class HeaderPhase:
    closer = Marker.MESSAGE

    def __init__(self, headers: Headers, opened: bool) -> None:
        """`opened` says that `<|start|>assistant` has been written already."""
        self.headers = headers
        self._states = [_OPENING if opened else b""]
        self._tokens: list[int] = []

    @property
    def written(self) -> bytes:
        return self._states[-1]

    @property
    def is_whole(self) -> bool:
        return self.after(self.closer) is not None

    @property
    def is_in_open_name(self) -> bool:
        text = _decode(self._states[-1]) if self.headers.recipients.is_open else ""
        return text.endswith(forms.TO) or _OPEN_NAME.search(text) is not None

    @property
    def has_recipient(self) -> bool:
        found = _RECIPIENT.search(_decode(self._states[-1]))
        return found is not None and self.headers.recipients.admits(found[1])

    @property
    def is_slip(self) -> bool:
        text = _decode(self._states[-1].removeprefix(_OPENING))
        return self.headers.recipients.takes_slips and read_slip(text) is not None

    def row(self) -> rows.Bitmask:
        return _row(self.headers, self._states[-1])

    def after(self, token: int) -> bytes | None:
        return _after(self.headers, self._states[-1], token)

    def push(self, token: int) -> bool:
        if (state := _after(self.headers, self._states[-1], token)) is not None:
            self._states.append(state)
            self._tokens.append(token)
        return state is not None

    def pop(self, count: int) -> None:
        del self._states[-count:], self._tokens[-count:]

    def row_within(self, room: HeaderEnds) -> rows.Bitmask:
        """Only the tokens after which the header can be finished in the room that it has.

        If there are none, those that finish it soonest, as an answer or a call if it can be.
        """
        longest = self.headers.lengths.longest
        clipped = HeaderEnds(*(max(0, min(tokens, longest)) for tokens in room))
        return _row_within(self.headers, self._states[-1], clipped)

    def without_analysis(self, row: rows.Bitmask) -> rows.Bitmask:
        """`row`, less the tokens that would start this header on the analysis channel."""
        return row & ~_analysis_tokens() if self._states[-1] == _BEFORE_CHANNEL else row

    def header(self) -> forms.Header:
        """What the finished header says."""
        if not self.headers.recipients.is_open:
            return _read(self._states[-1])  # Any member of a namespace has the same kind of body.
        pieces = (SYMBOLS.get(token) or token_bytes(token) for token in self._tokens)
        return _read.__wrapped__(self._states[0] + b"".join(pieces))


def _decode(state: bytes) -> str:
    return state.decode("utf-8", "surrogateescape")


@lru_cache(maxsize=4096)
def _read(state: bytes) -> forms.Header:
    text = _decode(state.removeprefix(_OPENING))
    header = forms.read_header(text) or read_slip(text)
    assert header is not None, "the grammar and read_header come from the same forms"
    return header


@lru_cache(maxsize=4096)
def _after(headers: Headers, state: bytes, token: int) -> bytes | None:
    written = extend(state, token)
    return headers.advance(state, token) if written and headers.masks.admits(written) else None


@lru_cache(maxsize=2048)  # 25 kB a row
def _row(headers: Headers, state: bytes) -> rows.Bitmask:
    return headers.masks.after(state)


@lru_cache(maxsize=512)
def _row_within(headers: Headers, state: bytes, room: HeaderEnds) -> rows.Bitmask:
    groups = _tokens_by_length(headers, state)
    fitting = [left for left in groups if left.reasoning < room.reasoning or left.last < room.last]
    if len(fitting) == len(groups):
        return _row(headers, state)
    if not fitting:
        fitting = [min(groups, key=lambda left: (left.last, left.reasoning))]
    row = rows.blank()
    for left in fitting:
        row |= groups[left]
    return rows.frozen(row)


@lru_cache(maxsize=256)
def _tokens_by_length(headers: Headers, state: bytes) -> dict[HeaderEnds, rows.Bitmask]:
    """The allowed tokens, grouped by how many more the header needs after them."""
    row = _row(headers, state)
    groups: dict[HeaderEnds, rows.Bitmask] = defaultdict(rows.blank)
    is_open = headers.recipients.is_open
    if state.endswith((b"=", to_bytes(ANY_NAME)) if is_open else (b".", to_bytes(ANY_MEMBER))):
        # Inside a name, some 50,000 tokens all lead to one state. Measure it once.
        within = _tokens_within(_NAME if is_open else forms.MEMBER_CHARACTERS + "+")
        if ((row & within) == within).all():
            any_one = rows.tokens_in(within)[0]
            groups[headers.lengths.after(headers.advance(state, any_one))] |= within
            row = row & ~within
    by_state = defaultdict(list)
    for token in rows.tokens_in(row):
        by_state[headers.advance(state, token)].append(token)
    for following, tokens in by_state.items():
        groups[headers.lengths.after(following)] |= rows.of(tokens)
    return groups


@cache
def _tokens_within(pattern: str) -> rows.Bitmask:
    fits = re.compile(pattern).fullmatch
    return rows.where(lambda data: fits(_decode(data)))


@cache
def _analysis_tokens() -> rows.Bitmask:
    return rows.where(to_bytes(forms.Channel.ANALYSIS).startswith)
