"""Which schemas are sure to compile exactly and quickly, told without translating them.

A plain schema uses only keywords that are never refused, each of its parts has a value, and the
parts' estimated costs fit a budget. Whatever is in doubt is not plain.
"""

import math
from functools import lru_cache
from typing import Any

from harmony_guard.constraints import nodes
from harmony_guard.constraints.formats import FORMATS
from harmony_guard.constraints.nodes import KEYWORDS, TYPES
from harmony_guard.constraints.refusal import Refusal
from harmony_guard.constraints.shapes import is_scalar, named_types, type_of
from harmony_guard.constraints.sizes import excess
from harmony_guard.protocol.constraint import Constraint, ConstraintKind

_MAX_SOURCE = 2**14
_MAX_DEPTH = 12
_MAX_NUMBER = 10**15

# Estimates of compile time, in microseconds.
_BUDGET = 14_000
_SCHEMA, _OBJECT, _NAME, _VALUE, _BOUND, _ESCAPE = 150, 400, 150, 60, 1400, 300
_FORMATS = {"date": 3000, "time": 2000, "date-time": 5000, "email": 3000, "uuid": 2000}

_DIALECTS = (
    "http://json-schema.org/draft-07/schema#",
    "https://json-schema.org/draft/2020-12/schema",
)
_COUNTS = (("minLength", "maxLength"), ("minItems", "maxItems"))
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_SIMPLE = {"type", "properties", "required", "additionalProperties", "items", "format"}
_SIMPLE |= {*_BOUNDS, *(keyword for pair in _COUNTS for keyword in pair)}
_NOTABLE = {*KEYWORDS, "$id", "$schema"}


class _NotPlain(Exception):
    pass


def is_plain(constraint: Constraint) -> bool:
    return len(constraint.source) <= _MAX_SOURCE and _is_plain(constraint)


@lru_cache(maxsize=2048)  # Clients send the same tools with every request.
def _is_plain(constraint: Constraint) -> bool:
    kind, source = constraint
    if excess(constraint):
        return False
    try:
        root = nodes.read(source or "{}").value
        _need(isinstance(root, dict))
        _need(root.pop("$schema", _DIALECTS[0]) in _DIALECTS)
        if kind is ConstraintKind.ARGUMENTS:
            _need(root.get("type", "object") == "object" and root.keys() & _NOTABLE <= _SIMPLE)
        _Scan(root).schema(root, 0)
    except (_NotPlain, Refusal, ValueError):
        return False
    return True


class _Scan:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root, self._left = root, _BUDGET

    def schema(self, schema: Any, depth: int) -> None:
        if schema is True:
            return
        self._spend(_SCHEMA)
        _need(type(schema) is dict and depth < _MAX_DEPTH)
        keywords = schema.keys() & _NOTABLE
        for keyword in keywords:
            _need(keyword in KEYWORDS and KEYWORDS[keyword][1][1](schema[keyword]))
        _need(schema.get("type") != [])
        if keywords <= _SIMPLE:
            if len(keywords) > ("type" in keywords):
                self._simple(schema, keywords, depth + 1)
        elif keywords - {"type"} in ({"enum"}, {"const"}):
            self._enum(schema.get("enum", [schema.get("const")]), schema.get("type", list(TYPES)))
        elif keywords == {"anyOf"}:
            _need(bool(schema["anyOf"]))
            for each in schema["anyOf"]:
                self.schema(each, depth + 1)
        else:
            _need(keywords == {"$ref"})
            self.schema(self._target(schema["$ref"]), depth + 1)

    def _simple(self, schema: dict[str, Any], keywords: set[str], depth: int) -> None:
        properties, rest = schema.get("properties", {}), schema.get("additionalProperties", True)
        undeclared = set(schema.get("required", ())) - properties.keys()
        _need(rest is not False or not undeclared)
        self._spend(_OBJECT * ("properties" in keywords))
        self._texts([*properties, *undeclared], _NAME)
        for each in (*properties.values(), schema.get("items", True), rest is False or rest):
            self.schema(each, depth)
        for least, most in _COUNTS:
            _need(schema.get(least, 0) <= schema.get(most, _MAX_NUMBER) <= _MAX_NUMBER)
        if schema.get("format") in FORMATS:
            _need(keywords.isdisjoint(_COUNTS[0]))
            self._spend(_FORMATS.get(schema["format"], 2 * _BUDGET))
        if not keywords.isdisjoint(_BOUNDS):
            self._bounds(schema)

    def _bounds(self, schema: dict[str, Any]) -> None:
        bounds = {keyword: schema[keyword] for keyword in _BOUNDS if keyword in schema}
        for bound in bounds.values():
            _need(abs(bound) < _MAX_NUMBER)
            self._spend(_BOUND + 100 * len(str(bound)))
        low, above = (bounds.get(keyword, -_MAX_NUMBER) for keyword in _BOUNDS[:2])
        high, below = (bounds.get(keyword, _MAX_NUMBER) for keyword in _BOUNDS[2:])
        # An integer between them is a value of either type.
        least = max(math.ceil(low), math.floor(above) + 1)
        _need(least <= high and least < below)

    def _enum(self, values: list[Any], types: str | list[str]) -> None:
        self._spend(_VALUE * len(values))
        _need(all(map(is_scalar, values)))
        _need(not named_types(types).isdisjoint(map(type_of, values)))
        self._texts([value for value in values if isinstance(value, str)], 0)

    def _texts(self, texts: list[str], each: int) -> None:
        text = "".join(texts)
        self._spend(each * len(texts) + len(text))
        text.encode()  # A lone surrogate raises a ValueError.
        if each and not (text.isascii() and text.replace("_", "").isalnum()):
            self._spend(_ESCAPE * sum(not " " <= c <= "~" or c in '"\\/' for c in text))

    def _target(self, reference: str) -> Any:
        place, _, name = reference.rpartition("/")
        _need(place in ("#/$defs", "#/definitions") and name.isidentifier())
        definitions = self._root.get(place[2:])
        if not isinstance(definitions, dict) or definitions.keys() & {"$id", "$schema"}:
            raise _NotPlain
        return definitions.get(name)

    def _spend(self, microseconds: int) -> None:
        self._left -= microseconds
        _need(self._left >= 0)


def _need(condition: bool) -> None:
    if not condition:
        raise _NotPlain
