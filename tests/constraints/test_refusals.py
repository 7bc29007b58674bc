import json
import subprocess
import sys

import pytest

from harmony_guard.constraints import compile_constraint
from harmony_guard.constraints.limits import MAX_DEPTH
from harmony_guard.protocol.constraint import Constraint, ConstraintKind
from harmony_guard.protocol.errors import SpecError
from tests.constraints.helpers import accepts, compile_schema, compile_text, walk


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("contains", {"contains": {}}),
        ("unevaluatedProperties", {"unevaluatedProperties": False}),
        ("uniqueItems", {"uniqueItems": True}),
        ("multipleOf", {"multipleOf": 1e-30}),
        ("multipleOf", {"multipleOf": 0}),
        ("minProperties", {"minProperties": 2}),
        ("$ref", {"$ref": "https://example.invalid/schema.json"}),
        ("$ref", {"$ref": "#/$defs/missing"}),
        ("$ref", {"$ref": "#/properties/a~1b"}),
        ("$dynamicRef", {"$dynamicRef": "#x"}),
        ("type", {"type": "dict"}),
        ("required", {"required": True}),
        ("maxLength", {"maxLength": -1}),
        ("const", {"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}),
        *(("pattern", {"pattern": p}) for p in ["(", r"(a)\1", r"\bx", "(?<=a)b", "(?m)^a", "a*+"]),
        ("patternProperties", {"patternProperties": {"[[:alpha:]]": {}}}),
    ],
)
def test_a_refusal_names_the_owner_the_keyword_and_its_place(keyword, schema):
    with pytest.raises(SpecError) as refusal:
        compile_schema({"properties": {"a/b": schema}})
    assert str(refusal.value).startswith(f"tool 'probe': `{keyword}` at #/properties/a~1b cannot")


def test_a_cached_refusal_names_each_owner():
    for owner in "tool 'a'", "tool 'b'":
        with pytest.raises(SpecError, match=f"^{owner}: no value satisfies"):
            compile_constraint(Constraint(ConstraintKind.ARGUMENTS, '{"type":"string"}'), owner)


def test_an_impossible_schema_is_traced_to_its_cause():
    schema = {"type": "array", "enum": ["a"]}
    for name in "ba":
        schema = {"type": "object", "properties": {name: schema}, "required": [name]}
    with pytest.raises(SpecError, match=r"satisfies the schema at #/properties/a/properties/b$"):
        compile_schema(schema)


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        ("regex", "", "only the empty"),
        ("regex", "a$b", "no text"),
        ("regex", r"\p{L}", "bad escape"),
        ("regex", "[\x1b-\x01]", r"range \\x1b-\\x01"),
        ("choice", "[]", "no text"),
        ("choice", '[""]', "only the empty"),
        ("choice", r'["\ud800"]', "surrogate"),
        ("json_schema", r'{"const":"\ud800"}', "surrogate"),
        ("json_schema", json.dumps({"title": "x" * 2**20}), "larger than the limit"),
        ("json_schema", '{"items":' * 3000 + "{}" + "}" * 3000, "depth limit"),
        ("grammar", 'root ::= ""', "only the empty"),
        ("grammar", 'root ::= "a" root', "no text"),
        ("grammar", "root ::= missing", "cannot be read"),
        ("grammar", "root ::= Token(200002)", "plain text"),
        ("grammar", "start: <[200007]>", "plain text"),
        ("grammar", "start: <|end|>", "cannot be read"),
        ("grammar", "start: %json {}", "json_schema"),
        ("grammar", "start: x\nx[max_tokens=3]: /a+/", "attributes"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_other_refusals_name_their_cause(kind, source, cause):
    with pytest.raises(SpecError, match=f"^response_format: .*{cause}"):
        compile_text(kind, source)


@pytest.mark.parametrize("numeral", ["1e999", "-Infinity", "NaN"])
def test_a_number_that_is_not_finite_never_reaches_the_translation(numeral):
    schema = {"const": json.loads(numeral)}
    with pytest.raises(SpecError, match="not JSON"):
        Constraint.from_response_format({"type": "json_schema", "schema": schema})
    with pytest.raises(SpecError, match="not JSON"):
        Constraint.from_parameters(schema, "f")


def test_the_depth_limit_is_where_it_is_said_to_be():
    schema = {"type": "string", "enum": ["x"]}
    for _ in range(MAX_DEPTH):
        schema = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    assert accepts(compile_schema(schema), '{"a":' * MAX_DEPTH + '"x"' + "}" * MAX_DEPTH)
    with pytest.raises(SpecError, match="depth limit"):
        compile_schema({"properties": {"a": schema}})


@pytest.mark.parametrize("size", [1000, 50])
def test_many_listed_values_stay_cheap_to_mask_in_one_list_or_several(size):
    texts = [chr(0x4E00 + index) * 5 for index in range(3000)]
    lists = [{"enum": texts[at : at + size]} for at in range(0, len(texts), size)]
    compiled = compile_text("json_schema", json.dumps({"anyOf": lists}))
    assert all(json.loads(walk(compiled, seed)) in texts for seed in range(3))


@pytest.mark.slow
def test_costly_constraints_are_taken_or_refused_within_a_memory_cap():
    """In a process of its own, since the failures to fear are a crash and exhaustion."""
    command = [sys.executable, "-m", "tests.constraints.costly"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
