"""Which kind of body follows each header."""

import reprlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from harmony_guard import cancellation
from harmony_guard.constraints import Compiled, check_size, compile_constraint, compile_quickly
from harmony_guard.constraints.limits import MAX_COMPILE_SECONDS, MAX_WHITESPACE, cpu_seconds
from harmony_guard.decoding.constrained import ConstrainedPhase
from harmony_guard.decoding.either import Either
from harmony_guard.decoding.json_object import JsonObjectPhase
from harmony_guard.decoding.text import TextPhase
from harmony_guard.protocol import forms
from harmony_guard.protocol.constraint import Constraint, ConstraintKind
from harmony_guard.protocol.errors import LimitError, SpecError
from harmony_guard.protocol.policy import NO_POLICY, Policy, Unoffered
from harmony_guard.protocol.spec import TurnSpec

_QUICK_TO_START = 20_000
"""The lexer for a grammar of this size takes about 15 ms."""

_STRING = r'"([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_SPACE = rf"[ \t\r\n]{{0,{MAX_WHITESPACE}}}"
_WRAPPED = Constraint(
    ConstraintKind.REGEX, _SPACE.join(["", r"\{", _STRING, ":", _STRING, r"\}", ""])
)
"""gpt-oss may write a text as a JSON object with one string."""


class Strict(NamedTuple):
    """A body that must match a constraint. An answer has no recipient."""

    recipient: str | None
    name: str
    constraint: Constraint

    @property
    def owner(self) -> str:
        """What a message calls it."""
        return f"tool {self.name!r}" if self.recipient else self.name


class Bodies:
    """The bodies of one spec. Its constraints are compiled now, since any may be refused."""

    def __init__(self, spec: TurnSpec, policy: Policy) -> None:
        check_names(spec)
        self._spec, self._policy = spec, policy
        self._strict: dict[str | None, tuple[Strict, Compiled]] = {}
        for each in to_compile(spec):
            compiled = compile_constraint(each.constraint, each.owner, policy.is_lenient)
            self._strict[each.recipient] = each, compiled
        for _, compiled in self._strict.values():
            if compiled.size > _QUICK_TO_START:
                compiled.matcher()  # Its lexer is built now, and not between two steps.
        answer = spec.answer_constraint
        self._answer_is_object = answer is not None and answer.kind is ConstraintKind.JSON_OBJECT

    def is_withheld(self, header: forms.Header) -> bool:
        """Whether this is a call that no client will see."""
        if self._policy.unoffered is not Unoffered.RETRY or not header.recipient:
            return False
        return not self._spec.may_call.admits(self._spec.addressed(header.recipient))

    def phase(self, header: forms.Header) -> TextPhase | JsonObjectPhase | ConstrainedPhase:
        closer, recipient = forms.CLOSERS[header.kind], header.recipient
        if header.kind is forms.Kind.ASIDE or self.is_withheld(header):
            return TextPhase(closer, may_be_empty=True)
        recipient = recipient and self._spec.addressed(recipient)
        takes_text = (function := self._spec.function_at(recipient or "")) and function.takes_text
        if recipient in self._strict:
            strict, compiled = self._strict[recipient]
            if takes_text:
                compiled = Either((compiled, compile_constraint(_WRAPPED, strict.owner)))
            is_json = strict.constraint.is_schema and not takes_text
            return ConstrainedPhase(compiled, closer, is_json, self._policy.keeps_fractions)
        if takes_text or (recipient and "." not in recipient):  # Such as `python`.
            return TextPhase(closer, may_be_empty=True)
        if header.kind is forms.Kind.CALL or self._answer_is_object:
            return JsonObjectPhase(closer)
        return TextPhase(closer, may_be_empty=False)

    def held_to_schema(
        self, body: JsonObjectPhase, recipient: str
    ) -> JsonObjectPhase | ConstrainedPhase:
        """The same arguments under their tool's schema, unless they have left it already.

        Only the shape holds: a bound that the model was not shown would turn 1500 into 150.
        A server compiles this between two steps, so a costly schema stays free.
        """
        function = self._spec.function_at(self._spec.addressed(recipient))
        if function and function.parameters:
            with suppress(SpecError, RuntimeError):
                constraint = Constraint.from_parameters(function.parameters, function.name)
                compiled = compile_quickly(constraint._replace(kind=ConstraintKind.SHAPE))
                held = ConstrainedPhase(compiled, body.closer, True, self._policy.keeps_fractions)
                if all(map(held.push, body.tokens)):
                    return held
        return body


def validate(spec: TurnSpec) -> None:
    """Raises the SpecError that a guard would. What it compiles stays in the cache."""
    Bodies(spec, NO_POLICY)


def constraints_of(spec: TurnSpec) -> Iterator[Strict]:
    for recipient in spec.may_call.names:
        if (function := spec.function_at(recipient)) and function.constraint:
            yield Strict(recipient, function.name, function.constraint)
    answer = spec.answer_constraint
    if answer and spec.may_answer and answer.kind is not ConstraintKind.JSON_OBJECT:
        yield Strict(None, "response_format", answer)


def to_compile(spec: TurnSpec) -> Iterator[Strict]:
    """Its constraints, for the caller to compile. Raises LimitError if that takes too long."""
    for each in constraints_of(spec):
        check_size(each.constraint, each.owner)
    deadline = cpu_seconds() + MAX_COMPILE_SECONDS
    for each in constraints_of(spec):
        cancellation.check()
        if cpu_seconds() > deadline:
            raise LimitError(
                f"{each.owner}: the strict schemas before it used up the limit of "
                f"{MAX_COMPILE_SECONDS} s for compiling; make fewer tools strict"
            )
        yield each


def check_names(spec: TurnSpec) -> None:
    if spec.functions and forms.FUNCTIONS in spec.builtin_tools:
        raise SpecError(f"the built-in {forms.FUNCTIONS!r} would hide the function tools")
    for name in (*spec.functions, *spec.builtin_tools):
        if not forms.fits_header(name):
            raise SpecError(
                f"a Harmony header cannot hold the tool name {reprlib.repr(name)}: use up to "
                f"{forms.MAX_NAME_LENGTH} printable characters, with no whitespace, '<|' or '|>'"
            )
