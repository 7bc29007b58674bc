"""The report of a schema mismatch: right where it speaks, and silent where it cannot tell."""

import json
import socket
from collections import Counter
from time import thread_time

import pytest

from harmony_guard import FaultClass, TurnSpec, parse
from harmony_guard.parsing import bodies
from harmony_guard.parsing.schemas import find_mismatch
from tests import data
from tests.parsing.reading import kinds

SHELF = {"properties": {"shelf": {"type": "string"}}, "required": ["shelf"]}
EVIL = "^(a|a?)+(a|aa)+$"


@pytest.fixture
def unhurried(monkeypatch):
    monkeypatch.setattr(bodies, "SCHEMA_SECONDS", 10)


def call(arguments, parameters, closer="<|call|>"):
    spec = TurnSpec([{"name": "f", "parameters": parameters}])
    return parse(f"<|channel|>commentary to=functions.f<|message|>{arguments}{closer}", spec)


def test_a_mismatch_is_delivered_and_reported_apart(unhurried):
    turn = call('{"shelf":"north"}', SHELF)
    assert turn.faults == []
    turn = call('{"shelf":["secret"]}', SHELF)
    [fault] = turn.faults
    assert (fault.kind.fault_class, fault.detail) == (FaultClass.SCHEMA, "#/properties/shelf/type")
    assert "secret" not in fault.explain()
    assert turn.tool_calls[0].arguments == '{"shelf":["secret"]}'


def test_only_whole_objects_are_checked(unhurried):
    assert kinds(call("{}", SHELF, closer="")) == ["truncated"]
    assert kinds(call("{", SHELF)) == ["invalid_arguments"]


@pytest.mark.parametrize(
    ("response_format", "answer", "matches"),
    [
        ({"type": "json_schema", "schema": SHELF}, '{"shelf":"a"}', True),
        ({"type": "json_schema", "schema": SHELF}, "{}", False),
        ({"type": "json_schema", "schema": True}, "Nine", False),
        ({"type": "json_schema", "schema": False}, "9", False),
        ({"type": "json_schema", "schema": {"multipleOf": 0.01}}, "0.07", True),
        ({"type": "json_object"}, "{}", True),
        ({"type": "json_object"}, "[]", False),
    ],
)
def test_answers_are_held_to_the_response_format(unhurried, response_format, answer, matches):
    turn = parse(
        f"<|channel|>final<|message|>{answer}<|return|>", TurnSpec(response_format=response_format)
    )
    assert kinds(turn) == ([] if matches else ["schema_mismatch"])


@pytest.mark.parametrize(
    "schema",
    [
        "object",
        [1],
        {"type": "dict"},
        {"properties": 3},
        {"$schema": []},
        {"$ref": "#"},
        {"$ref": "#/nowhere"},
        {"patternProperties": {"(": {}}},
    ],
)
def test_a_broken_schema_says_nothing(unhurried, schema):
    assert call('{"a":1}', schema).faults == []


def test_a_reference_is_never_fetched(unhurried):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        assert call("{}", {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/s"}).faults == []
        with pytest.raises(BlockingIOError):
            server.accept()


def doubling(keyword, leaf, **extra):
    levels = {
        str(level): {keyword: [{"$ref": f"#/$defs/{level + 1}"}] * 2, **extra}
        for level in range(40)
    }
    return {"$ref": "#/$defs/0", "$defs": levels | {"40": leaf}}


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("schema", "instance"),
    [
        ({"properties": {"a": {"pattern": EVIL}}}, {"a": "a" * 5000 + "!"}),
        ({"additionalProperties": False, "patternProperties": {EVIL: {}}}, {"a" * 5000 + "!": 0}),
        ({"unevaluatedProperties": False, "patternProperties": {EVIL: {}}}, {"a" * 5000 + "!": 0}),
        ({"properties": {"a": {"pattern": "((a{1000}){1000}){1000}"}}}, {"a": "a"}),
        ({"properties": {"a": {"pattern": "(" * 40 + "b" + ")+" * 40}}}, {"a": "a"}),
        (doubling("anyOf", False), {}),
        (doubling("allOf", True), {}),
        (doubling("allOf", True, **{"$schema": "http://json-schema.org/draft-07/schema#"}), {}),
        ({"properties": {"a": {"uniqueItems": True}}}, {"a": [{"n": n} for n in range(15_000)]}),
    ],
    ids=range(9),
)
def test_a_check_that_would_run_for_hours_gives_up(schema, instance):
    assert call(json.dumps(instance), schema).faults == []


def test_the_official_suite():
    missed = Counter()
    for group in data.load("json_schema_suite"):
        for test in group["tests"]:
            place = find_mismatch(json.dumps(test["data"]), group["schema"], thread_time() + 10)
            assert not (test["valid"] and place)
            if not test["valid"] and not place:
                missed["unevaluated" in json.dumps(group["schema"])] += 1
    assert missed == {True: 78}
