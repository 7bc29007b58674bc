"""The guard's contract with its caller."""

import numpy as np
import pytest

from harmony_guard import Guard, SpecError, TurnSpec
from tests import judge
from tests.judge import ids
from tests.walks import allowed, mask_of

ANSWER = ids("<|channel|>final<|message|>Hi<|return|>")
USER = "<|start|>user<|message|>Hello<|end|>"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}


@pytest.mark.parametrize("width", [200019, 200064, 201088, 262144])
def test_a_mask_overwrites_a_row_of_any_width(width):
    guard = Guard()
    row = np.full(-(-width // 32), -1, np.int32)
    guard.fill_mask(row)
    assert allowed(row).tolist() == [judge.CHANNEL]


@pytest.mark.parametrize(
    "row", [np.zeros(100, np.int32), np.zeros(6284, np.int64), np.zeros((1, 6284), np.int32)]
)
def test_a_row_that_cannot_hold_a_mask_is_refused(row):
    with pytest.raises(ValueError, match="one row of int32"):
        Guard().fill_mask(row)


@pytest.mark.parametrize("token", [-1, 201088, 2**40, judge.END_OF_TEXT, judge.START])
def test_a_refused_token_changes_nothing(token):
    guard = Guard()
    assert all(map(guard.accept, np.array(ANSWER[:-1])))
    before = mask_of(guard)
    assert not guard.accept(token)
    assert (mask_of(guard) == before).all() and guard.accept(judge.RETURN)


def test_a_finished_turn_takes_nothing_until_it_is_rolled_back():
    guard = Guard()
    assert all(map(guard.accept, ANSWER)) and guard.finished
    assert allowed(mask_of(guard)).tolist() == [judge.RETURN]
    assert not guard.accept(judge.RETURN)
    guard.rollback(0)
    assert guard.finished
    guard.rollback(len(ANSWER))
    assert not guard.finished and all(map(guard.accept, ANSWER))


@pytest.mark.parametrize("count", [-1, 2])
def test_rolling_back_too_far_is_an_error(count):
    guard = Guard(prompt=ids(USER + "<|start|>assistant"))
    guard.accept(judge.CHANNEL)
    with pytest.raises(ValueError, match="1 have been accepted"):
        guard.rollback(count)


def test_a_prompt_is_continued_from_wherever_it_stops():
    spec = TurnSpec([{"name": "f", "parameters": CITY, "strict": True}])
    turn = ids(
        "<|start|>assistant<|channel|>analysis<|message|>🫙<|end|>"
        "<|start|>assistant to=functions.f<|channel|>commentary json"
        '<|message|>{"city":"Oslo"}<|call|>'
    )
    whole = Guard(spec, prompt=ids(USER))
    for cut, token in enumerate(turn):
        resumed = Guard(spec, prompt=ids(USER) + turn[:cut])
        assert (mask_of(resumed) == mask_of(whole)).all()
        assert all(map(resumed.accept, turn[cut:])) and resumed.finished
        assert whole.accept(token)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("Once upon a time", "not end in an assistant's turn"),
        ("<|start|>user<|message|>Hel", "not end in an assistant's turn"),
        (USER + "<|start|>assistant<|channel|>final<|message|>Hi<|end|>", "not end in an assis"),
        (USER + "<|start|>assistant<|channel|>notes", "grammar does not allow"),
    ],
)
def test_a_prompt_that_cannot_be_continued_is_refused(prompt, cause):
    with pytest.raises(SpecError, match=cause):
        Guard(prompt=ids(prompt))


@pytest.mark.parametrize("name", ["a b", "a\n", "a<|end|>", "a\u00a0b", "\udcf8", "x" * 257])
def test_a_name_that_a_header_cannot_hold_is_refused(name):
    with pytest.raises(SpecError, match="cannot hold the tool name"):
        Guard(TurnSpec([{"name": name}]))


@pytest.mark.parametrize(
    ("response_format", "good", "bad"),
    [
        ({"type": "json_object"}, '{"a": []}', "[]"),
        ({"type": "json_schema", "json_schema": {"schema": CITY}}, '{"city": "Oslo"}', "{}"),
        ({"type": "json_schema", "schema": {"type": "integer"}}, "42", "4.5"),
        ({"type": "regex", "regex": "[a-c]*"}, "abc", ""),
        ({"type": "choice", "choice": ["yes", "no"]}, "no", "maybe"),
        ({"type": "grammar", "grammar": 'root ::= "a" | "b" root'}, "bba", "bb"),
    ],
)
def test_a_response_format_constrains_only_the_answer(response_format, good, bad):
    spec = TurnSpec([{"name": "f"}], response_format=response_format)
    thought = "<|channel|>analysis<|message|>Free text.<|end|><|start|>assistant<|channel|>"
    for ending, is_allowed in [
        (f"final<|message|>{good}<|return|>", True),
        (f"final <|constrain|>json<|message|>{good}<|return|>", True),
        (f"final<|message|>{bad}<|return|>", False),
        ('commentary to=functions.f<|message|>{"x": 1}<|call|>', True),
    ]:
        assert all(map(Guard(spec).accept, ids(thought + ending))) == is_allowed, ending


def test_a_turn_has_a_limit_on_its_compile_time(monkeypatch):
    monkeypatch.setattr("harmony_guard.decoding.bodies.MAX_COMPILE_SECONDS", -1)
    with pytest.raises(SpecError, match=r"tool 'f'.*make fewer tools strict"):
        Guard(TurnSpec([{"name": "f", "parameters": {"not": CITY}, "strict": True}]))
