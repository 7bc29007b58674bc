"""Shapes from public bug reports, and turns that gpt-oss really wrote."""

import re
from collections import Counter

import pytest
from openai_harmony import Role

from harmony_guard import FaultError, parse
from harmony_guard.protocol.vocabulary import encode, encoding
from tests import data
from tests.parsing.reading import FIELD_CASES, case_input, fields, kinds, offering, read

# Its arguments are a JSON object, which only a schema could show to be the wrong one.
NEEDS_A_SCHEMA = "args-wrapped-in-envelope"


@pytest.mark.parametrize("case", FIELD_CASES, ids=lambda case: case["id"])
def test_field_case(case):
    tokens, spec, finish_reason = case_input(case)
    turn = read(tokens, spec, finish_reason)

    if case["expect"]:
        assert fields(turn) == case["expect"]
    assert not any(secret in (turn.content or "") for secret in case["private"])
    if case["well_formed"] or case["id"] == NEEDS_A_SCHEMA:
        assert parse(tokens, spec, True, finish_reason) == turn
    else:
        with pytest.raises(FaultError) as raised:
            parse(tokens, spec, True, finish_reason)
        assert raised.value.fault == turn.faults[0]


def test_the_later_field_cases():
    for case in data.load("field_cases_2"):
        spec = offering(*case["tools"], **case.get("spec", {}))
        turn = read(case["completion"], spec, case.get("finish_reason"))
        assert turn.faults, case["id"]
        assert fields(turn) == case["expect"] if case["expect"] else not turn.tool_calls
        assert not any(secret in (turn.content or "") for secret in case["private"])


def test_recorded_turns_read_the_same_without_their_markers():
    spec, compared = offering(builtins=["python", "repo_browser", "container"]), 0
    for record in data.load("recorded_turns"):
        turn = parse(record["completion"], spec, finish_reason="stop")
        if not turn.faults:
            stripped = parse(re.sub(r"<\|\w+\|>", "", record["completion"]), spec, False, "stop")
            assert (fields(stripped), kinds(stripped)) == (fields(turn), ["markers_stripped"])
            compared += 1
    assert compared >= 330


def test_recorded_turns_read_as_the_harmony_library_reads_them():
    spec = offering(builtins=["python", "repo_browser", "container"])
    outcomes = Counter()
    for record in data.load("recorded_turns"):
        tokens = encode(record["completion"])
        turn = read(tokens, spec, "stop" if record["stop"] == "stripped" else None)
        outcomes[tuple(kinds(turn))] += 1
        if set(kinds(turn)) <= {"truncated"}:
            expected = encoding().parse_messages_from_completion_tokens(tokens, Role.ASSISTANT)
            assert [(m.channel, m.recipient, m.text) for m in turn.messages] == [
                (m.channel, m.recipient, m.content[0].text) for m in expected
            ]
    assert outcomes == {
        (): 330,
        ("truncated",): 53,
        ("bad_header",): 1,  # a doubled channel, around a clear recipient
        ("bad_header", "no_answer"): 4,  # a tool's name as a channel, and no recipient
        ("wrong_closer", "no_answer"): 2,  # reasoning closed by the call token
    }
