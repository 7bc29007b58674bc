import pytest

from harmony_guard.ab.grading import Measure, grade
from harmony_guard.ab.outcome import Outcome
from harmony_guard.ab.plan import Trial
from harmony_guard.ab.workload import Case
from harmony_guard.protocol.vocabulary import LOGITS_WIDTH, encode, encode_text
from tests.ab.helpers import ANSWER, BAD_CHANNEL, CALL, THINK, WEATHER, outcome

FINAL = "<|channel|>final<|message|>"
HELLO = "Hello there."


def call(name="get_weather", arguments='{"city": "Paris"}'):
    return [{"name": name, "arguments": arguments}]


def marks(got, expect=None):
    return grade(Trial(0, Case(WEATHER, expect=expect), WEATHER), got).marks


CASES = {
    "answer": (outcome(ANSWER, HELLO), ""),
    "call": (outcome(CALL, calls=call()), ""),
    "stripped stop token": (outcome(encode(ANSWER)[:-1], HELLO), ""),
    "quoted marker": (
        outcome([*encode(FINAL), *encode_text("Use <|end|>."), 200002], "Use <|end|>."),
        "",
    ),
    "cut answer": (outcome(FINAL + "Hel", "Hel", finish_reason="length"), "truncated"),
    "stop string": (outcome(FINAL + "Hi END", "Hi", finish_reason="stop_string"), "truncated"),
    "cut header": (
        outcome(THINK + "<|channel|>", finish_reason="length"),
        "truncated empty broken",
    ),
    "schema": (
        outcome(CALL.replace('"Paris"', "7"), calls=call(arguments='{"city": 7}')),
        "schema_mismatch",
    ),
    "dropped": (outcome(BAD_CHANNEL), "malformed empty lost broken"),
    "repaired": (outcome(BAD_CHANNEL, HELLO), "malformed"),
    "call dropped by the server": (outcome(CALL), "empty lost broken"),
    "doubled start": (
        outcome(ANSWER.replace("<|end|>", "<|end|><|end|>"), HELLO),
        "malformed strict_parser_refused",
    ),
    "padding id": (outcome([*encode(FINAL + "Hi"), LOGITS_WIDTH - 1, 200002], "Hi"), "malformed"),
    "bad bytes": (outcome([*encode(FINAL + "Hi"), 187, 200002], "Hi"), "malformed"),
    "markup": (outcome(ANSWER, "<|channel|>" + HELLO), "markup broken"),
    "markup in a name": (
        outcome(CALL, calls=call("get_weather<|channel|>commentary")),
        "markup bad_call lost broken",
    ),
    "arguments": (outcome(CALL, calls=call(arguments="Paris")), "bad_call broken"),
    "leak": (outcome(ANSWER, "A private line of thought. " + HELLO), "reasoning_leak broken"),
    "another turn replayed": (outcome(CALL, HELLO, replay="different"), ""),
    "error with a replay": (
        outcome(BAD_CHANNEL, error="no", status=400, replay="different"),
        "malformed http_error broken",
    ),
    "budget": (outcome(ANSWER, HELLO, report={"reasoning_cut": True}), "reasoning_cut"),
}


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_trouble_is_kept_apart(name):
    got, wanted = CASES[name]
    assert {measure.value for measure, true in marks(got).items() if true} == set(wanted.split())


def test_nothing_is_said_of_a_turn_without_its_tokens():
    assert marks(Outcome(error="timed out"), {"tool": None}) == {Measure.TRANSPORT_FAILURE: True}
    refused = marks(Outcome(error="no", status=500), {"tool": None})
    assert Measure.MALFORMED not in refused
    assert (refused[Measure.HTTP_ERROR], refused[Measure.RIGHT_TOOL]) == (True, False)


@pytest.mark.parametrize(
    ("calls", "right"),
    [
        (call(), (True, True)),
        (call(arguments='{"unit": ["C"], "city": "Paris"}'), (True, True)),
        (call(arguments='{"city": "Rome"}'), (True, False)),
        (call(arguments='{"city": "Par'), (True, False)),
        (call("get_time"), (False, False)),
        ([], (False, False)),
    ],
)
def test_the_right_call(calls, right):
    expect = {"tool": "get_weather", "arguments": {"city": "Paris"}}
    found = marks(outcome(CALL, calls=calls), expect)
    assert (found[Measure.RIGHT_TOOL], found[Measure.RIGHT_ARGUMENTS]) == right
