"""What a server asks: is a schema too large, and how much of it can be masked?"""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from harmony_guard.constraints import (
    LimitError,
    check_size,
    compile_constraint,
    unenforced,
)
from harmony_guard.protocol.constraint import Constraint, ConstraintKind
from harmony_guard.protocol.errors import SpecError
from tests.constraints import random_schemas
from tests.constraints.helpers import accepts, compile_schema
from tests.constraints.random_schemas import ROUNDS

ARGUMENTS, JSON_SCHEMA = ConstraintKind.ARGUMENTS, ConstraintKind.JSON_SCHEMA
INTEGER = {"type": "integer"}
CONTAINS = {"type": "array", "contains": INTEGER}

# A schema that is refused, values that its lenient program takes, and values that it does not.
SKIPPED = {
    "contains": ({**CONTAINS, "maxItems": 1}, [["a"]], [[1, 2], 1]),
    "pattern": ({"type": "string", "pattern": r"^\p{L}+$", "maxLength": 2}, ["é"], ["abc"]),
    "uniqueItems": ({"items": {"type": "object"}, "uniqueItems": True}, [[{}, {}]], [[1]]),
    "multipleOf": ({"multipleOf": 1e-30, "maximum": 1}, [0.5], [2]),
    "minProperties": ({"minProperties": 3, "required": ["a"]}, [{"a": 1}], [{}]),
    "$ref": ({"$ref": "other.json", "type": "string"}, ["a"], [1]),
    "type": ({"type": "dict", "required": ["a"]}, [{"a": 1}, 1], [{}]),
    "no schema": ({"items": "string", "maxItems": 1}, [[1]], [[1, 2]]),
    "not": ({"not": CONTAINS, "maxItems": 1}, [["a"], 1], [["a", "b"]]),
    "not, malformed": ({"not": {"type": "dict"}, "maximum": 1}, [1], [2]),
    "if": (
        {"if": CONTAINS, "then": {"maxItems": 1}, "else": {"minItems": 3}},
        [[1], ["a"] * 3],
        [[1, 2]],
    ),
    "oneOf": ({"oneOf": [CONTAINS, {"type": "array", "maxItems": 1}]}, [["a"], [1, 2]], [1]),
    "patternProperties": (
        {"patternProperties": {r"\bx": {}, "^y": INTEGER}, "additionalProperties": False},
        [{"x": 1}],
        [{"y": "a"}],
    ),
    "prefixItems": ({"prefixItems": {}, "items": False, "type": "array"}, [[1]], [1]),
    "too many keys": (
        {"type": "object", "properties": {f"p{i}": {} for i in range(600)}},
        [{"p1": 1}],
        [1],
    ),
}


def constraint(schema, kind=JSON_SCHEMA):
    return Constraint(kind, json.dumps(schema))


def lenient(schema, kind=JSON_SCHEMA):
    return compile_constraint(constraint(schema, kind), "it", lenient=True)


@pytest.mark.parametrize("case", SKIPPED)
def test_only_what_cannot_be_enforced_is_left_out(case):
    inner, good, bad = SKIPPED[case]
    schema = {"properties": {"v": inner, "n": INTEGER}}
    compiled = lenient(schema)
    assert [v for v in good if not accepts(compiled, json.dumps({"v": v}))] == []
    assert [v for v in bad if accepts(compiled, json.dumps({"v": v}))] == []
    assert not accepts(compiled, '{"n": "a"}')
    with pytest.raises(SpecError) as refusal:
        compile_constraint(constraint(schema), "it")
    assert unenforced(constraint(schema), "it") == str(refusal.value)


@pytest.mark.parametrize(
    "schema", [False, {"const": "\ud800"}, {"patternProperties": {n: {} for n in "abcdefghijkl"}}]
)
def test_at_worst_any_value_passes_or_any_object(schema):
    assert accepts(lenient(schema), "[]")
    assert accepts(lenient(schema, ARGUMENTS), '{"a": 1}')
    assert not accepts(lenient(schema, ARGUMENTS), "[]")


def test_leniency_changes_nothing_else():
    assert lenient(INTEGER) is compile_schema(INTEGER)
    assert unenforced(constraint(INTEGER), "it") is None
    with pytest.raises(SpecError, match="backreference"):
        compile_constraint(Constraint(ConstraintKind.REGEX, r"(a)\1"), "it", lenient=True)


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_leaving_a_keyword_out_only_widens(seed):
    rng, skipped = random.Random(seed), 0
    for _ in range(60):
        schema = random_schemas.logic(rng, 3)
        skipped += unenforced(constraint(schema), "it") is not None
        compiled, judge = lenient(schema), Draft202012Validator(schema)
        for value in filter(judge.is_valid, (random_schemas.value(rng, 1) for _ in range(30))):
            assert accepts(compiled, json.dumps(value)), (schema, value)
    assert skipped > 20


@pytest.mark.parametrize(
    ("kind", "fits", "too_much"),
    [
        ("json_schema", f'"{"x" * (2**20 - 2)}"', f'"{"x" * 2**20}"'),
        ("arguments", "[" * 130 + r'"\\","\"[["' + "]" * 130, "[" * 131 + '""' + "]" * 131),
        ("regex", "中" * 2**16, "a" * (2**16 + 1)),
        ("regex", "(" * 1000 + r"\([(]" + ")" * 1000, "(" * 1001 + "a" + ")" * 1001),
        ("grammar", "root ::= " + '"(" [(] ' * 1001, "root ::= " + "(" * 1001 + '"a"' + ")" * 1001),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_size_limits_hold_even_for_the_lenient(kind, fits, too_much):
    check_size(Constraint(ConstraintKind(kind), fits), "it")
    with pytest.raises(LimitError, match=r"^it: .*limit"):
        check_size(Constraint(ConstraintKind(kind), too_much), "it")
    with pytest.raises(LimitError):
        compile_constraint(Constraint(ConstraintKind(kind), too_much), "it", lenient=True)


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_server_takes_any_schema_however_malformed_or_impossible(seed):
    rng, gaps = random.Random(seed), []
    for _ in range(100):
        each = constraint(random_schemas.flawed(rng), rng.choice([ARGUMENTS, JSON_SCHEMA]))
        gaps.append(unenforced(each, "it") is not None)
    assert 10 < sum(gaps) < 90
