"""Responses and Anthropic bodies say what their chat twins say."""

import json
import os
from pathlib import Path

import pytest

from harmony_guard.ab.bodies import spec_of, to_chat
from harmony_guard.ab.workload import read_workload
from tests import data

SCHEMA = {"type": "object", "required": ["shelf"]}
COUNT = {"name": "count", "description": "Count.", "parameters": SCHEMA}
CALL = {"name": "count", "arguments": '{"shelf": 1}'}
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Jars?"},
        {
            "role": "assistant",
            "reasoning": "Tally.",
            "content": "One moment.",
            "tool_calls": [{"id": "c", "type": "function", "function": CALL}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "9"},
    ],
    "tools": [{"type": "function", "function": COUNT}],
    "tool_choice": {"type": "function", "function": {"name": "count"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
    "max_tokens": 64,
    "reasoning_effort": "low",
    "stop": ["END"],
}
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Jars?"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Tally."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
        {"type": "function_call", "call_id": "c", **CALL},
        {"type": "function_call_output", "call_id": "c", "output": "9"},
    ],
    "tools": [{"type": "function", **COUNT}],
    "tool_choice": {"type": "function", "name": "count"},
    "text": {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}},
    "max_output_tokens": 64,
    "reasoning": {"effort": "low"},
    "stop": ["END"],
    "include": [],
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": "Jars?"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Tally."},
                {"type": "text", "text": "One moment."},
                {"type": "tool_use", "id": "c", "name": "count", "input": {"shelf": 1}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "9"}]},
    ],
    "tools": [{"name": "count", "description": "Count.", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "count"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "max_tokens": 64,
    "stop_sequences": ["END"],
}


@pytest.mark.parametrize(
    "body", [CHAT, RESPONSES, ANTHROPIC], ids=["chat", "responses", "anthropic"]
)
def test_each_api_gives_the_same_request_and_offer(body):
    assert to_chat(body) == CHAT
    assert spec_of(body).to_dict() == spec_of(CHAT).to_dict()


def damaged(value):
    """The value, with each part of it in turn replaced by something else."""
    yield from (None, 7, "x", [], [[]], {})
    if isinstance(value, dict):
        yield from (value | {key: part} for key in value for part in damaged(value[key]))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], part, *value[at + 1 :]] for part in damaged(item))


def test_a_damaged_body_is_a_case_or_a_bad_line(tmp_path):
    bodies = [
        each for body in (RESPONSES, ANTHROPIC) for each in damaged(body) if type(each) is dict
    ]
    (tmp_path / "w.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    skipped = []
    assert len(read_workload(str(tmp_path / "w.jsonl"), skipped)) + len(skipped) == len(bodies)


def test_real_clients_requests_are_a_workload():
    records = data.load("client_requests")
    cases = read_workload(
        str(Path(os.environ["HARMONY_GUARD_TEST_DATA"]) / "client_requests.jsonl")
    )
    for record, case in zip(records, cases, strict=True):
        assert spec_of(record["body"]).to_dict() == case.spec.to_dict()
        tools = record["body"].get("tools") or ()
        assert set(case.spec.functions) == {tool.get("function", tool)["name"] for tool in tools}
