"""What the model meant by a token that the guard refuses, and which fault it would have caused."""

import math
import re
from typing import NamedTuple

from harmony_guard.decoding.constrained import ConstrainedPhase
from harmony_guard.decoding.either import Either
from harmony_guard.decoding.guard import Guard, current_stage
from harmony_guard.decoding.header import HeaderPhase, extend
from harmony_guard.decoding.header_masks import HeaderMasks
from harmony_guard.decoding.json_object import JsonObjectPhase
from harmony_guard.decoding.text import TextPhase
from harmony_guard.protocol import forms
from harmony_guard.protocol.faults import BUDGET, FaultKind
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import END_OF_TEXT, FIRST_SPECIAL, STOP_TOKENS, Marker

ENDINGS = (Marker.END.value, Marker.RETURN.value, Marker.CALL.value, END_OF_TEXT)
OPENERS = (Marker.START.value, Marker.CHANNEL.value)

_Body = TextPhase | JsonObjectPhase | ConstrainedPhase
_WORD = "[^ \udcf8-\udcfe]*"
_IN_ADDRESS = re.compile(f" to(?:=({_WORD}))?\\Z")
_IN_CHANNEL = re.compile(f"{Marker.CHANNEL.symbol}{_WORD}\\Z")


class Stray(NamedTuple):
    kind: str
    meant: int | None = None
    """Set if the model meant to end a body or a header, or to open a message: that token."""


def due_closer(guard: Guard) -> int | None:
    """The closer, if the body in hand may end here."""
    phase = current_stage(guard).phase
    return phase.closer.value if isinstance(phase, _Body) and phase.is_whole else None


def meant_as(closer: int) -> tuple[int, ...]:
    """The tokens by which a model ends a body that `closer` ends."""
    return ENDINGS + OPENERS if closer == Marker.END else ENDINGS


def diagnose(guard: Guard, token: int) -> Stray:
    """`token` is one that the guard has just refused."""
    stage = current_stage(guard)
    phase = stage.phase
    if isinstance(phase, HeaderPhase):
        if token == Marker.CHANNEL and not phase.written:
            return Stray(FaultKind.BAD_HEADER, Marker.START.value)
        if phase.is_slip and not phase.has_recipient:
            return Stray(FaultKind.BAD_HEADER, Marker.MESSAGE.value)
        if not (phase.is_whole if token == Marker.MESSAGE else phase.after(token)):
            return Stray(_header_fault(guard.spec, phase, token))
        if stage.messages >= forms.MAX_ASIDES:
            return Stray(FaultKind.TOO_MANY_ASIDES)
        return Stray(FaultKind.LOOP if stage.spent == math.inf else BUDGET)
    if not isinstance(phase, _Body):
        return Stray(FaultKind.TRAILING_OUTPUT)
    closer = due_closer(guard)
    meant = closer if closer is not None and token in meant_as(closer) else None
    if token in OPENERS:
        return Stray(FaultKind.MISSING_CLOSER, meant)
    if meant is not None:
        return Stray(FaultKind.WRONG_CLOSER, meant)
    if token >= FIRST_SPECIAL and token not in ENDINGS:
        return Stray(FaultKind.STRAY_TOKEN)
    return Stray(_body_fault(phase, token))


def _body_fault(phase: _Body, token: int) -> str:
    if isinstance(phase, TextPhase):
        if phase.has_looped:
            return FaultKind.LOOP
        if phase.push(token):
            phase.pop(1)
            return BUDGET
        is_empty = token in ENDINGS and phase.is_at_boundary
        return FaultKind.NO_ANSWER if is_empty else FaultKind.INVALID_UTF8
    if phase.closer is not Marker.CALL:
        return FaultKind.SCHEMA_MISMATCH
    if isinstance(phase, ConstrainedPhase):
        if isinstance(phase.constraint, Either):  # Text, which need not be JSON.
            return FaultKind.SCHEMA_MISMATCH
        loose = JsonObjectPhase(phase.closer)
        if all(map(loose.push, phase.tokens)) and (
            loose.is_whole if token in ENDINGS else loose.push(token)
        ):
            return FaultKind.SCHEMA_MISMATCH
    return FaultKind.INVALID_ARGUMENTS


def _header_fault(spec: TurnSpec, phase: HeaderPhase, token: int) -> FaultKind:
    written, allowed = phase.written, phase.headers.recipients
    if token in STOP_TOKENS:
        return FaultKind.NO_ANSWER
    if (wanted := extend(written, token)) is None:
        return FaultKind.BAD_HEADER if written and token == Marker.END else FaultKind.STRAY_TOKEN
    if not written:
        return FaultKind.STRAY_TEXT if token < FIRST_SPECIAL else FaultKind.BAD_HEADER
    if_auto = allowed if allowed.is_open else spec.offered
    if spec.tool_choice != "auto" and HeaderMasks(True, if_auto).admits(wanted):
        return FaultKind.TOOL_CHOICE_IGNORED
    text = (wanted if token < FIRST_SPECIAL else written).decode("utf-8", "surrogateescape")
    if (
        (address := _IN_ADDRESS.search(text))
        and not allowed.is_open
        and not allowed.admits(address[1] or "")
    ):
        if (address[1] or "").startswith(forms.FUNCTION_PREFIX) and spec.functions:
            return FaultKind.UNKNOWN_FUNCTION
        if address[1] or not spec.may_call:
            return FaultKind.UNOFFERED_TOOL
    if (channel := _IN_CHANNEL.search(text)) and not channel[0][1:].startswith(
        tuple(forms.Channel)
    ):
        return FaultKind.UNKNOWN_CHANNEL
    return FaultKind.BAD_HEADER
