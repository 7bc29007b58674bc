"""Answers that are a tool call written as text."""

import pytest

from harmony_guard.protocol.vocabulary import Marker, encode, encode_text
from tests.parsing.reading import kinds, offering, read

SPEC = offering("count", "Current Search", builtins=["browser"])
CALL = '{"name": "count", "arguments": {"shelf": 1}}'


def answer(text, spec=SPEC):
    return read([*encode("<|channel|>final<|message|>"), *encode_text(text), Marker.RETURN], spec)


@pytest.mark.parametrize(
    "text",
    [
        CALL,
        f"\n```json\n{CALL}\n```\n",
        f"<tool_call>\n{CALL}\n</tool_call>",
        f"[{CALL}, {CALL}]",
        f"{CALL}\n{CALL}",
        f'{{"content": null, "tool_calls": [{{"id": "1", "function": {CALL}}}]}}',
        '{"parameters": {}, "name": "functions.count"}',
        '{"type": "function_call", "name": "count", "arguments": "{}"}',
        '{"type": "tool_use", "name": "Current Search", "input": {}}',
        '{"action": "browser.search", "action_input": "jars"}',
        '{"count": {"shelf": 1}}',
        'count(shelf=":)")',
        '`functions.count({"shelf": 1})`',
        '[count(shelf=1), browser.search(q="jars")]',
        "count(shelf=1)\ncount(shelf=2)",
        'Current Search {"q": "jars"}',
        "<function=count>{}</function>",
        'to=functions.count json{"shelf": 1}',
        "<|channel|>commentary to=functions.count <|constrain|>json<|message|>{}<|call|>",
    ],
)
def test_it_is_reported_and_never_delivered(text):
    turn = answer(text)
    assert (turn.content, turn.tool_calls) == (text, [])
    assert (kinds(turn), turn.usable) == (["call_as_text"], False)


@pytest.mark.parametrize(
    "text",
    [
        CALL.replace("count", "wash"),
        f"Send this: {CALL}",
        f"{CALL} is how to ask.",
        f"[{CALL}, 9]",
        '{"name": "count"}',
        '{"name": "count", "description": "Counts.", "parameters": {}}',
        '{"name": ["count"], "arguments": {}}',
        '{"count": 9}',
        "count",
        "count(shelf) counts jars (all of them)",
        "count returns {}",
        "[count(shelf=1), wash()]",
        "[]",
        "{}",
        "[" * 3000,
    ],
    ids=lambda text: text[:60],
)
def test_any_other_answer_is_fine(text):
    assert set(kinds(answer(text))) <= {"loop"}


@pytest.mark.parametrize(
    ("response_format", "faults"),
    [
        ({"type": "json_object"}, ["call_as_text"]),
        ({"type": "json_schema", "schema": {"required": ["name"]}}, []),
        (
            {"type": "json_schema", "schema": {"required": ["n"]}},
            ["schema_mismatch", "call_as_text"],
        ),
    ],
)
def test_a_client_may_ask_for_that_shape(response_format, faults, monkeypatch):
    monkeypatch.setattr("harmony_guard.parsing.bodies.SCHEMA_SECONDS", 10)
    assert kinds(answer(CALL, offering("count", response_format=response_format))) == faults
