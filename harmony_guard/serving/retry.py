"""A call to a tool that is not on offer: withhold it, tell the model, and let the turn go on.

sampled   reasoning  <|start|>assistant  call  [note <|start|>assistant]  answer or call
client    reasoning  <|start|>assistant                                   answer or call
"""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from harmony_guard.decoding.budget import default_reserve
from harmony_guard.decoding.header import extend
from harmony_guard.decoding.header_lengths import to_bytes
from harmony_guard.parsing.recipients import refusal
from harmony_guard.prompting.tokens import render_tool_result
from harmony_guard.protocol import forms
from harmony_guard.protocol.policy import Unoffered
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import Marker
from harmony_guard.serving.plan import Plan

MAX_TRIES = 2

_OPENING = to_bytes(forms.OPENING)
_ADDRESS = re.compile(f"{forms.TO}({forms.NAME_CHARACTERS}+)")
_MAX_LISTED = 64
_LEAST_ROOM = 4
"""An answer's header, and one token."""
_END, _MESSAGE = Marker.END.value, Marker.MESSAGE.value


class CallGate:
    """Holds each header of one generation until it shows whether its message may go on."""

    def __init__(self, spec: TurnSpec) -> None:
        self._spec = spec
        self._held: list[int] | None = []
        self._written = _OPENING
        """What the prompt holds of the header."""
        self.recipient: str | None = None
        """That of the call which is withheld. All that follows its opening is dropped."""

    @property
    def kind(self) -> str:
        """The fault that the withheld call would have been."""
        return refusal(self.recipient or "", self._spec)

    def feed(self, tokens: Sequence[int]) -> Sequence[int]:
        """The tokens that the client may have now, which start with any that were held."""
        if self.recipient:
            return ()
        if self._held is None and _END not in tokens:
            return tokens
        passed: list[int] = []
        for token in tokens:
            if self._held is None:
                passed.append(token)
                if token == _END:
                    self._held, self._written = [], b""
            elif token != _MESSAGE:
                self._held.append(token)
            else:
                passed += self._judge([*self._held, token])
                self._held = None
                if self.recipient:
                    break
        return passed

    def end(self) -> bool:
        """Whether a call is withheld, now that the generation is over, perhaps inside a header."""
        text = b"".join(extend(b"", token) or b"" for token in self._held or ())
        address = _ADDRESS.search(text.decode("utf-8", "surrogateescape"))
        allowed = (*self._spec.may_call.names, *self._spec.may_call.namespaces)
        if address and not any(
            address[1].startswith(a) or a.startswith(address[1]) for a in allowed
        ):
            self.recipient, self._held = address[1], self._opening(self._held or [])
        return self.recipient is not None

    def flush(self) -> Sequence[int]:
        held, self._held = self._held or (), None
        return held

    def _judge(self, header: list[int]) -> list[int]:
        written = self._written + b"".join(extend(b"", token) or b"\n" for token in header[:-1])
        text = written.removeprefix(_OPENING)
        read = forms.read_header(text.decode("utf-8", "surrogateescape"))
        if not read or not read.recipient:
            return header
        if self._spec.may_call.admits(self._spec._addressed(read.recipient)):
            return header
        self.recipient = read.recipient
        return self._opening(header)

    def _opening(self, header: list[int]) -> list[int]:
        lengths = (len(extend(b"", token) or b"") for token in header)
        starts = accumulate(lengths, initial=len(self._written))
        return header[: sum(start < len(_OPENING) for start in starts)]


class Generation(NamedTuple):
    """One request to the engine. A turn takes another after each call that is withheld."""

    plan: Plan
    prompt: Sequence[int]
    room: int = 0


def plan_retry(
    last: Generation,
    sampled: Sequence[int],
    recipient: str,
    tries: int,
    context: int,
    may_reason: bool,
) -> Generation | None:
    """What follows the withheld call that ends `sampled`. None if no room is left."""
    spec, settings = last.plan.spec, last.plan.settings
    assert spec is not None and spec.max_tokens is not None
    is_last = tries >= MAX_TRIES
    note = render_tool_result(recipient, _explain(recipient, spec, is_last))
    prompt = [*last.prompt, *sampled, *note]
    room = min(spec.max_tokens - len(sampled), context - len(prompt))
    if room < _LEAST_ROOM:
        return None
    marks = [at for at, token in enumerate(sampled) if token in (_MESSAGE, _END)]
    lengths = [end - start - 1 for start, end in pairwise(marks) if sampled[end] == _END]
    # The reserve stays that of the whole turn, so reasoning must end where it had to before.
    reserve = default_reserve(spec.max_tokens) if settings.reserve is None else settings.reserve
    settings = settings._replace(reserve=reserve)
    if is_last:
        settings = settings._replace(unoffered=Unoffered.STEER)
        spec = spec._with_choice("none")
    if not may_reason or spec.thinking_budget is not None:
        left = max(0, (spec.thinking_budget or 0) - sum(lengths)) if may_reason else 0
        spec = spec._with_thinking_budget(left)
    earlier = last.plan.earlier_messages + len(lengths)
    plan = last.plan._replace(settings=settings, spec=spec, sampling={}, earlier_messages=earlier)
    return Generation(plan.for_prompt(prompt, room), prompt, room)


def _explain(recipient: str, spec: TurnSpec, is_last: bool) -> str:
    names = [*spec.may_call.names, *(name + ".*" for name in spec.may_call.namespaces)]
    problem = f"Error: no tool named {recipient[: forms.MAX_NAME_LENGTH]} is available."
    if is_last or not names:
        return f"{problem} No tool can be called now. Answer the user directly."
    more = f", and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    listed = ", ".join(names[:_MAX_LISTED]) + more
    return f"{problem} The available tools are: {listed}. If none fits, answer the user directly."
