"""What the model is told after a withheld call, with no host."""

import random

import pytest

from harmony_guard.serving.checker import MaskStatus
from harmony_guard.serving.planner import TurnRequest, plan
from harmony_guard.serving.reader import TurnReader
from harmony_guard.serving.settings import GuardSettings, Mode
from tests.engines.vllm.turns import ANSWER, PROMPT, THOUGHT
from tests.judge import ids, plain, raw

CALL = ids(THOUGHT + "<|channel|>commentary to=functions.get_user<|message|>{}<|call|>")


def reader_for(*names, room=500):
    tools = {"tools": [{"name": name} for name in names], "builtin_tools": []}
    planned = plan(TurnRequest(GuardSettings(Mode.GUARD), tools, can_retry=True))
    return TurnReader(planned.for_prompt(ids(PROMPT), room), ids(PROMPT))


def retry_after(reader, tokens, context=9999):
    reader.feed(tokens)
    return reader.end_generation(MaskStatus(), context)


def test_the_note_is_a_tool_result_that_lists_the_tools_and_then_asks_for_an_answer():
    reader = reader_for("delete_user", "list_users")
    first, second = retry_after(reader, CALL), retry_after(reader, CALL)
    note = raw(first.prompt[len(ids(PROMPT) + CALL) :]).decode()
    assert note.startswith("<|start|>functions.get_user") and note.endswith(
        "<|end|><|start|>assistant"
    )
    assert "to=assistant" in note and "functions.delete_user, functions.list_users." in note
    assert b"Answer the user" in raw(second.prompt[len(first.prompt) :])
    assert (first.room, second.room) == (500 - len(CALL), 500 - 2 * len(CALL))
    assert first.plan.policy.opens_recipient and not (
        second.plan.policy.opens_recipient or second.plan.spec.may_call
    )


def test_the_note_stays_short_and_within_the_context():
    reader = reader_for(*(f"tool_{number}" for number in range(1000)))
    retry = retry_after(reader, CALL)
    assert b"and 936 more" in raw(retry.prompt) and len(retry.prompt) < 600
    assert retry_after(reader_for("f"), CALL, context=len(ids(PROMPT) + CALL) + 5) is None


@pytest.mark.parametrize("seed", range(10))
def test_how_the_tokens_arrive_or_are_spelled_changes_nothing(seed):
    rng, reader = random.Random(seed), reader_for("f")
    split = [
        piece
        for token in CALL
        for piece in (
            [*plain("ass"), *plain("istant")] if [token] == plain("assistant") else [token]
        )
    ]
    for tokens in (split, ids(ANSWER)):
        while tokens:
            count = rng.randint(1, 5)
            for token in tokens[:count] if seed % 2 else ():
                reader.peek(token)
            reader.feed(tokens[:count])
            tokens = tokens[count:]
        reader.end_generation(MaskStatus(), 9999)
    reader.finish(ended=False)
    assert raw(reader.tokens) == raw(ids(THOUGHT + ANSWER)) and reader.turn.faults == []
