import json
import random
from email.headerregistry import Address

import pytest
from jsonschema import Draft202012Validator, FormatChecker

from harmony_guard.constraints.limits import MAX_WHITESPACE
from harmony_guard.protocol.constraint import ConstraintKind
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.vocabulary import encode_text
from tests.constraints import random_schemas
from tests.constraints.helpers import (
    accepts,
    assert_valid,
    compile_schema,
    finished_walks,
    walk,
)

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
SPACE = " " * MAX_WHITESPACE

# A schema, texts that it must accept, and texts that it must not.
CASES = {
    "any text in a string": (
        STRING,
        ['"<|end|>"', '"é😀\x7f"', r'"\u00E9\ud83d\ude00\u0041\/\n\u0000"'],
        ['"\n"', r'"\ud83d"', r'"\ude00"', r'"\ud83d\u0041"', r'"\x41"', r'"\U0041"'],
    ),
    "lengths count code points": (
        {"type": "string", "minLength": 2, "maxLength": 2},
        ['"😀😀"', r'"\ud83d\ude00\n"'],
        [r'"\ud83d\ude00"', r'"\n"', '"abc"'],
    ),
    "whitespace is bounded": (
        {"type": "array"},
        [SPACE.join(["", "[", "1", ",", "{", '"a"', ":", "[", "]", "}", "]", ""])],
        [f"{SPACE} []", f"[{SPACE} ]", f"[1{SPACE} ]", f"[]{SPACE} ", f"[[]{SPACE} ,1]"],
    ),
    "numbers stay finite": (
        {"type": "number"},
        ["1e307", "-1.5E+20", "12e-3", "0.0"],
        ["1e999", "9" * 400, "9" * 300 + "e99", "01", "1.", "NaN"],
    ),
    "a declared name cannot come again": (
        {"properties": {"a": INTEGER, "é": INTEGER}},
        ['{"a":1,"b":"x"}', r'{"\u00e9":1}', '{"ab":"x"}'],
        ['{"a":1,"a":"x"}', r'{"\u0061":"x"}', r'{"\u00E9":"x"}', '{"b":1,"é":"x"}'],
    ),
    "keys come in any order": (
        {"properties": {"b": {}, "a": {}}, "required": ["c"]},
        ['{"b":1,"a":1,"c":1}', '{"c":1}', '{"x":1,"c":1,"y":1,"a":1,"z":1}'],
        ['{"a":1,"c":1,"a":1}', '{"b":1}'],
    ),
    "a tag may come last": (
        {
            "anyOf": [
                {"properties": {"t": {"const": t}, "v": v}} for t, v in enumerate([INTEGER, STRING])
            ]
        },
        ['{"v":1,"t":0}', '{"v":"a","t":1}'],
        ['{"v":1,"t":1}', '{"v":"a","t":0}'],
    ),
    "names that the dialects read differently": (
        {"patternProperties": {r"^\d$": INTEGER}, "additionalProperties": STRING},
        ['{"1":1,"x":"y"}'],
        ['{"٣":"y"}', '{"٣":1}', r'{"1\n":"y"}', r'{"\u0031":"y"}'],
    ),
    "a set": (
        {"type": "array", "items": {"enum": ["a", 1, 1.0, True]}, "uniqueItems": True},
        ['[true, 1, "a"]', "[]"],
        ['["a", 1, "a"]', "[1, 1.0]"],
    ),
    "an enum meets its siblings": (
        {"enum": ["ab", "b", "abcd", 2, 3, None], "pattern": "^a", "maxLength": 3, "minimum": 3},
        ['"ab"', "3", "null"],
        ['"b"', '"abcd"', "2"],
    ),
    "one of two names": (
        {"properties": {"a": {}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        ['{"a":1}', '{"b":1}'],
        ['{"a":1,"b":1}', "{}", "7"],
    ),
    "one of two open objects": (
        {"oneOf": [{"type": "object", "properties": {n: INTEGER}, "required": [n]} for n in "ab"]},
        ['{"a":1}', '{"b":1,"c":1}'],
        ['{"a":1,"b":1}', '{"b":1,"a":1}'],
    ),
    "draft 4": (
        {
            "$schema": DRAFT_4,
            "items": [{"minimum": 1, "exclusiveMinimum": True}],
            "additionalItems": False,
        },
        ["[2]"],
        ["[1]", "[2,2]"],
    ),
    "draft 7 ignores the siblings of $ref": (
        {
            "$schema": DRAFT_7,
            "$ref": "#/definitions/a",
            "maximum": 1,
            "definitions": {"a": INTEGER},
        },
        ["5"],
        ['"a"'],
    ),
    "annotations and vendors' options do nothing": (
        {"type": "array", "x-guidance": {"item_separator": ";"}, "format": "x"},
        ["[1,2]"],
        ["[1;2]", "null"],
    ),
    "nullable allows null beside any keyword": (
        {
            "prefixItems": [
                {"type": "string", "enum": ["a"], "nullable": True},
                {"$ref": "#/$defs/one", "nullable": True},
                {"not": {"type": "string", "nullable": True}},
                {"type": "string", "nullable": False},
            ],
            "$defs": {"one": {"const": 1}},
        },
        ["[null,null]", '["a",1,1,"a"]'],
        ['["null"]', "[null,2]", "[null,null,null]", "[null,null,1,null]"],
    ),
    "an integer may have a fraction or an exponent": (
        INTEGER,
        ["1e6", "1E+06", "2.5e3", "12.0", "120e-1", "0.5e1", "-0", "0e0", "1e308"],
        ["2.5", "2.55e1", "1e-1", "121e-1", "1e309", "1.0000000000000001"],
    ),
    "but not in draft 4": (
        {
            "$schema": DRAFT_4,
            "items": [INTEGER, INTEGER | {"multipleOf": 2}, INTEGER | {"enum": [1]}],
        },
        ["[1,2,1]"],
        ["[1.0]", "[1e0]", "[1,2.0]", "[1,2e0]", "[1,2,1.0]"],
    ),
    "a listed number keeps its value": (
        {"enum": [10**20 + 1, 1e23, 0.5]},
        ["100000000000000000001", "1e23", "10E+22", "0.50", "5e-1"],
        ["1e20", "100000000000000000001.0", str(10**23), "5", "0.05"],
    ),
    "names that look like grammar": (
        {"required": ['{}"/\\\n%json'], "additionalProperties": {"const": "{0} | T1"}},
        [json.dumps({'{}"/\\\n%json': "{0} | T1"})],
        ["{}"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_texts(case):
    schema, good, bad = CASES[case]
    compiled = compile_schema(schema)
    assert [text for text in good if not accepts(compiled, text)] == []
    assert [text for text in bad if accepts(compiled, text)] == []


@pytest.mark.parametrize(
    ("schema", "start"),
    [
        (INTEGER | {"maximum": 100}, "150"),
        (INTEGER | {"maximum": 100}, "1000"),
        (INTEGER | {"minimum": 1}, "0"),
        ({"type": "number", "multipleOf": 0.01}, "33.333"),
    ],
)
def test_an_invalid_number_is_refused_before_only_an_exponent_could_save_it(schema, start):
    assert not all(map(compile_schema(schema).matcher().accept, encode_text(start)))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("duration", "PT1H30S"),
        ("duration", "P1Y2DT0.5S"),
        ("date-time", "2016-12-31t23:59:60z"),
        ("time", "10:00:00.123456789012+01:00"),
        ("email", "root@localhost"),
        ("email", '"a b"@[127.0.0.1]'),
    ],
)
def test_a_format_takes_its_rare_forms(name, text):
    assert accepts(compile_schema({"type": "string", "format": name}), json.dumps(text))


@pytest.mark.parametrize("schema", [{}, True, {"type": ["object", "integer"]}])
def test_arguments_are_always_an_object(schema):
    assert accepts(compile_schema(schema), "7")
    arguments = compile_schema(schema, ConstraintKind.ARGUMENTS)
    assert accepts(arguments, '{"a": 7}')
    assert not accepts(arguments, "7")


@pytest.mark.parametrize(
    "impossible",
    [
        {"type": "string", "pattern": "^aa$", "maxLength": 1},
        {"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2},
        {"type": "integer", "minimum": 1, "maximum": 6, "multipleOf": 7},
        {"type": "array", "minItems": 2, "items": {"const": 1}, "uniqueItems": True},
        {"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#/properties/a"}}},
    ],
)
def test_a_property_that_can_have_no_value_cannot_be_begun(impossible):
    matcher = compile_schema({"properties": {"a": impossible}}).matcher()
    assert [matcher.accept(token) for token in map(random_schemas.token, '{"a"')] == [1, 1, 1, 0]


@pytest.mark.parametrize("name", ["date", "ipv4", "ipv6", "uuid"])
def test_formats_pass_a_checker(name):
    for text in finished_walks(compile_schema({"type": "string", "format": name}), range(25)):
        FormatChecker([name]).check(json.loads(text), name)


def test_an_email_is_one_address_to_the_standard_library():
    """It raises on any defect. `jsonschema` only looks for an `@`."""
    compiled = compile_schema({"type": "string", "format": "email"})
    for text in finished_walks(compiled, range(100)):
        assert Address(addr_spec=json.loads(text)).domain
    for bad in "a@", "@b", "a@b@c", "a b@c", "a..b@c", ".a@b", "a@b..c", "a@-b", "a@[1.2.3.256]":
        assert not accepts(compiled, json.dumps(bad))


@pytest.mark.parametrize("seed", range(random_schemas.ROUNDS))
def test_random_schemas_admit_only_valid_instances(seed):
    rng, taken = random.Random(seed), 0
    for _ in range(100):
        schema = random_schemas.document(rng)
        try:
            compiled = compile_schema(schema)
        except SpecError:
            continue
        taken += 1
        for value in (random_schemas.value(rng) for _ in range(30)):
            if accepts(compiled, json.dumps(value)):
                assert Draft202012Validator(schema).is_valid(value), (schema, value)
        if text := walk(compiled, rng.random(), schema=schema, wander=15, limit=200):
            assert_valid(text, schema)
    assert taken > 30


def test_a_keyword_that_is_null_is_unset():
    properties = {"a": {"const": None, "enum": None}}
    compiled = compile_schema({"type": "object", "properties": properties, "required": None})
    assert accepts(compiled, "{}")
    assert accepts(compiled, '{"a":null}')
    assert not accepts(compiled, '{"a":1}')
