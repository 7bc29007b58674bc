"""Reasoning that loops is closed, and reasoning that only repeats itself is not."""

import random
from itertools import cycle, islice

import pytest

from harmony_guard import Guard, TurnSpec, parse
from harmony_guard.decoding.budget import Budget
from harmony_guard.decoding.fail_open import FailOpenGuard
from harmony_guard.protocol import loops
from tests import judge
from tests.data import load
from tests.judge import ids, plain
from tests.walks import allowed, mask_of

OPENING = ids("<|channel|>analysis<|message|>")
SPEC = TurnSpec([{"name": "f"}], max_tokens=15_000)


def words(count, seed=0):
    rng = random.Random(seed)
    return [
        rng.choice(plain(" one two three four five six seven eight nine")) for _ in range(count)
    ]


def dots(count):
    rng = random.Random(0)
    pieces = (rng.choice([".", "...", "…", " ", "\n\n", "\u00a0", " …"]) for _ in range(9 * count))
    return plain("".join(pieces))[:count]


LOOPS = {f"period {n}": list(islice(cycle(words(n)), 3000)) for n in (1, 2, 7, 100, 640)} | {
    "split characters": plain("🫙" * 1500),
    "dots": dots(3000),
}


def taken(guard, tokens):
    return next((count for count, token in enumerate(tokens) if not guard.accept(token)), None)


@pytest.mark.parametrize("lead", [0, 1, 700, 5003])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_closed_within_2000_tokens_and_only_an_ending_follows(name, lead):
    guard, turn = Guard(SPEC), OPENING + words(lead, seed=1) + LOOPS[name]
    count = taken(guard, turn)
    assert 1900 < count - len(OPENING) - lead < 2000
    assert allowed(mask_of(guard)).tolist() == [judge.END]
    turn = turn[:count] + ids("<|end|><|start|>assistant<|channel|>")
    assert taken(guard, turn[count:]) is None and not guard.accept(plain("analysis")[0])
    assert taken(guard, ids("final<|message|>No.<|return|>")) is None
    assert Budget(SPEC).first_cut(turn) == ("loop", count)


@pytest.mark.parametrize("name", ["period 7", "dots"])
def test_with_more_room_a_cycle_may_run_for_an_eighth_of_it(name):
    spec, turn = TurnSpec(max_tokens=23_000), OPENING + LOOPS[name]
    count = taken(Guard(spec), turn)
    assert 0 <= count - len(OPENING) - 23_000 // 8 < loops.STRIDE
    assert Budget(spec).first_cut([*turn[:count], judge.END]) == ("loop", count)
    assert Budget(spec).first_cut([*turn[:2500], judge.END]) is None


@pytest.mark.parametrize("spec", [TurnSpec(), TurnSpec(max_tokens=100_000, answer_reserve=0)])
def test_without_the_budget_a_loop_runs_on(spec):
    assert taken(Guard(spec), OPENING + LOOPS["period 7"]) is None


@pytest.mark.parametrize(
    "text",
    [
        ("0 " * 29 + "0\n") * 30,
        (". " * 39 + ".\n") * 40,
        "".join(f"| {n} | 0 | 0 | 0 | none |\n" for n in range(500)),
        " + ".join(["1"] * 500) + " = 500",
        " + ".join(map(str, range(2000))),
        ("Try again. " * 400 + "That fails too. ") + ("Try again. " * 400 + "So it is false."),
    ],
    ids=["zeros", "maze", "table", "ones", "sum", "two runs"],
)
def test_honest_repetition_is_left_alone(text):
    assert taken(Guard(SPEC), OPENING + plain(text)) is None


def test_no_recorded_turn_comes_near_a_loop(monkeypatch):
    monkeypatch.setattr(loops, "LEAST_SPAN", loops.LEAST_SPAN // 2)
    for turn in load("recorded_turns"):
        tokens = [token for token in judge.recorded_tokens(turn) if token < judge.END_OF_TEXT - 1]
        assert loops.first_loop(tokens) is None


def test_drafts_roll_back_and_unchecked_runs_end_at_the_same_token():
    turn = OPENING + words(3000) + LOOPS["period 7"]
    expected, rng = taken(Guard(SPEC), turn), random.Random(0)

    guard, length = Guard(SPEC), 0
    while guard.accept(turn[length]):
        length += 1
        drafts = rng.choice([turn[length : length + 3], plain(" other words")])
        count = taken(guard, drafts)
        guard.rollback(len(drafts) if count is None else count)
    assert length == expected
    guard.rollback(1)
    assert taken(guard, plain(" something new at last")) is None

    guard, unchecked = FailOpenGuard(Guard(SPEC), pytest.fail), 0
    while guard.advance(turn[guard.length :][:1]):
        if guard.runs_free(128):
            guard.skip(turn[guard.length :][:128])
            unchecked += 128
    assert guard.length == expected and unchecked > 3000


@pytest.mark.parametrize(
    ("header", "ending"),
    [
        ("final<|message|>", "<|return|>"),
        ('commentary to=functions.f<|message|>{"a":"', '"}<|call|>'),
    ],
)
def test_a_loop_in_an_answer_or_in_arguments_is_only_reported(header, ending):
    turn = ids("<|channel|>" + header) + LOOPS["period 7"] + ids(ending)
    assert taken(Guard(SPEC), turn) is None
    assert [fault.kind for fault in parse(turn, SPEC).faults] == ["loop"] and parse(turn).usable
