"""Whom a call is for, and whether it is delivered.

An address is the raw text after `to=`. It is repaired only into a tool that was offered, and only
by dropping noise around the name. A name is never changed into a similar one.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harmony_guard.protocol import forms
from harmony_guard.protocol.faults import FaultKind
from harmony_guard.protocol.forms import CONTENT_TYPES, FUNCTIONS, MAX_NAME_LENGTH, ROLE, Channel
from harmony_guard.protocol.policy import Policy, Unoffered
from harmony_guard.protocol.spec import TurnSpec

_CLEAN = re.compile(rf"(?!{FUNCTIONS}$)\w[\w./:@-]*(?<![./:])")
_NOISE_BEFORE = re.compile(r"(?:\W|to=|functions?\W)*+")
_NOISE_AFTER = re.compile(rf"(?:\W|{'|'.join([ROLE, *CONTENT_TYPES, *Channel])})\Z")
_LONGEST_NOISE = len(Channel.COMMENTARY)


class Routing(NamedTuple):
    recipient: str | None
    """None if the call is not delivered."""
    fault: FaultKind | None = None


def route(addresses: Sequence[str], spec: TurnSpec | None, policy: Policy) -> Routing:
    """Decide on a call from what follows each `to=` in its header."""
    as_written = addresses[0]
    is_known = spec and (spec.may_call.admits(as_written) or as_written in spec.functions)
    if spec and policy.unoffered is Unoffered.DELIVER and len(addresses) == 1 and not is_known:
        # Unrepaired, and as a function, so that no host runs it as a built-in.
        name = forms.FUNCTION_PREFIX + as_written.removeprefix(forms.FUNCTION_PREFIX)
        return Routing(name, refusal(as_written, spec))
    recipients = {_resolve(address, spec) for address in set(addresses)}
    recipient = recipients.pop()
    if recipient is None or recipients:
        return Routing(None, FaultKind.UNCLEAR_RECIPIENT)
    if spec is None or spec.may_call.admits(recipient):
        return Routing(recipient)
    fault = refusal(recipient, spec)
    return Routing(
        recipient if spec.may_call and fault is not FaultKind.UNOFFERED_TOOL else None, fault
    )


def refusal(recipient: str, spec: TurnSpec) -> FaultKind:
    """The fault of a call that `spec` does not allow."""
    if spec.offered.admits(recipient):
        return FaultKind.TOOL_CHOICE_IGNORED
    if not (spec.functions and recipient.startswith(forms.FUNCTION_PREFIX)):
        return FaultKind.UNOFFERED_TOOL
    return FaultKind.UNKNOWN_FUNCTION if spec.may_call else FaultKind.TOOL_CHOICE_IGNORED


def _resolve(address: str, spec: TurnSpec | None) -> str | None:
    """The offered tool that an address names, or else the clean name that it starts with."""
    if spec is not None and spec.offered.admits(address):
        return address
    if len(address) > 2 * MAX_NAME_LENGTH:
        return None
    candidates = list(_candidates(address))
    if spec is not None:
        for candidate in candidates:
            if spec.offered.admits(candidate):
                return candidate
            if (name := _NOISE_BEFORE.sub("", candidate, count=1)) in spec.functions:
                return forms.FUNCTION_PREFIX + name
    return next(filter(_CLEAN.fullmatch, candidates), None)


def _candidates(address: str) -> Iterator[str]:
    """The address, then shorter and shorter: a name may hold spaces, or have noise after it."""
    while address:
        yield address
        if "<|" in address:
            address = address.partition("<|")[0]
        elif noise := _NOISE_AFTER.search(address, len(address) - _LONGEST_NOISE):
            address = address[: noise.start()]
        else:
            address = address.rpartition(" ")[0]
