"""What the body of an answer, or of a strict call, must match."""

import json
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from harmony_guard.protocol.errors import LimitError, SpecError

BOUNDS = (
    *("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("minProperties", "maxProperties", "dependentRequired"),
)
"""The keywords that a prompt must show only for a strict tool."""


class ConstraintKind(StrEnum):
    JSON_OBJECT = "json_object"
    JSON_SCHEMA = "json_schema"
    ARGUMENTS = "arguments"
    """A JSON Schema whose instances must also be objects."""
    SHAPE = "shape"
    """The same without its `BOUNDS`. It is only compiled leniently."""
    REGEX = "regex"
    CHOICE = "choice"
    GRAMMAR = "grammar"


class Constraint(NamedTuple):
    """Hashable, so that it is its own cache key. Schemas and choices are held as JSON text."""

    kind: ConstraintKind
    source: str = ""

    @property
    def is_schema(self) -> bool:
        return self.kind in (
            ConstraintKind.JSON_SCHEMA,
            ConstraintKind.ARGUMENTS,
            ConstraintKind.SHAPE,
        )

    @classmethod
    def from_parameters(cls, parameters: Any, owner: str) -> "Constraint":
        """The constraint of a strict tool. With no `parameters`, the tool takes no arguments."""
        if parameters is None:
            parameters = {"type": "object", "properties": {}, "additionalProperties": False}
        return cls(ConstraintKind.ARGUMENTS, _schema_text(parameters, owner))

    @classmethod
    def from_response_format(cls, response_format: Any) -> "Constraint | None":
        """Read OpenAI's `response_format` or `text.format`, or a regex, choice or grammar."""
        match response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return cls(ConstraintKind.JSON_OBJECT)
            case {"type": "json_schema", "json_schema": {"schema": schema}} | {
                "type": "json_schema",
                "schema": schema,
            }:
                return cls(ConstraintKind.JSON_SCHEMA, _schema_text(schema, "response_format"))
            case {"type": "regex", "regex": str(pattern)}:
                return cls(ConstraintKind.REGEX, pattern)
            case {"type": "grammar", "grammar": str(grammar)}:
                return cls(ConstraintKind.GRAMMAR, grammar)
            case {"type": "choice", "choice": [*choices]} if all(
                isinstance(choice, str) for choice in choices
            ):
                return cls(ConstraintKind.CHOICE, json.dumps(choices))
        raise SpecError(
            'response_format must have the type "text" or "json_object", or "json_schema" with '
            'a `schema`, "regex" with a `regex`, "grammar" with a `grammar`, or "choice" with '
            "a list of strings in `choice`"
        )

    def to_response_format(self) -> dict[str, Any]:
        """The inverse of `from_response_format`."""
        match self.kind:
            case ConstraintKind.JSON_OBJECT:
                return {"type": "json_object"}
            case ConstraintKind.JSON_SCHEMA | ConstraintKind.ARGUMENTS:
                return {"type": "json_schema", "schema": json.loads(self.source)}
            case ConstraintKind.CHOICE:
                return {"type": "choice", "choice": json.loads(self.source)}
        return {"type": self.kind.value, self.kind.value: self.source}


def _schema_text(schema: Any, owner: str) -> str:
    if not isinstance(schema, Mapping | bool):
        raise SpecError(f"{owner}: the schema must be an object, not {type(schema).__name__}")
    return json_text(schema, f"{owner}: the schema")


def json_text(value: Any, name: str) -> str:
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    except RecursionError:
        raise LimitError(f"{name} is nested past the depth limit") from None
    except (TypeError, ValueError) as error:
        raise SpecError(f"{name} is not JSON: {error}") from None
