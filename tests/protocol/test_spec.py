import json

import pytest

from harmony_guard import SpecError, TurnSpec
from harmony_guard.protocol.spec import MAX_TOOLS

CHAT = {"type": "function", "function": {"name": "a", "strict": True, "parameters": {}}}
TOOLS = [CHAT, {"type": "function", "name": "b"}, {"type": "web_search"}]
RECIPIENTS = ["functions.a", "functions.b", "functions.c", "browser.open", "browser.", "python"]
EVERY_TOOL = ["functions.a", "functions.b", "browser.open"]


@pytest.mark.parametrize(
    ("tool_choice", "may_answer", "may_call"),
    [
        (None, True, EVERY_TOOL),
        ("none", True, []),
        ("required", False, EVERY_TOOL),
        ({"type": "function", "function": {"name": "b"}}, False, ["functions.b"]),
        ({"type": "web_search"}, False, ["browser.open"]),
        ({"type": "allowed_tools", "mode": "auto", "tools": [CHAT]}, True, ["functions.a"]),
        ({"allowed_tools": {"mode": "required", "tools": [CHAT]}}, False, ["functions.a"]),
    ],
)
def test_tool_choice_survives_a_round_trip(tool_choice, may_answer, may_call):
    original = TurnSpec(TOOLS, tool_choice=tool_choice, response_format={"type": "json_object"})
    for spec in (original, TurnSpec(**json.loads(json.dumps(original.to_dict())))):
        assert spec.may_answer == may_answer
        assert list(filter(spec.may_call.admits, RECIPIENTS)) == may_call
        assert list(filter(spec.offered.admits, RECIPIENTS)) == EVERY_TOOL
        assert spec.answer_constraint == ("json_object", "")
        assert [f.constraint for f in spec.functions.values()] == [("arguments", "{}"), None]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tools": "a"}, "must be a list"),
        ({"tools": [None]}, r"tools\[0\] must be an object"),
        ({"tools": [{"type": []}]}, "has the type"),
        ({"tools": [{"function": 1}]}, "needs a function name"),
        ({"tools": [CHAT, CHAT]}, "duplicate"),
        ({"tools": [{"name": "a", "strict": "yes"}]}, "true or false"),
        ({"tools": [{"name": "a", "strict": True, "parameters": {"const": {1}}}]}, "not JSON"),
        ({"tools": [{"name": f"f{n}"} for n in range(MAX_TOOLS + 1)]}, "the limit is"),
        ({"builtin_tools": ["assistant"]}, "cannot be the name"),
        ({"tool_choice": "required"}, "no tools were offered"),
        ({"tool_choice": CHAT}, "not in tools"),
        ({"tool_choice": {"type": "allowed_tools"}}, "needs a `mode`"),
        ({"response_format": {"type": "json_schema"}}, "response_format must have"),
        ({"max_tokens": True}, "whole number"),
    ],
)
def test_a_bad_spec_names_the_cause(arguments, cause):
    with pytest.raises(SpecError, match=cause):
        TurnSpec(**arguments)


def test_a_tool_choice_that_is_not_json_is_refused():
    choice = {"type": "function", "name": "f", "parameters": float("nan")}
    with pytest.raises(SpecError, match="tool_choice is not JSON"):
        TurnSpec([{"name": "f"}], tool_choice=choice)
