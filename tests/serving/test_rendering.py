import pytest

from harmony_guard import FaultKind, Guard, SpecError, parse, render
from tests.engines.vllm.turns import CALL
from tests.prompting.cases import CASES, HELLO, shown, text
from tests.servers import script

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}
TOOL = {"name": "get_weather", "strict": True}


@pytest.mark.parametrize("fix", [True, False])
def test_it_is_the_prompt_that_the_hosts_are_held_to(fix):
    for case in CASES.values():
        found, expected = render(case["body"], fix=fix), shown(case["path"], case["body"], fix)
        assert (found.token_ids, found.faults) == (expected.tokens, expected.fixes.to_json())


@pytest.mark.parametrize(
    "body",
    [
        {
            "messages": [HELLO],
            "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
            "tool_choice": "required",
            "max_completion_tokens": 99,
        },
        {
            "input": "Hello",
            "tools": [{"type": "function", "parameters": SCHEMA} | TOOL],
            "tool_choice": "required",
            "max_output_tokens": 99,
        },
        {
            "messages": [HELLO],
            "tools": [TOOL | {"input_schema": SCHEMA}],
            "tool_choice": {"type": "any"},
            "max_tokens": 99,
        },
    ],
    ids=["chat", "responses", "messages"],
)
def test_its_spec_serves_the_guard_and_the_parser(body):
    found = render(body)
    assert (found.spec.max_tokens, found.spec.may_answer) == (99, False)
    for turn, is_valid in [(CALL, False), (CALL.replace("Oslo", "Rome"), True)]:
        guard = Guard(found.spec, prompt=found.token_ids)
        assert all(map(guard.accept, script(turn))) == is_valid
        kinds = [fault.kind for fault in parse(turn, found.spec).faults]
        assert kinds == ([] if is_valid else [FaultKind.SCHEMA_MISMATCH])


def test_the_date_can_be_held_as_in_vllm(monkeypatch):
    monkeypatch.setenv("VLLM_SYSTEM_START_DATE", "2025-08-05")
    assert "Current date: 2025-08-05" in text(render({"input": "Hello"}).token_ids)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([[HELLO]], "expected a request"),
        ([{"messages": [HELLO]}, "/v1/embeddings"], "route is"),
        ([{"messages": [HELLO], "tool_choice": "required"}], "no tools were offered"),
        ([{"messages": [HELLO], "max_tokens": "many"}], "max_tokens must be"),
        ([{"input": "Hello", "tools": [{"type": "web_search"}]}], "hosted tool"),
    ],
)
def test_a_mistake_is_named(arguments, cause):
    with pytest.raises(SpecError, match=cause):
        render(*arguments).spec  # noqa: B018
