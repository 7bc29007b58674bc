"""Matchers that hold one message body to a schema, a regex, a choice or a grammar."""

import json
from functools import lru_cache
from typing import Any

from llguidance import grammar_from

from harmony_guard.decoding.constraints.guidance import Lark
from harmony_guard.decoding.constraints.interface import Compiled, Matcher, Refusal
from harmony_guard.protocol.constraint import Constraint
from harmony_guard.protocol.errors import SpecError

__all__ = ["Compiled", "Matcher", "compile_constraint", "export_schema"]


@lru_cache(2048)
def _compile(constraint: Constraint) -> Compiled:
    kind: Any = constraint.kind.value.replace("arguments", "json_schema")
    return Lark(grammar_from(kind, constraint.source))


def compile_constraint(constraint: Constraint, owner: str) -> Compiled:
    try:
        return _compile(constraint)
    except (Refusal, ValueError) as refusal:
        raise SpecError(f"{owner}: {refusal}") from None


def export_schema(constraint: Constraint) -> dict[str, Any] | None:
    schema = json.loads(constraint.source)
    return schema if isinstance(schema, dict) else None
