"""A guard that lets a call name any tool."""

import pytest

from harmony_guard import Guard, TurnSpec, parse
from harmony_guard.protocol.policy import Policy, Unoffered
from tests import judge
from tests.decoding.test_soundness import BUILTINS, TOOLS
from tests.judge import ids, plain
from tests.walks import allowed, mask_of, walk

ONLY_OSLO = {"properties": {"city": {"const": "Oslo"}}}
SPEC = TurnSpec([{"name": "weather", "strict": True, "parameters": ONLY_OSLO}, {"name": "a<b"}])


@pytest.mark.parametrize(
    ("address", "body", "is_open", "is_closed"),
    [
        ("functions.get_user", "{}", True, False),
        ("functions.查询", "{}", True, False),
        ("browser.search", '{"query": "x"}', True, False),
        ("apply_patch", "*** Begin Patch", True, False),
        ("python", "print(1)", True, False),
        ("functions.a<b", "{}", True, True),
        ("functions.weather", '{"city": "Oslo"}', True, True),
        ("functions.weather", '{"city": "Rome"}', False, False),
        ("functions.weathers", '{"city": "Rome"}', True, False),
        ("functions.get_user", "no JSON", False, False),
        ("functions.weather+2", "{}", True, False),
        ("weather", '{"city": "Rome"}', False, False),
        ("functions.b<b", "{}", False, False),
        ("", "{}", False, False),
    ],
)
def test_any_ordinary_name_passes_and_a_strict_tool_keeps_its_schema(
    address, body, is_open, is_closed
):
    for header in (f"<|channel|>commentary to={address} json", f" to={address}<|channel|>analysis"):
        turn = ids(f"{header}<|message|>{body}<|call|>")
        assert all(map(Guard(SPEC, open_recipient=True).accept, turn)) == is_open
        assert all(map(Guard(SPEC).accept, turn)) == is_closed


@pytest.mark.parametrize(
    "arguments", [{}, {"tools": TOOLS, "builtin_tools": BUILTINS, "max_tokens": 60}]
)
def test_hostile_walks_break_nothing_but_the_address(arguments):
    spec, calls = TurnSpec(**arguments), 0
    for seed in range(150):
        turn = parse(tokens := walk(Guard(spec, open_recipient=True), seed))
        calls += tokens[-1] == judge.CALL
        # With no spec the parser drops noise from an address, and may then expect another body.
        of_address = {"bad_header", "unclear_recipient", "no_answer", "invalid_arguments"}
        kinds = {fault.kind for fault in turn.faults}
        if {"bad_header", "no_answer"} <= kinds:  # The address was all noise, so it read no call.
            kinds.discard("wrong_closer")
        assert kinds <= {"truncated", *of_address}
    assert calls > 20


def withholding(**arguments):
    return Guard(TurnSpec(**arguments), policy=Policy(Unoffered.RETRY))


def test_the_budget_never_cuts_a_name_down_to_an_offered_one():
    offered, rest = ids("<|channel|>commentary to=functions.delete_user"), plain("_session_cache")
    guards = (withholding(tools=[{"name": "delete_user"}], max_tokens=n) for n in range(8, 20))
    begun = [guard for guard in guards if all(map(guard.accept, offered))]
    assert len(begun) >= 5
    assert all(all(map(guard.accept, rest)) for guard in begun)


def test_a_name_cannot_go_on_for_ever():
    guard = Guard(open_recipient=True)
    assert all(map(guard.accept, ids("<|channel|>commentary to=a")))
    assert not all(map(guard.accept, plain("_a") * 1024))


def test_with_no_tools_and_no_room_only_an_answer_can_begin():
    guard = withholding(max_tokens=40, thinking_budget=1)
    assert all(map(guard.accept, ids("<|channel|>analysis<|message|>Hm<|end|><|start|>assistant")))
    assert allowed(mask_of(guard)).tolist() == [judge.CHANNEL] and guard.accept(judge.CHANNEL)
    assert not guard.accept(plain("comment")[0])


@pytest.mark.parametrize("closer", ["<|end|>", "<|call|>", ""])
def test_arguments_that_lost_their_address_never_reach_content(closer):
    turn = parse('<|channel|>commentary<|message|> {"shelf": "north"}' + closer)
    assert (turn.content, turn.reasoning) == (None, ' {"shelf": "north"}')
