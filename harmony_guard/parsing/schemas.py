"""JSON Schema validation that a hostile schema or instance cannot stall.

`jsonschema` does the work. Each of its steps checks a deadline first, and the keywords
that can run long within one step are replaced by ones that cannot.
"""

import json
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, lru_cache
from time import thread_time
from typing import Any

import attrs
import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

_MAX_TEXT = 1 << 18
_MAX_DEPTH = 100
_MAX_PATTERN = 1000
_MAX_UNROLLED_PATTERN = 100_000

_Errors = Iterator[ValidationError]
_Keyword = Callable[[Any, Any, Any, Any], _Errors]


class _UndecidedError(Exception):
    """The check would take too long."""


@dataclass
class _Limits:
    deadline: float
    depth: int = 0

    def seconds_left(self) -> float:
        if (left := self.deadline - thread_time()) <= 0 or self.depth > _MAX_DEPTH:
            raise _UndecidedError
        return left


_limits: ContextVar[_Limits] = ContextVar("limits")


def find_mismatch(text: str, schema: Any, deadline: float) -> str | None:
    """The place in `schema` of a keyword that the JSON `text` fails, such as `#/required`.

    None if it fails none, or if that cannot be told: the schema is broken, it refers to another
    document, or `time.thread_time` reaches `deadline` first.
    """
    if len(text) > _MAX_TEXT:
        return None
    _limits.set(_Limits(deadline))
    try:
        dialect = validators.validator_for(schema, default=Draft202012Validator)
        # A registry of our own has no way to retrieve a document.
        validator = _bounded(dialect)(schema, registry=Registry())
        error = next(validator.iter_errors(json.loads(text)), None)
    except Exception:  # a broken schema fails in any way at all
        return None
    return error and "/".join(["#", *map(str, error.absolute_schema_path)])


@cache
def _bounded(dialect: Any) -> Any:
    keywords = {
        name: _with_deadline(_REPLACEMENTS.get(name, keyword))
        for name, keyword in dialect.VALIDATORS.items()
    }
    bounded = validators.extend(dialect, keywords)
    bounded.evolve = _evolve
    return bounded


def _evolve(validator: Any, **changes: Any) -> Any:
    """Step into a subschema. The stock method turns to a stock class wherever `$schema` stands."""
    _limits.get().seconds_left()
    return attrs.evolve(validator, **changes)


def _with_deadline(keyword: _Keyword) -> _Keyword:
    def run(validator: Any, value: Any, instance: Any, schema: Any) -> _Errors:
        if instance is None and schema.get("nullable") is True:
            return
        limits = _limits.get()
        limits.seconds_left()
        limits.depth += 1
        try:
            for error in keyword(validator, value, instance, schema) or ():
                limits.seconds_left()
                yield error
        finally:
            limits.depth -= 1

    return run


@lru_cache(maxsize=64)
def _compile(pattern: str) -> regex.Pattern[str]:
    if len(pattern) > _MAX_PATTERN or _unrolled_length(pattern) > _MAX_UNROLLED_PATTERN:
        raise _UndecidedError
    return regex.compile(pattern, cache_pattern=False)


def _unrolled_length(pattern: str) -> float:
    """A bound on the work of compiling, which has no timeout and writes repeats out in full."""
    # Verbose mode can hide a repeat behind spaces, and full case folding expands each set.
    if regex.search(r"\(\?[\w-]*[xfV]", pattern):
        return math.inf
    innermost = max(map(int, regex.findall(r"\{(\d+)", pattern)), default=0)
    groups = regex.findall(r"\)(?:\+|\{(\d+))", pattern)
    return len(pattern) * (innermost + 1) * math.prod(int(least or 1) + 1 for least in groups)


def _matches(pattern: str, text: str) -> bool:
    return bool(_compile(pattern).search(text, timeout=_limits.get().seconds_left()))


def _pattern(validator: Any, pattern: Any, instance: Any, schema: Any) -> _Errors:
    if isinstance(instance, str) and not _matches(pattern, instance):
        yield ValidationError("no match")


def _pattern_properties(validator: Any, patterns: Any, instance: Any, schema: Any) -> _Errors:
    for key in instance if isinstance(instance, dict) else ():
        for pattern, subschema in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(instance[key], subschema, schema_path=pattern)


def _additional_properties(validator: Any, subschema: Any, instance: Any, schema: Any) -> _Errors:
    named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for key in instance if isinstance(instance, dict) else ():
        if key not in named and not any(_matches(pattern, key) for pattern in patterns):
            yield from validator.descend(instance[key], subschema)


def _unique_items(validator: Any, unique: Any, instance: Any, schema: Any) -> _Errors:
    if unique and isinstance(instance, list) and len(set(map(_identity, instance))) < len(instance):
        yield ValidationError("repeated item")


def _identity(value: Any) -> Any:
    """Hashable, and equal where JSON values are: 1 is 1.0, and is not true."""
    _limits.get().seconds_left()
    if isinstance(value, dict):
        return frozenset((key, _identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_identity, value))
    return (bool, value) if isinstance(value, bool) else value


def _multiple_of(validator: Any, step: Any, instance: Any, schema: Any) -> _Errors:
    # In floating point, 0.07 is not a multiple of 0.01.
    if validator.is_type(instance, "number") and Fraction(repr(instance)) % Fraction(repr(step)):
        yield ValidationError("not a multiple")


def _undecided(validator: Any, value: Any, instance: Any, schema: Any) -> _Errors:
    raise _UndecidedError


_REPLACEMENTS: dict[str, _Keyword] = {
    "additionalProperties": _additional_properties,
    "multipleOf": _multiple_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "unevaluatedItems": _undecided,
    "unevaluatedProperties": _undecided,
    "uniqueItems": _unique_items,
}
