"""A turn reaches its answer, and its header is never cut, however little room it has."""

import random

import pytest

from harmony_guard import Guard, TurnSpec, parse
from harmony_guard.decoding.budget import Budget
from tests import judge
from tests.judge import ids, plain
from tests.walks import allowed, allows, hostile_token, mask_of, walk

TOOLS = [{"name": "get_weather"}, {"name": "a_very_long_name_that_takes_many_tokens_to_write"}]
THINK = ids("<|channel|>analysis<|message|>")
JAR = plain("🫙")


def reason_for_ever(spec, filler, prompt=None, limit=None):
    """A model that opens reasoning wherever it may, never closes it, and dawdles in headers."""
    guard, tokens = Guard(spec, prompt=prompt), []
    while len(tokens) < (limit or spec.max_tokens) and not guard.finished:
        row = mask_of(guard)
        liked = [token for token in (*filler, *THINK[::-1]) if allows(row, token)]
        choices = allowed(row)
        tokens.append(liked[0] if liked and len(choices) > 1000 else _in_header(liked, choices))
        assert guard.accept(tokens[-1])
    return tokens


def _in_header(liked, choices):
    return next((token for token in liked if token in THINK), int(choices[0]))


@pytest.mark.parametrize("filler", [plain("so"), JAR], ids=["words", "split characters"])
def test_endless_reasoning_still_gives_answer_text(filler):
    for max_tokens in [*range(8, 80), 300]:
        spec = TurnSpec(max_tokens=max_tokens)
        tokens = reason_for_ever(spec, filler)
        turn = parse(tokens, spec, finish_reason="length")
        assert turn.content.strip("\ufffd"), max_tokens
        assert "\ufffd" not in (turn.reasoning or "")
        assert [fault.kind for fault in turn.faults] == ["truncated"]
        assert Budget(spec).first_cut(tokens) is not None


@pytest.mark.parametrize(
    ("arguments", "shortest"),
    [
        ({}, "<|channel|>final<|message|>"),
        ({"tools": TOOLS, "builtin_tools": ["browser"]}, "<|channel|>final<|message|>"),
        (
            {"tools": TOOLS, "tool_choice": "required"},
            "<|channel|>analysis to=functions.get_weather<|message|>",
        ),
        (
            {"builtin_tools": ["browser"], "tool_choice": "required"},
            "<|channel|>analysis to=browser.x<|message|>",
        ),
    ],
)
def test_a_turn_is_never_cut_in_a_header_where_one_fits(arguments, shortest):
    for max_tokens in range(len(ids(shortest)), 60):
        for seed in range(4):
            guard = Guard(TurnSpec(**arguments, max_tokens=max_tokens))
            tokens = walk(guard, seed * 100 + max_tokens, limit=max_tokens)
            headers = tokens.count(judge.MESSAGE)
            assert headers == tokens.count(judge.END) + 1, (max_tokens, judge.raw(tokens))
            assert b"<|channel|>final" in judge.raw(tokens) or b" to=" in judge.raw(tokens)


@pytest.mark.parametrize("limits", [{"max_tokens": 12}, {"thinking_budget": 0}])
def test_the_habit_of_reasoning_is_not_turned_into_a_call(limits):
    def passes(header, **more):
        guard = Guard(TurnSpec([{"name": "f"}], **limits, **more))
        return all(map(guard.accept, ids(header)))

    assert not passes("<|channel|>analysis") and not passes("<|channel|>a")
    assert passes("<|channel|>final<|message|>")
    assert passes("<|channel|>commentary to=functions")
    assert passes(" to=functions.f<|channel|>analysis")
    assert passes("<|channel|>analysis to=functions", tool_choice="required")


@pytest.mark.parametrize("max_tokens", [1, 2])
def test_where_no_header_fits_the_mask_is_still_not_empty(max_tokens):
    tokens = walk(Guard(TurnSpec(max_tokens=max_tokens)), seed=0, limit=max_tokens)
    assert tokens == ids("<|channel|>final")[:max_tokens]


@pytest.mark.parametrize(("reserve", "expected"), [(None, 32), (10, 10), (150, 150)])
def test_the_answer_gets_its_reserve(reserve, expected):
    spec = TurnSpec(max_tokens=200, answer_reserve=reserve)
    guard, thought = Guard(spec), 0
    assert all(map(guard.accept, THINK))
    while guard.accept(plain("so")[0]):
        thought += 1
    closing = ids("<|end|><|start|>assistant<|channel|>final<|message|>")
    assert all(map(guard.accept, closing))
    assert 200 - len(THINK) - thought - len(closing) == expected + 3  # 3 for an open character


def test_a_reserve_of_zero_turns_the_budget_off():
    spec = TurnSpec(max_tokens=20, answer_reserve=0)
    tokens = reason_for_ever(spec, plain("so"))
    assert parse(tokens).reasoning == "so" * 17 and Budget(spec).first_cut(tokens) is None


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_a_thinking_budget_bounds_the_reasoning(budget):
    spec = TurnSpec(thinking_budget=budget)
    tokens = reason_for_ever(spec, plain("so"), limit=40)
    turn = parse(tokens)
    assert (turn.reasoning or "") == "so" * budget and turn.content
    assert Budget(spec).first_cut(tokens) is not None


def test_a_thinking_budget_counts_all_asides_together():
    guard = Guard(TurnSpec(thinking_budget=3))
    first = "<|channel|>analysis<|message|>one two<|end|><|start|>assistant"
    assert all(map(guard.accept, ids(first + "<|channel|>analysis<|message|>three")))
    assert allowed(mask_of(guard)).tolist() == [judge.END]


def test_a_turn_that_fits_is_untouched_and_not_reported():
    spec = TurnSpec(TOOLS, max_tokens=64)
    tokens = ids(
        "<|channel|>analysis<|message|>Ask the tool.<|end|><|start|>assistant<|channel|>commentary"
        ' to=functions.get_weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>'
    )
    assert all(map(Guard(spec).accept, tokens)) and Budget(spec).first_cut(tokens) is None


@pytest.mark.parametrize("header", ["final", "commentary to=functions.get_weather"])
def test_an_answer_or_a_call_is_never_forced_to_close(header):
    guard = Guard(TurnSpec(TOOLS, max_tokens=30))
    assert all(map(guard.accept, ids(f'<|channel|>{header}<|message|>{{"a":"') + plain("so") * 40))


def test_prefilled_reasoning_is_closed_even_with_no_room_to_open_it():
    prompt = ids("<|start|>assistant<|channel|>analysis<|message|>Let me think")
    tokens = reason_for_ever(TurnSpec(max_tokens=10), plain("so"), prompt)
    assert tokens == ids("<|end|><|start|>assistant<|channel|>final<|message|>") + plain("so") * 4


def test_the_budget_rolls_back_with_draft_tokens():
    for seed in range(30):
        rng, spec = random.Random(seed), TurnSpec(TOOLS, max_tokens=40, thinking_budget=9)
        drafting, plain_guard = Guard(spec), Guard(spec)
        while not plain_guard.finished and rng.random() < 0.98:
            drafts = 0
            while drafts < 12 and drafting.accept(hostile_token(rng, mask_of(drafting))):
                drafts += 1
            drafting.rollback(drafts)
            assert (mask_of(drafting) == mask_of(plain_guard)).all()
            token = hostile_token(rng, mask_of(plain_guard))
            assert drafting.accept(token) and plain_guard.accept(token)
