"""Headers that start as an answer's, and go on as a call's. The gate mends them."""

import random

import pytest

from harmony_guard import Guard, TurnSpec
from harmony_guard.decoding.guard import current_row
from harmony_guard.protocol import rows
from harmony_guard.protocol.policy import Policy, Unoffered
from tests.engines.vllm.turns import ANSWER, THOUGHT
from tests.judge import MESSAGE, ids, plain, raw, served_verdict
from tests.serving.test_meaning import ID, NEXT, TOOLS, call, calls, each_mask, kinds, served
from tests.walks import hostile_token

LONG = "final <|constrain|>commentary"
HI = "<|channel|>final<|message|>Hi<|return|>"
each_slip = pytest.mark.parametrize("slip", ["final", "final <|constrain|>json", LONG])


def on(channel, name="note", body='{"id":7}'):
    return call(name, body).replace("commentary", channel)


@each_mask
@each_slip
@pytest.mark.parametrize("how", [{}, {"response_format": {"type": "json_object"}}])
@pytest.mark.parametrize("before", ["", THOUGHT, call("delete_user") + NEXT], ids=range(3))
def test_a_call_on_final_arrives_as_that_call(before, how, slip, always):
    reader = served(before + on(slip) + "<|call|>", always=always, **how)
    assert (reader.tokens, reader.turn.faults) == (ids(before + on("analysis") + "<|call|>"), [])
    assert (calls(reader)[-1], reader.turn.content) == (("note", '{"id":7}'), None)
    assert reader.interventions == [("bad_header", len(ids(before)) + 2)]
    assert reader.sampled == len(reader.tokens)


@each_mask
@pytest.mark.parametrize(
    "slip",
    [
        *(LONG, LONG[:-3], LONG + " to=user json"),
        *(f"final to{rest}" for rest in ("", "=", "=assistant", "=human", "=functions.note")),
    ],
)
def test_without_both_a_tool_and_a_type_it_is_the_answer(slip, always):
    reader = served(HI.replace("final", slip), always=always)
    assert (reader.tokens, reader.interventions) == (ids(HI), [("bad_header", 2)])


@pytest.mark.parametrize("begun", ["final to", "final to=", LONG, LONG[:-3]])
def test_no_redraw_completes_an_address(begun):
    turn = f"<|channel|>{begun}<|start|>" + call().partition(" to")[2] + "<|message|>Hi<|return|>"
    reader = served(turn)
    assert calls(reader) == [] and reader.tokens[:3] == ids(HI)[:3]


@each_mask
@each_slip
def test_the_budget_leaves_room_for_one(slip, always):
    reader = served(on(slip) + "<|call|>", thinking_budget=0, always=always)
    assert calls(reader) == [("note", '{"id":7}')]


@each_slip
def test_no_limit_ends_inside_one(slip):
    for room in range(4, 24):
        assert MESSAGE in served(on(slip) + "<|call|>", room=room).tokens, room


def test_other_interventions_keep_their_places():
    doubled = on(LONG).replace("json", "<|constrain|>json")
    reader = served(on(LONG) + NEXT + doubled + "<|return|>")
    turn = ids(on("analysis") + NEXT + on("analysis") + "<|call|>")
    assert reader.tokens == turn
    assert [raw([turn[at]]) for _, at in reader.interventions] == [
        b" to",
        b" to",
        b"json",
        b"<|call|>",
    ]


def test_it_goes_on_after_a_dropped_fraction():
    tools = [{"name": "note", "parameters": ID, "strict": True}]
    reader = served(on(LONG, body='{"id":7.5}'), "}<|call|>", tools=tools)
    assert (reader.tokens, reader.turn.faults) == (ids(on("analysis") + "<|call|>"), [])
    assert kinds(reader.interventions) == ["bad_header", "schema_mismatch"]


@each_slip
def test_a_missing_tool_is_withheld(slip):
    reader = served(on(slip, "get_user") + "<|call|>", ANSWER)
    assert (reader.tokens, kinds(reader.interventions)) == (ids(ANSWER), ["unknown_function"])


def test_a_second_answer_still_ends_the_turn():
    reader = served(call() + NEXT + HI.replace("final", LONG))
    assert reader.tokens == ids(call() + "<|call|>")


def test_a_host_with_no_gate_gets_none():
    guard = Guard(TurnSpec(TOOLS), policy=Policy(Unoffered.DELIVER))
    assert all(map(guard.accept, ids("<|channel|>final"))) and not guard.accept(plain(" to")[0])


@pytest.mark.parametrize("begun", ["final ", "final t", "final to=functions.note", LONG[:-5], LONG])
def test_however_one_is_spelled_and_goes_on_the_turn_is_well_formed(begun):
    for seed in range(12):
        rng, policy = random.Random(seed), Policy(Unoffered.RETRY, has_gate=True)
        guard = Guard(TurnSpec(TOOLS), policy=policy)
        turn = ids("<|channel|>fin") + ids(begun.removeprefix("fin"))
        assert all(map(guard.accept, turn))
        while MESSAGE not in turn and len(turn) < 30:
            row = current_row(guard)
            is_done = rows.allows(row, MESSAGE) and rng.random() < 0.3
            turn.append(MESSAGE if is_done else hostile_token(rng, row))
            assert guard.accept(turn[-1])
        reader = served([*turn, *ids('{"id":7}<|call|>')], ANSWER, seed=seed)
        assert not served_verdict(reader.tokens, {}, ["note"]), raw(turn)
