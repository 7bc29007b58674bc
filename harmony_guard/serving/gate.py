"""Keeps each header from the client until it shows whether its message belongs to the turn.

Two kinds do not. A call to a tool that is not on offer is withheld, for `retry` to deal with.
And after a call or an answer, what is no call is dropped, so that the turn ends there:

    sampled   call <|end|> <|start|>functions <|call|>      the guard has forced the last token
    client    call <|call|>

A header that is one of `forms.SLIPS` passes in the form that it means.
"""

import re
from collections.abc import Sequence
from itertools import accumulate

from harmony_guard.decoding.fractions import FractionHold
from harmony_guard.decoding.header import extend
from harmony_guard.decoding.header_lengths import to_bytes
from harmony_guard.parsing.headers import could_be_cut, read_slip
from harmony_guard.parsing.recipients import refusal
from harmony_guard.protocol import forms
from harmony_guard.protocol.faults import FaultKind
from harmony_guard.protocol.policy import Policy, Unoffered, may_retry
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import STOP_TOKENS, Marker, encode_text

_OPENING = to_bytes(forms.OPENING)
_ADDRESS = re.compile(f"{forms.TO}({forms.NAME_CHARACTERS}+)")
_END, _MESSAGE = Marker.END.value, Marker.MESSAGE.value


class Gate:
    """For one generation. `written` is what its prompt holds of the first message."""

    def __init__(self, spec: TurnSpec, policy: Policy, written: Sequence[int]) -> None:
        self._spec, self._withholds = spec, policy.unoffered is Unoffered.RETRY
        self._held: list[int] | None = []
        """None in a body."""
        self._written = b""
        """What the prompt holds of the header."""
        self._stop: Marker | None = None
        """After a call or an answer: the token that would end the turn with it."""
        self._is_shut = False
        self._fractions: FractionHold | None = None
        self.recipient: str | None = None
        """That of the call which is withheld. All that follows its opening is dropped."""
        self.kind: str | None = None
        """The fault that the gate has kept from the client, if it has."""
        self.dropped = 0
        """How many tokens ran on past the end of the turn."""
        self.taken_back = 0
        """How many the next generation is to go on without: see `decoding.fractions`."""
        self.mended: list[tuple[int, int]] = []
        """For each slip: how many tokens have passed before it, and how many it has lost."""
        self._passed, self._takes_slips = 0, policy.takes_slips(spec)
        self.feed(written[: written.index(_MESSAGE) + 1] if _MESSAGE in written else written)
        self._passed, self.mended = 0, []
        if self._held:
            self._written, self._held = _spell(self._held), []

    def feed(self, tokens: Sequence[int]) -> Sequence[int]:
        """The tokens that the client may have now, which start with any that were held."""
        if self._held is None and not (self._fractions or self.recipient or _END in tokens):
            self._passed += len(tokens)
            return tokens
        passed: list[int] = []
        for token in tokens:
            if self.recipient:
                break
            if self._held is not None:
                self._held.append(token)
                if token == _MESSAGE and not self._is_shut:
                    passed += self._judge(self._held, self._passed + len(passed))
                continue
            passed += self._fractions.feed(token) if self._fractions else [token]
            if token == _END:
                self._held, self._written = [passed.pop()] if self._stop else [], b""
        self._passed += len(passed)
        return passed

    def end(self, was_masked: bool) -> None:
        """The generation is over, perhaps inside a header."""
        if was_masked and self._fractions and self._fractions.is_signalled:
            self.kind, self.taken_back = FaultKind.SCHEMA_MISMATCH, len(self._fractions.held)
        if not (held := self._held):
            return
        text = _spell(held).decode("utf-8", "surrogateescape")
        has_stopped = held[-1] in (_END, *STOP_TOKENS) or not could_be_cut(text)
        self._is_shut |= bool(self._stop) and has_stopped
        if self._withholds and not self._is_shut and (found := _ADDRESS.search(text)):
            name, allowed = found[1], (*self._spec.may_call.names, *self._spec.may_call.namespaces)
            if not any(name.startswith(each) or each.startswith(name) for each in allowed):
                self._held = self._refuse(name, held) or self._held
        if self._stop and self._is_shut and was_masked:
            self._held, self.dropped = [self._stop.value], len(held) - 1
            self.kind = self.kind or FaultKind.WRONG_CLOSER

    def flush(self) -> Sequence[int]:
        held = [*(self._fractions.held if self._fractions else ()), *(self._held or ())]
        self._held = self._fractions = None
        return held

    def _judge(self, header: list[int], position: int) -> list[int]:
        spelled = (self._written + _spell(header[:-1])).removeprefix(_OPENING)
        text = spelled.decode("utf-8", "surrogateescape")
        read = forms.read_header(text)
        slip = read_slip(text) if self._takes_slips and not read else None
        read = read or slip
        recipient, spec = read and read.recipient, self._spec
        if self._stop and not recipient:
            self._is_shut = True
            return []
        if recipient and self._withholds and not spec.may_call.admits(spec.addressed(recipient)):
            return self._refuse(recipient, header)
        self._held = self._stop = self._fractions = None
        if read and read.kind is not forms.Kind.ASIDE:
            self._stop = forms.CLOSERS[read.kind]
            is_checked = recipient or spec.answer_constraint
            self._fractions = FractionHold(self._stop) if is_checked else None
        return self._mend(header, slip, position) if slip else header

    def _mend(self, header: list[int], meant: forms.Header, position: int) -> list[int]:
        start = header.index(Marker.CHANNEL) + 1
        kept = to_bytes(forms.TO if meant.recipient else Marker.MESSAGE.symbol)
        end = next(at for at in range(start, len(header)) if _spell(header[at:]).startswith(kept))
        self.mended.append((position + start + 1, end - start - 1))
        return [*header[:start], *encode_text(meant.channel), *header[end:]]

    def _refuse(self, recipient: str, header: list[int]) -> list[int]:
        """Returns the header's opening, which the message after a retry will use."""
        self.kind = refusal(recipient, self._spec)
        if self._stop and not may_retry(self._spec, self._stop):
            self._is_shut = True
            return []
        self.recipient, self._held = recipient, None
        starts = accumulate((len(_spell([token])) for token in header), initial=len(self._written))
        return header[: sum(start < len(_OPENING) for start in starts)]


def _spell(header: Sequence[int]) -> bytes:
    """A token that no header holds becomes a line break, but for the `<|end|>` before it."""
    return b"".join(extend(b"", token) or b"\n" * (token != _END) for token in header)
