"""What the model is shown of a tool's parameters. The judge reads the schema, and not our walk."""

import json
import re

import pytest
from pydantic import BaseModel

from harmony_guard.protocol.prompt import offered_tools
from tests.ab.test_bodies import damaged
from tests.data import load
from tests.prompting.cases import HELLO, faults, prompt_of, text


def show(schema, strict=False, fix=True):
    tool = {"name": "f", "parameters": json.loads(json.dumps(schema)), "strict": strict}
    prompt = prompt_of([HELLO], [tool], fix=fix)
    return text(prompt.tokens).partition("type f = ")[2].rpartition(" => any;")[0], faults(prompt)


def field(schema, **more):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"], **more}


def must_show(schema, root, seen=()):
    """Every key, description and listed value that can be reached."""
    if not isinstance(schema, dict) or any(schema is each for each in seen):
        return
    inner = [schema.get(key) for key in ("items", "additionalProperties")]
    inner += [
        each for key in ("anyOf", "oneOf", "allOf", "prefixItems") for each in schema.get(key, ())
    ]
    if "$ref" in schema:
        target = root
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        inner.append(target)
    yield from schema.get("properties", {})
    yield from schema.get("description", "").splitlines()
    for value in (*schema.get("enum", ()), *([schema["const"]] if "const" in schema else ())):
        yield json.dumps(value, ensure_ascii=False).strip('"') if type(value) is not str else value
    for each in (*inner, *schema.get("properties", {}).values()):
        yield from must_show(each, root, (*seen, schema))


def test_real_schemas_are_shown_whole_and_left_alone_if_they_were():
    fixed = 0
    for record in load("tool_schemas"):
        schema = record["parameters"]
        (ours, found), (stock, _) = show(schema), show(schema, fix=False)
        assert [each for each in must_show(schema, schema) if each not in ours] == [], record[
            "name"
        ]
        assert found == ({} if ours == stock else {"hidden_schema": True})
        fixed += ours != stock
    assert 0 < fixed < 200


class Place(BaseModel):
    street: str
    inside: "Place | None" = None


class Order(BaseModel):
    to: Place
    stops: list[Place]
    counts: dict[str, int]


def test_a_pydantic_model_reads_as_a_type():
    place = "{{\n    street: string,\n    inside?: Place | null, // default: null\n    }}{},\n"
    named = "This type is called Place below.\n"
    assert show(Order.model_json_schema())[0] == (
        f"(_: {{\n// {named}to: {place.format('')}// Each item: {named}stops: {place.format('[]')}"
        "counts: {\n    [key: string]: number,\n    },\n})"
    )


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "array", "items": {"type": "string", "enum": ["x", "y"]}}, 'a: ("x" | "y")[],'),
        ({"type": "array", "items": {"type": ["string", "null"]}}, "a: (string | null)[],"),
        ({"type": "integer", "enum": [15, 45]}, "a: 15 | 45,"),
        ({"const": "on"}, 'a: "on",'),
        ({"type": ["string", "null"], "enum": ["x", None]}, 'a: "x" | null,'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "a: string | null,"),
        ({"prefixItems": [{"type": "number"}, {"const": 1}]}, "a: [number, 1],"),
        ({"allOf": [field({"type": "string"}), {"required": ["b"]}]}, "a: string,\n    b: any,"),
        ({"type": "array", "items": {"type": "string", "description": "Id"}}, "// Each item: Id"),
        ({"type": "object", "patternProperties": {"^x": {"type": "number"}}}, "match ^x"),
        ({"type": "string", "oneOf": [{"format": "date"}, {"format": "email"}]}, "a: string,"),
        ({"oneOf": [{"const": "s", "title": "Small"}, {"const": "l"}]}, '// "s": Small'),
        ({"allOf": [{"enum": ["x"]}, {"enum": ["x", "y"]}]}, 'a: "x",'),
        ({"anyOf": [field({}, description="A cat."), field({})]}, "a: {\n    // A cat.\n"),
        ({"description": "Both", "oneOf": [{"type": "string", "description": "One"}]}, "One"),
        ({"type": "object", "unevaluatedProperties": {"const": "on"}}, '{"const": "on"}'),
        ({"type": "string", "not": {"enum": ["root"]}}, '// not: {"enum": ["root"]}'),
    ],
)
def test_a_form_that_the_library_loses(schema, expected):
    ours, found = show(field(schema))
    assert expected in ours and found == {"hidden_schema": True}
    stock, found = show(field(schema), fix=False)
    assert expected not in stock and found == {"hidden_schema": False}


