"""Other people's schemas. HARMONY_GUARD_TEST_WALKS=N takes N walks over each, not a sample."""

import json
import os
import random

import pytest

from harmony_guard.protocol.constraint import ConstraintKind
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import Marker, token_bytes
from tests.constraints.helpers import (
    accepts,
    assert_valid,
    compile_schema,
    reverse_keys,
    spellings,
    walk_turn,
)
from tests.data import load

# These may only fall. When one does, lower it here and in docs/benchmarks.md.
SUITE_REFUSALS = 147
SUITE_WRONG_REJECTS = 12
TOOL_REFUSALS = 1

WALKS = int(os.environ.get("HARMONY_GUARD_TEST_WALKS", 0))


def taken(records, field, kind):
    for record in records:
        try:
            yield record, compile_schema(record[field], kind)
        except SpecError:
            continue


def test_the_official_suite_has_no_wrong_accept_and_keeps_its_baseline():
    records = load("json_schema_suite")
    refusals, wrong_rejects = len(records), 0
    for record, compiled in taken(records, "schema", ConstraintKind.JSON_SCHEMA):
        refusals -= 1
        for case in record["tests"]:
            verdicts = [accepts(compiled, text) for text in spellings(case["data"])]
            assert case["valid"] or not any(verdicts), (record["schema"], case)
            wrong_rejects += case["valid"] and not all(verdicts)
    assert refusals <= SUITE_REFUSALS
    assert wrong_rejects <= SUITE_WRONG_REJECTS


def test_real_tools_are_taken_as_strict_and_lose_no_valid_call():
    records = load("tool_schemas")
    tools = list(taken(records, "parameters", ConstraintKind.ARGUMENTS))
    assert len(records) - len(tools) <= TOOL_REFUSALS
    for record, compiled in tools:
        for arguments in record.get("valid_arguments", ()):
            for text in *spellings(arguments), json.dumps(reverse_keys(arguments)):
                assert accepts(compiled, text), (record["name"], text)


def call_of(schema):
    tool = {"type": "function", "name": "probe", "parameters": schema, "strict": True}
    return TurnSpec(tools=[tool], tool_choice="required")


def answer_of(schema):
    return TurnSpec(response_format={"type": "json_schema", "schema": schema})


@pytest.mark.parametrize(
    ("data", "field", "kind", "spec"),
    [
        ("tool_schemas", "parameters", ConstraintKind.ARGUMENTS, call_of),
        ("json_schema_suite", "schema", ConstraintKind.JSON_SCHEMA, answer_of),
    ],
)
def test_hostile_turns_hold_their_schema(data, field, kind, spec):
    records = load(data) if WALKS else random.Random(0).sample(load(data), 80)
    schemas = [record[field] for record, _ in taken(records, field, kind)] * (WALKS or 1)
    finished = 0
    for seed, schema in enumerate(schemas):
        if tokens := walk_turn(spec(schema), seed, schema=schema):
            body = tokens[len(tokens) - tokens[::-1].index(Marker.MESSAGE) : -1]
            value = assert_valid(b"".join(map(token_bytes, body)).decode(), schema)
            assert kind is ConstraintKind.JSON_SCHEMA or isinstance(value, dict)
            finished += 1
    print(f"{finished} of {len(schemas)} walks finished")
    assert finished >= 0.95 * len(schemas)
