"""Rules that hold for every header form, however it is cut or damaged."""

import random
from itertools import product

import pytest
from openai_harmony import Role

from harmony_guard import FaultClass, parse
from harmony_guard.parsing import Delta, StreamParser
from harmony_guard.protocol.forms import CLOSERS, FORMS, RECIPIENT, Kind, fits_header, split_markers
from harmony_guard.protocol.vocabulary import (
    END_OF_TEXT,
    Marker,
    encode,
    encode_text,
    encoding,
    ordinary_tokens,
)
from tests.parsing.reading import FIELD_CASES, case_input, fields, kinds, offering, read

SPEC = offering("count_jars", "数える{x", builtins=["python", "browser"])
SECRETS = ("zebra", "quartz", "violin")
THOUGHT = encode(
    "<|channel|>analysis<|message|>zebra final quartz 🫙 violin<|end|><|start|>assistant"
)
BODIES = {Kind.ASIDE: "One moment.", Kind.ANSWER: "Nine 🫙 jars", Kind.CALL: '{"shelf":"棚🫙"}'}
NOISE = [
    *Marker,
    END_OF_TEXT,
    200013,
    *(
        encode_text(word)[0]
        for word in ["assistant", "user", "final", "comment", "analysis", " to"]
    ),
    *(encode_text(word)[0] for word in ["json", "?", " ", "🫙"]),
]


def turns(recipients, tokenize=encode_text):
    """A well-formed turn for each way to write a header."""
    for form in FORMS:
        choices = [
            recipients if slot is RECIPIENT else [slot] if isinstance(slot, str) else slot.options
            for slot in form.slots
        ]
        for header in map("".join, product(*choices)):
            tokens = list(THOUGHT)
            for piece in split_markers(header):
                tokens += [piece] if isinstance(piece, Marker) else tokenize(piece)
            tokens += [Marker.MESSAGE, *tokenize(BODIES[form.kind]), CLOSERS[form.kind]]
            if form.kind is Kind.ASIDE:
                tokens += encode("<|start|>assistant<|channel|>final<|message|>Nine<|return|>")
            yield tokens


def mutations(tokens):
    for at, token in enumerate(tokens):
        before, after = tokens[:at], tokens[at + 1 :]
        yield before + after
        yield [*before, token, token, *after]
        yield [*before, *after[:1], token, *after[1:]]
        for noise in NOISE:
            yield [*before, noise, token, *after]


def assert_private(turn):
    shown = turn.content or ""
    assert "<|" not in shown
    assert not any(secret in shown for secret in SECRETS)


def test_well_formed_turns_have_no_fault_and_read_as_the_harmony_library_reads_them():
    for tokens in turns(["functions.count_jars", "python", "browser.search"]):
        turn = read(tokens, SPEC)
        assert turn.faults == []
        assert parse(tokens) == turn == parse(tokens[:-1], SPEC, finish_reason="stop")
        expected = encoding().parse_messages_from_completion_tokens(tokens, Role.ASSISTANT)
        for ours, theirs in zip(turn.messages, expected, strict=True):
            assert (ours.channel, ours.text) == (theirs.channel, theirs.content[0].text)
            # The library takes an answer's content type for a recipient.
            assert ours.recipient == theirs.recipient or ours.kind is Kind.ANSWER


def test_well_formed_bodies_stream_without_delay():
    for tokens in turns(["functions.count_jars"]):
        parser, in_body = StreamParser(SPEC), False
        for position, token in enumerate(tokens):
            in_body = in_body and token not in CLOSERS.values()
            deltas = [event for event in parser.feed([token]) if isinstance(event, Delta)]
            assert [delta.position for delta in deltas] == [position] * in_body
            in_body = in_body or token == Marker.MESSAGE


def test_a_cut_at_any_byte_is_only_a_truncation():
    token_of = {data: token for token, data in enumerate(ordinary_tokens()[:256])}

    def bytewise(text):
        return [token_of[bytes([byte])] for byte in text.encode()]

    for tokens in turns(["functions.数える{x", "browser.search"], bytewise):
        whole = parse(tokens, SPEC)
        assert whole.faults == []
        for length in range(len(tokens)):
            turn = parse(tokens[:length], SPEC, finish_reason="length")
            assert kinds(turn) == ["truncated"]
            assert (whole.content or "").startswith(turn.content or "")
            assert not any(call.complete for call in turn.tool_calls)


def test_no_single_mutation_leaks_reasoning_or_invents_a_call():
    generator = random.Random(0)
    for original in turns(["functions.count_jars"]):
        called = bool(parse(original).tool_calls)
        for tokens in mutations(original):
            # Reading in every way is slow, so a sample stands for the rest.
            turn = (read if generator.random() < 0.1 else parse)(tokens, SPEC)
            assert_private(turn)
            assert len(turn.tool_calls) <= called
            assert turn.usable or turn.faults


@pytest.mark.parametrize("seed", range(4))
def test_any_tokens_can_be_read_and_rendered(seed):
    generator = random.Random(seed)
    phrases = [[token] for token in [*NOISE, -1, 2**70]]
    phrases += [THOUGHT, *map(encode, [" to=python", "<|channel|>final<|message|>", "{}", "a b"])]
    for _ in range(1500):
        tokens = [
            t for phrase in generator.choices(phrases, k=generator.randrange(14)) for t in phrase
        ]
        turn = read(tokens, generator.choice([SPEC, None]), generator.choice(["stop", None]))
        assert "<|" not in (turn.content or "")
        if turn.usable and len(turn.tool_calls) < 2:
            assert parse(turn.render()).faults == []


@pytest.mark.parametrize("case", FIELD_CASES, ids=lambda case: case["id"])
def test_a_repaired_turn_renders_to_well_formed_harmony(case):
    tokens, spec, finish_reason = case_input(case)
    turn = parse(tokens, spec, finish_reason=finish_reason)
    rendered = turn.render()
    again = parse(rendered, spec)
    assert again.render() == rendered
    if all(call.complete for call in turn.tool_calls):
        assert fields(again) == fields(turn)
    if turn.usable and all(map(fits_header, spec.functions)):
        encoding().parse_messages_from_completion_tokens(rendered, Role.ASSISTANT)
        assert [f for f in again.faults if f.kind.fault_class is FaultClass.FORMAT] == []
