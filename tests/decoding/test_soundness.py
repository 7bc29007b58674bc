"""Whatever a sampler picks under the mask, the finished turn is well-formed."""

import random

import numpy as np
import pytest
import xgrammar as xgr

from harmony_guard import Guard, TurnSpec, parse
from harmony_guard.decoding import utf8
from harmony_guard.decoding.compiler import compiler
from harmony_guard.decoding.export import Export
from harmony_guard.decoding.json_object import MAX_NESTING
from harmony_guard.protocol import rows
from tests import judge
from tests.judge import ids, plain
from tests.walks import allowed, allows, hostile_token, mask_of, walk

FUNCTIONS = ("get", "get_weather", "get_weatherjson", "python", "a.b-c", "天气", 'q"\\')
BUILTINS = ("python", "browser", "functions_2")
TOOLS = [{"type": "function", "function": {"name": name}} for name in FUNCTIONS]
NAMED = {"type": "function", "function": {"name": "get"}}

# name: (the spec's arguments, what the judge is told)
CASES = {
    "chat": ({}, {}),
    "json answer": ({"response_format": {"type": "json_object"}}, {}),
    "auto": (
        {"tools": TOOLS, "builtin_tools": BUILTINS},
        {"functions": FUNCTIONS, "builtins": BUILTINS},
    ),
    "none": ({"tools": TOOLS, "builtin_tools": BUILTINS, "tool_choice": "none"}, {}),
    "required": (
        {"tools": TOOLS, "builtin_tools": ["browser"], "tool_choice": "required"},
        {"functions": FUNCTIONS, "builtins": ["browser"], "may_answer": False},
    ),
    "named": (
        {"tools": TOOLS, "builtin_tools": BUILTINS, "tool_choice": NAMED},
        {"functions": ["get"], "may_answer": False},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_hostile_walks_finish_well_formed(case):
    arguments, offered = CASES[case]
    spec = TurnSpec(**arguments)
    finished = 0
    for seed in range(500):
        guard = Guard(spec)
        tokens = walk(guard, seed)
        faults = {fault.kind for fault in parse(tokens, spec).faults}
        if guard.finished:
            finished += 1
            assert judge.verdict(tokens, **offered) is None, (seed, judge.raw(tokens))
        assert faults == (set() if guard.finished else {"truncated"}), (seed, judge.raw(tokens))
    assert finished > 400


def test_the_judge_fails_the_same_sampler_without_the_mask():
    for seed in range(200):
        rng, tokens = random.Random(seed), ids("<|channel|>final<|message|>")[: seed % 3]
        while not tokens or tokens[-1] not in (judge.RETURN, judge.CALL):
            tokens.append(hostile_token(rng))
        assert judge.verdict(tokens, FUNCTIONS, BUILTINS)


@pytest.mark.parametrize(
    "source",
    [
        "<|channel|>final<|message|><|return|>",
        "<|channel|>final<|message|>a<|reserved_200013|><|return|>",
        "<|channel|>notes<|message|>a<|return|>",
        "<|channel|>final<|channel|>final<|message|>a<|return|>",
        "<|channel|>analysis<|message|>a<|call|>",
        "<|channel|>commentary to=functions.other<|message|>{}<|call|>",
        "<|channel|>commentary to=functions.get<|message|>[]<|call|>",
        '<|channel|>commentary to=functions.get<|message|>{"a":NaN}<|call|>',
    ],
)
def test_the_judge_and_the_guard_refuse_near_misses(source):
    assert judge.verdict(ids(source), FUNCTIONS, BUILTINS)
    assert not all(map(Guard(TurnSpec(TOOLS)).accept, ids(source)))


def _pending_bytes(tokens):
    """The bytes of the character that `tokens` leave open, found without the guard's tables."""
    data = judge.raw(tokens[-4:])
    return next((data[-n:] for n in (1, 2, 3) if _is_open_character(data[-n:])), b"")


def _is_open_character(data):
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return error.start == 0 and error.reason == "unexpected end of data"
    return False


@pytest.mark.parametrize("case", CASES)
def test_masks_equal_the_whole_turn_grammar_but_for_invalid_utf8(case):
    spec = TurnSpec(**CASES[case][0])
    grammar = compiler().compile_grammar(Export(spec).ebnf())
    expected = rows.blank()
    for seed in range(25):
        tokens = walk(Guard(spec), seed, limit=120)
        guard, oracle = Guard(spec), xgr.GrammarMatcher(grammar)
        for position, token in enumerate(tokens):
            oracle.fill_next_token_bitmask(expected)
            pending = _pending_bytes(tokens[:position])
            valid = utf8.tables().valid[utf8.STATES.index(utf8.advance(b"", pending))]
            expected &= valid if pending else valid | rows.of(judge.MARKERS)
            assert not allowed(mask_of(guard) ^ expected).size, judge.raw(tokens[:position])
            assert guard.accept(token) and oracle.accept_token(token)


def test_no_token_reaches_across_either_end_of_a_function_name():
    """What lets `header_masks` look names up apart from the grammar."""
    texts = [judge.raw([token]) for token in range(199998)]
    assert not [text for text in texts if b"s." in text]
    before_a_space = [text.partition(b" ")[0] for text in texts if b" " in text]
    assert all(text.decode().isspace() for text in before_a_space if text)


@pytest.mark.parametrize("state", utf8.STATES)
def test_utf8_rows_equal_pythons_decoder(state):
    row = utf8.tables().valid[utf8.STATES.index(state)]
    for token in [*range(3000), *range(3000, 199998, 41)]:
        data = state + judge.raw([token])
        endings = (b"", b"\x80", b"\x80\x80", b"\xa0\x80", b"\x80\x80\x80", b"\x90\x80\x80")
        can_be_text = any(_decodes(data + ending) for ending in endings)
        assert allows(row, token) == can_be_text, data


def _decodes(data):
    return data.decode(errors="ignore").encode() == data


def _after(source, spec=None):
    guard = Guard(spec or TurnSpec(TOOLS))
    assert all(map(guard.accept, ids(source)))
    return guard


BYTE = {judge.raw([token])[0]: token for token in range(256)}
CALL = "<|channel|>commentary to=functions.get<|message|>"


@pytest.mark.parametrize("source", ["<|channel|>final<|message|>", CALL + '{"a":"'])
@pytest.mark.parametrize("data", [b"\x80", b"\xc0", b"\xed\xa0", b"\xe0\x80", b"\xf4\x90", b"\xff"])
def test_stricter_than_the_grammar_on_invalid_utf8(source, data):
    guard = _after(source)
    assert [guard.accept(BYTE[byte]) for byte in data] == [True] * (len(data) - 1) + [False]


def test_stricter_than_the_grammar_on_a_closer_inside_a_character():
    guard = _after("<|channel|>analysis<|message|>")
    assert guard.accept(BYTE[0xC3]) and not guard.accept(judge.END)
    assert guard.accept(BYTE[0xA9]) and guard.accept(judge.END)


def test_stricter_than_the_grammar_on_deep_nesting():
    guard, (bracket,), (close,) = _after(CALL + '{"a":'), plain("["), plain("]")
    depth = 1
    while guard.accept(bracket):
        depth += 1
    assert depth == MAX_NESTING
    assert all(map(guard.accept, [close] * (depth - 1) + ids("}<|call|>")))


def test_the_seventeenth_aside_is_refused_as_the_grammar_refuses_it():
    spec = TurnSpec(TOOLS)
    tokens = ids("<|channel|>analysis<|message|><|end|><|start|>assistant" * 16)
    oracle = xgr.GrammarMatcher(compiler().compile_grammar(Export(spec).ebnf()))
    guard, expected = Guard(spec), rows.blank()
    assert all(map(guard.accept, tokens)) and all(map(oracle.accept_token, tokens))
    for token in ids("<|channel|>analysis"):
        assert guard.accept(token) and oracle.accept_token(token)
        oracle.fill_next_token_bitmask(expected)
        assert np.array_equal(mask_of(guard), expected)
    assert not guard.accept(judge.MESSAGE)
