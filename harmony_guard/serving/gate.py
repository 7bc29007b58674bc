"""Keeps each header from the client until it shows whether its message belongs to the turn.

Two kinds do not. A call to a tool that is not on offer is withheld, for `retry` to deal with.
And after a call or an answer, what is no call is dropped, so that the turn ends there:

    sampled   call <|end|> <|start|>functions <|call|>      the guard has forced the last token
    client    call <|call|>
"""

import re
from collections.abc import Sequence
from itertools import accumulate

from harmony_guard.decoding.header import extend
from harmony_guard.decoding.header_lengths import to_bytes
from harmony_guard.parsing.recipients import refusal
from harmony_guard.protocol import forms
from harmony_guard.protocol.faults import FaultKind
from harmony_guard.protocol.policy import Policy, Unoffered
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import STOP_TOKENS, Marker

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
        self.recipient: str | None = None
        """That of the call which is withheld. All that follows its opening is dropped."""
        self.kind: str | None = None
        """The fault that the gate has kept from the client, if it has."""
        self.dropped = 0
        """How many tokens ran on past the end of the turn."""
        self.feed(written[: written.index(_MESSAGE) + 1] if _MESSAGE in written else written)
        if self._held:
            self._written, self._held = _spell(self._held), []

    def feed(self, tokens: Sequence[int]) -> Sequence[int]:
        """The tokens that the client may have now, which start with any that were held."""
        if self._held is None and _END not in tokens and not self.recipient:
            return tokens
        passed: list[int] = []
        for token in tokens:
            if self.recipient:
                break
            if self._held is not None:
                self._held.append(token)
                if token == _MESSAGE and not self._is_shut:
                    passed += self._judge(self._held)
            elif token == _END:
                self._held, self._written = [], b""
                (self._held if self._stop else passed).append(token)
            else:
                passed.append(token)
        return passed

    def end(self, was_masked: bool) -> None:
        """The generation is over, perhaps inside a header."""
        if not (held := self._held):
            return
        found = _ADDRESS.search(_spell(held).decode("utf-8", "surrogateescape"))
        allowed = (*self._spec.may_call.names, *self._spec.may_call.namespaces)
        has_stopped = self._stop and (self._is_shut or not found or held[-1] in STOP_TOKENS)
        if found and self._withholds and not has_stopped:
            name = found[1]
            if not any(name.startswith(each) or each.startswith(name) for each in allowed):
                self._held = self._refuse(name, held) or self._held
        if self._stop and was_masked and (has_stopped or self._is_shut):
            self._held, self.dropped = [self._stop.value], len(held) - 1
            self.kind = self.kind or FaultKind.WRONG_CLOSER

    def flush(self) -> Sequence[int]:
        held, self._held = self._held or (), None
        return held

    def _judge(self, header: list[int]) -> list[int]:
        text = (self._written + _spell(header[:-1])).removeprefix(_OPENING)
        read = forms.read_header(text.decode("utf-8", "surrogateescape"))
        recipient, spec = read and read.recipient, self._spec
        if self._stop and not recipient:
            self._is_shut = True
            return []
        if recipient and self._withholds and not spec.may_call.admits(spec._addressed(recipient)):
            return self._refuse(recipient, header)
        is_last = read and read.kind is not forms.Kind.ASIDE
        self._held, self._stop = None, forms.CLOSERS[read.kind] if read and is_last else None
        return header

    def _refuse(self, recipient: str, header: list[int]) -> list[int]:
        """Returns the header's opening, which the message after a retry will use."""
        self.kind = refusal(recipient, self._spec)
        if self._stop is Marker.CALL:  # The model must have that call's result before a retry.
            self._is_shut = True
            return []
        self.recipient, self._held = recipient, None
        starts = accumulate((len(_spell([token])) for token in header), initial=len(self._written))
        return header[: sum(start < len(_OPENING) for start in starts)]


def _spell(header: Sequence[int]) -> bytes:
    """A token that no header holds becomes a line break, but for the `<|end|>` before it."""
    return b"".join(extend(b"", token) or b"\n" * (token != _END) for token in header)