@pytest.mark.parametrize(
    "parts",
    [
        [{"if": field({"const": f"w{n}"}), "then": {"required": [f"w{n + 1}"]}} for n in (0, 2)],
        [{"oneOf": [{"required": [f"w{n}"]}, {"required": [f"w{n + 1}"]}]} for n in (0, 2)],
        [{"pattern": f"w{n}"} for n in range(4)],
    ],
)
def test_no_part_of_an_all_of_replaces_another(parts):
    ours, _ = show(field({"allOf": parts}), strict=True)
    assert set(re.findall(r"w\d", ours)) == {"w0", "w1", "w2", "w3"}


def test_what_stands_behind_a_reference_is_shown():
    definitions = {"$defs": {"colour": {"enum": ["red", "blue"], "default": "blue"}}}
    colour = {"$ref": "#/$defs/colour"}
    assert '"red"' in show(field({"type": "object", "propertyNames": colour}, **definitions))[0]
    assert '// default: "blue"' in show(field(colour, **definitions))[0]


def test_two_recursive_types_have_two_names():
    lists = {k: {"type": "array", "items": {"$ref": f"#/properties/{k}"}} for k in "ab"}
    ours, _ = show({"type": "object", "properties": lists})
    assert "a?: Recursive[]" in ours and "b?: Recursive2[]" in ours


def test_bounds_are_a_fault_only_where_the_mask_holds_the_model_to_them():
    schema = field({"type": "string", "pattern": "^[A-Z]+$", "maxLength": 4, "format": "date"})
    assert show(schema) == ("(_: {\na: string,\n})", {})
    assert '// maxLength: 4, pattern: "^[A-Z]+$", format: "date"\na' in show(schema, True)[0]


DOUBLING = {str(n): field({"$ref": f"#/$defs/{n + 1}"}) for n in range(40)} | {"40": {}}
for _each in DOUBLING.values():
    _each.get("properties", {}).update({"b": _each.get("properties", {}).get("a")})


@pytest.mark.parametrize(
    "definitions",
    [
        DOUBLING,
        {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": {}},
        {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": {}},
        {str(n): field({"$ref": f"#/$defs/{n + 1}"}) for n in range(900)} | {"900": {}},
    ],
    ids=["properties", "allOf", "anyOf", "deep"],
)
def test_references_that_would_blow_the_prompt_up_keep_stocks_form(definitions):
    schema = field({"$ref": "#/$defs/0"}, **{"$defs": definitions})
    assert show(schema) == ("(_: {\na: any,\n})", {"hidden_schema": False})


@pytest.mark.parametrize(
    "schema",
    [
        field({"$ref": "#"}),
        field({"allOf": [{"$ref": "#"}], "description": "Again"}),
        field({"type": "array", "items": {"anyOf": [{"$ref": "#/properties/a"}, {"const": 1}]}}),
        field({"$ref": "#/$defs/x"}, **{"$defs": {"x": {"$ref": "#/$defs/x"}}}),
    ],
)
def test_a_recursive_type_is_named_and_ends(schema):
    ours, found = show(schema)
    (name,) = re.findall(r"This type is called (.+) below", ours)
    assert ours.count(name) == 2 and found == {"hidden_schema": True}


def test_a_reference_that_leads_nowhere_is_reported():
    _, found = show(field({"$ref": "https://example.com/far.json"}))
    assert found == {"hidden_schema": False}


def test_no_schema_makes_the_fix_fail_where_stock_renders():
    schemas = [record["schema"] for record in load("json_schema_suite")]
    schemas += damaged(Order.model_json_schema())
    for schema in filter(lambda each: type(each) is dict, schemas):
        prompt = prompt_of([HELLO], [{"name": "f", "parameters": schema, "strict": True}])
        assert offered_tools(prompt.tokens)[0] == ["f"]


@pytest.mark.parametrize("fix", [True, False])
@pytest.mark.parametrize("more", [{}, {"const": 1}])
def test_a_default_that_would_overflow_the_librarys_stack_is_written_by_us(fix, more):
    shown, found = show(field({"default": ["-" * 500] * 2200, **more}), fix=fix)
    assert shown.count("-" * 500) == 2200 and len(found) == len(more)


def test_what_the_library_leaves_out_costs_it_nothing():
    large = {"type": "object", "properties": {f"k{n}": {"type": "string"} for n in range(9000)}}
    shown, _ = show(field({"$ref": "#/$defs/a"}, **{"$defs": {"a": large}}), fix=False)
    assert shown == "(_: {\na: any,\n})"
