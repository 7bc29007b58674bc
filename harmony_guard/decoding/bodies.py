"""Which kind of body follows each header."""

import reprlib

from harmony_guard.constraints import Compiled, compile_constraint
from harmony_guard.constraints.limits import MAX_COMPILE_SECONDS, cpu_seconds
from harmony_guard.decoding.constrained import ConstrainedPhase
from harmony_guard.decoding.json_object import JsonObjectPhase
from harmony_guard.decoding.text import TextPhase
from harmony_guard.protocol import forms
from harmony_guard.protocol.constraint import ConstraintKind
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.spec import TurnSpec


class Bodies:
    """The bodies of one spec, compiled."""

    def __init__(self, spec: TurnSpec) -> None:
        _check_names(spec)
        self._spec = spec
        self._strict: dict[str | None, Compiled] = {}
        """By recipient. An answer has none."""
        deadline = cpu_seconds() + MAX_COMPILE_SECONDS
        for recipient in spec.may_call.names:
            if (function := spec.function_at(recipient)) and function.constraint:
                owner = f"tool {function.name!r}"
                if cpu_seconds() > deadline:
                    raise SpecError(
                        f"{owner}: the strict schemas before it used up the limit of "
                        f"{MAX_COMPILE_SECONDS} s for compiling; make fewer tools strict"
                    )
                self._strict[recipient] = compile_constraint(function.constraint, owner)
        answer = spec.answer_constraint
        self._answer_is_object = answer is not None and answer.kind is ConstraintKind.JSON_OBJECT
        if answer and spec.may_answer and not self._answer_is_object:
            self._strict[None] = compile_constraint(answer, "response_format")

    def is_withheld(self, header: forms.Header) -> bool:
        """Whether this is a call that no client will see."""
        spec, recipient = self._spec, header.recipient
        return spec._withholds_unoffered and bool(recipient and not spec.may_call.admits(recipient))

    def phase(self, header: forms.Header) -> TextPhase | JsonObjectPhase | ConstrainedPhase:
        closer, recipient = forms.CLOSERS[header.kind], header.recipient
        if header.kind is forms.Kind.ASIDE or self.is_withheld(header):
            return TextPhase(closer, may_be_empty=True)
        if recipient in self._spec.functions and not self._spec.may_call.admits(recipient):
            recipient = forms.FUNCTION_PREFIX + recipient  # The parser reads a bare name so.
        if recipient in self._strict:
            return ConstrainedPhase(self._strict[recipient], closer)
        if recipient and "." not in recipient:  # Such as `python` and `apply_patch`.
            return TextPhase(closer, may_be_empty=True)
        if header.kind is forms.Kind.CALL or self._answer_is_object:
            return JsonObjectPhase(closer)
        return TextPhase(closer, may_be_empty=False)


def validate(spec: TurnSpec) -> None:
    """Raise any `SpecError` that a guard would. What compiles stays in the cache."""
    Bodies(spec)


def _check_names(spec: TurnSpec) -> None:
    if spec.functions and forms.FUNCTIONS in spec.builtin_tools:
        raise SpecError(f"the built-in {forms.FUNCTIONS!r} would hide the function tools")
    for name in (*spec.functions, *spec.builtin_tools):
        if not forms.fits_header(name):
            raise SpecError(
                f"a Harmony header cannot hold the tool name {reprlib.repr(name)}: use up to "
                f"{forms.MAX_NAME_LENGTH} printable characters, with no whitespace, '<|' or '|>'"
            )
