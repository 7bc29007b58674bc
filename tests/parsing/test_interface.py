"""What callers pass in, and what they get back."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from harmony_guard import FaultError, SpecError, StreamParser, TurnSpec, parse, parse_with_retry
from harmony_guard.parsing import Closed, Delta, Opened, Part
from harmony_guard.parsing.tokens import spell, tokenize
from harmony_guard.protocol.forms import Channel
from harmony_guard.protocol.vocabulary import encode
from tests.parsing.reading import kinds

ANSWER = "<|channel|>final<|message|>Nine jars.<|return|>"
NO_ANSWER = "<|channel|>analysis<|message|>A secret.<|return|>"


@pytest.mark.parametrize("container", [tuple, iter, np.array, lambda ids: np.array(ids, np.int32)])
def test_ids_come_in_any_iterable(container):
    assert parse(container(encode(ANSWER))) == parse(ANSWER)


@pytest.mark.parametrize("arguments", [[b"abc"], [[1.5]], [["a"]], [None], [ANSWER, {"tools": []}]])
def test_the_wrong_type_is_refused(arguments):
    with pytest.raises(TypeError):
        parse(*arguments)


@pytest.mark.parametrize("body", ["G" * 50_000, " " * 50_000, "<|end|>" * 999, "Nine jars. " * 999])
def test_long_text_is_tokenised_in_blocks(body):
    tokens = tokenize(body)
    assert spell(tokens) == body
    assert tokens.count(200007) == body.count("<|end|>")


def test_blocks_leave_ordinary_text_with_its_usual_tokens():
    text = ANSWER.replace("Nine jars.", "Nine jars, 12345 lids.\n\n  " * 999)
    assert tokenize(text) == encode(text)


def test_a_lone_surrogate_in_text_is_invalid_utf8():
    turn = parse(ANSWER.replace(" ", "\udcf8"))
    assert (turn.content, kinds(turn)) == ("Nine\ufffdjars.", ["invalid_utf8"])


def test_strict_mode_blames_the_output_and_quotes_none_of_it():
    with pytest.raises(FaultError, match="wrong_closer at token 6") as raised:
        parse(NO_ANSWER, strict=True)
    assert not isinstance(raised.value, SpecError)
    assert pickle.loads(pickle.dumps(raised.value)).fault == raised.value.fault


def test_held_text_is_released_with_its_positions():
    parser = StreamParser()
    assert [type(event).__name__ for event in parser.feed(encode("<|message|>Nine jars"))] == [
        "Fault"
    ]
    assert parser.feed(encode("<|return|>")) == [
        Opened(Part.CONTENT, Channel.FINAL),
        Delta("Nine", 1),
        Delta(" jars", 2),
        Closed(parser.turn.messages[0]),
    ]


def test_a_prefill_is_fed_first():
    tokens = encode(ANSWER)
    for length in range(len(tokens)):
        parser = StreamParser()
        parser.feed(tokens[:length])
        events = parser.feed(tokens[length:]) + parser.finish()
        positions = [event.position for event in events if isinstance(event, Delta)]
        assert positions == list(range(max(length, 3), len(tokens) - 1))
        assert parser.turn == parse(ANSWER)


def test_a_finished_parser_takes_no_more():
    parser = StreamParser()
    assert len(parser.finish()) == 1
    assert parser.finish() == []
    with pytest.raises(RuntimeError, match="finished"):
        parser.feed([0])


@pytest.mark.parametrize(
    ("outputs", "usable"),
    [([ANSWER], True), ([NO_ANSWER, ANSWER], True), ([ANSWER[:-12], NO_ANSWER], False)],
)
def test_an_unusable_turn_is_retried_once(outputs, usable):
    calls = []

    def generate(**sampling):
        calls.append(sampling)
        return outputs[len(calls) - 1], None

    turn, discarded = parse_with_retry(generate)
    assert calls == [{}, {"temperature": 0.3, "top_p": 0.9}][: len(outputs)]
    assert (turn, turn.usable) == (parse(outputs[-1]), usable)
    assert discarded == (parse(outputs[0]) if len(outputs) > 1 else None)


def test_generate_must_give_a_finish_reason():
    with pytest.raises(TypeError, match="pair"):
        parse_with_retry(lambda: [200005, 17196])


def test_parsing_imports_nothing_heavy():
    script = f"import sys, harmony_guard; harmony_guard.parse({ANSWER!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "harmony_guard.parsing" in modules
    assert not {"torch", "xgrammar", "vllm", "jsonschema"}.intersection(modules)


@pytest.mark.parametrize(
    ("source", "reasoning"),
    [
        ("commentary<|message|>{wait<|end|><|start|>assistant<|channel|>final<|message|>", "{wait"),
        ("commentary<|message|>", None),
    ],
)
def test_beside_a_response_format_the_content_is_the_answer_alone(source, reasoning):
    spec = TurnSpec(response_format={"type": "json_object"})
    turn = parse(f"<|channel|>{source}{{}}<|return|>", spec)
    assert (turn.reasoning, turn.content, turn.faults) == (reasoning, "{}", [])
