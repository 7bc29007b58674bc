"""Calls to a function that takes text. gpt-oss writes that raw, or as an object with one string.

The client gets the text either way, so a body that opens with `{` is held until it is whole.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from time import thread_time

from harmony_guard.constraints import compile_constraint
from harmony_guard.parsing.bodies import Allowance
from harmony_guard.parsing.events import Closed, Delta, Event, Opened
from harmony_guard.parsing.tokens import tokenize_text
from harmony_guard.parsing.turn import Turn
from harmony_guard.protocol.constraint import Constraint
from harmony_guard.protocol.faults import Fault, FaultKind
from harmony_guard.protocol.spec import Function
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.stops import NO_TOKEN

_WRAPPERS = ("input", "patch", "text")


class TextCallFilter:
    """It amends the events, and the parser's `turn` to match."""

    def __init__(self, plan: Plan, allowance: Allowance, turn: Turn) -> None:
        functions = plan.spec.functions.values() if plan.spec else ()
        self._spec = plan.spec if any(each.takes_text for each in functions) else None
        self._is_masked, self._allowance, self._turn = plan.guarded_spec, allowance, turn
        self._function: Function | None = None
        self._is_held, self._start = True, 0
        self._held: list[str] = []

    def apply(self, events: list[Event]) -> list[Event]:
        return list(self._filter(events)) if self._spec else events

    def _filter(self, events: Iterable[Event]) -> Iterator[Event]:
        assert self._spec is not None
        for event in events:
            if isinstance(event, Opened):
                function = self._spec.function_at(event.recipient or "")
                self._function = function if function and function.takes_text else None
                self._is_held, self._held = True, []
            elif self._function and self._is_held and isinstance(event, Delta):
                event = self._hold(event)
            elif self._function and isinstance(event, Closed):
                yield from self._close(event, self._function)
                continue
            yield event

    def _hold(self, delta: Delta) -> Delta:
        self._start = self._start if self._held else delta.position
        is_decided = bool(self._held and self._held[0].strip())
        self._held.append(delta.text)
        if not is_decided:
            self._held = [begun := "".join(self._held)]
            if begun.lstrip()[:1] not in ("", "{"):
                self._is_held = False
                return delta._replace(text=begun)
        return delta._replace(text="")

    def _close(self, closed: Closed, function: Function) -> Iterator[Event]:
        message = closed.message
        is_checked = message.complete and (self._is_held or not self._is_masked)
        grammar = function.constraint if is_checked else None
        text, kinds = read_text(message.text, grammar, self._allowance)
        if self._is_held and text:
            yield Delta(text, NO_TOKEN)
        unwrapped = replace(message, text=text)
        yield Closed(unwrapped)
        self._turn.messages[:] = [unwrapped if m is message else m for m in self._turn.messages]
        for kind in kinds:
            self._turn.faults.append(fault := Fault(kind, self._start))
            yield fault


def read_text(
    body: str, grammar: Constraint | None, allowance: Allowance
) -> tuple[str, list[FaultKind]]:
    """The text in a call's body, and its faults.

    An object with one string may itself be the text, as a manifest is. So it is a wrapper only if
    its key says so, or if the grammar takes the string and not the object.
    """
    key, inner = _only_string(body)
    texts = [body] if key is None else [inner, body] if key in _WRAPPERS else [body, inner]
    for text in texts:
        if not grammar or _matches(text, grammar, allowance) is not False:
            kinds = []
            break
    else:
        text, kinds = texts[0], [FaultKind.SCHEMA_MISMATCH]
    return text, kinds if text == body else [FaultKind.WRAPPED_TEXT, *kinds]


def _matches(text: str, grammar: Constraint, allowance: Allowance) -> bool | None:
    """None if that cannot be decided within the allowance."""
    started = thread_time()
    try:
        matcher = compile_constraint(grammar, "a tool").matcher()
        for token in tokenize_text(text):
            if thread_time() - started > allowance.seconds:
                return None
            if not matcher.accept(token):
                return False
        return matcher.complete
    except (ValueError, RuntimeError):
        return None
    finally:
        allowance.seconds -= thread_time() - started


def _only_string(body: str) -> tuple[str | None, str]:
    """Its key and its value, if `body` is an object with one string."""
    with suppress(ValueError, RecursionError):
        match json.loads(body, object_pairs_hook=tuple):
            case tuple([(key, str(text))]):
                text.encode()  # Half of a surrogate pair is no text.
                return key, text
    return None, body
