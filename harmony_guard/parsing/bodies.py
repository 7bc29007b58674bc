"""Whether the body of a call or an answer is what was asked for."""

import json
import re
from functools import lru_cache
from time import thread_time
from typing import NoReturn

from harmony_guard.parsing.text_calls import is_call
from harmony_guard.parsing.turn import Message
from harmony_guard.protocol.constraint import ConstraintKind
from harmony_guard.protocol.faults import Fault, FaultKind
from harmony_guard.protocol.forms import PYTHON
from harmony_guard.protocol.spec import TurnSpec

SCHEMA_SECONDS = 0.025
"""The CPU time that one schema check may take. It runs on a server's event loop."""


class Allowance:
    """The CPU time left for schema checks. All turns of one request share it."""

    seconds = 2 * SCHEMA_SECONDS


class BodyChecker:
    def __init__(self, spec: TurnSpec | None, allowance: Allowance) -> None:
        self._spec, self._allowance = spec, allowance

    def check(self, message: Message, position: int) -> list[Fault]:
        mismatch = self._mismatch(message, position)
        faults = [mismatch] if mismatch else []
        if (spec := self._spec) and not message.recipient:
            # A client's own format may well ask for the name and the arguments of a tool.
            shape = spec.answer_constraint
            as_asked = shape and shape.kind is not ConstraintKind.JSON_OBJECT and not mismatch
            if not as_asked and is_call(message.text, spec):
                faults.append(Fault(FaultKind.CALL_AS_TEXT, position))
        return faults

    def _mismatch(self, message: Message, position: int) -> Fault | None:
        function = self._spec and self._spec.function_at(message.recipient or "")
        if message.recipient == PYTHON or (function and function.takes_text):
            return None
        if message.recipient and not is_json_object(message.text):
            return Fault(FaultKind.INVALID_ARGUMENTS, position)
        if (schema := self._schema_for(message.recipient)) is None:
            return None
        if not message.recipient and _load(message.text) is _NOT_JSON:
            return Fault(FaultKind.SCHEMA_MISMATCH, position)
        if (seconds := min(SCHEMA_SECONDS, self._allowance.seconds)) <= 0:
            return None

        from harmony_guard.parsing.schemas import find_mismatch  # jsonschema is slow to import

        started = thread_time()
        place = find_mismatch(message.text, schema, deadline=started + seconds)
        self._allowance.seconds -= thread_time() - started
        return Fault(FaultKind.SCHEMA_MISMATCH, position, detail=place) if place else None

    def _schema_for(self, recipient: str | None) -> object:
        if self._spec is None:
            return None
        if recipient:
            function = self._spec.function_at(recipient)
            return function and function.parameters
        match self._spec.answer_constraint:
            case (ConstraintKind.JSON_SCHEMA, source):
                return _read_schema(source)
            case (ConstraintKind.JSON_OBJECT, _):
                return {"type": "object"}
        return None


_read_schema = lru_cache(maxsize=4)(json.loads)
_NOT_JSON = object()
_OPENS_OBJECT = re.compile(r"""\{\s*+(?:["'}]|\w++\s*+:|\Z)""")


def refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


# Integers stay text, since Python refuses to convert a very long one.
_DECODER = json.JSONDecoder(parse_int=str, parse_constant=refuse_constant)


def is_json_object(text: str) -> bool:
    return isinstance(_load(text), dict)


def looks_like_arguments(text: str) -> bool:
    """Whether it opens as an object does, whole or broken, and no prose follows one."""
    if not _OPENS_OBJECT.match(text := text.lstrip()):
        return False
    try:
        return not text[_DECODER.raw_decode(text)[1] :].lstrip(" \t\r\n,.:;")[:1].isalpha()
    except (ValueError, RecursionError):
        return True


def _load(text: str) -> object:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        return _NOT_JSON
