"""Every well-formed turn that gpt-oss writes passes untouched."""

import itertools
import json
import random
from functools import cache

import pytest

from harmony_guard import Guard, TurnSpec
from tests import data, judge
from tests.judge import ids

OFFERED = {"gpt-oss-120b": ["python"], "gpt-oss-20b": ["repo_browser", "container"]}


def passes(spec, tokens):
    guard = Guard(spec)
    return all(map(guard.accept, tokens)) and guard.finished


@cache
def _vocabulary():
    return {judge.raw([token]): token for token in range(199998)}


def retokenised(tokens, rng):
    """The same bytes and markers, cut into tokens at random."""
    result = []
    for special, run in itertools.groupby(tokens, lambda token: token >= 199998):
        if special:
            result += run
            continue
        text, at = judge.raw(list(run)), 0
        while at < len(text):
            piece = text[at : at + rng.choice((1, 2, 3, 5, 9))]
            while piece not in _vocabulary():
                piece = piece[:-1]
            result.append(_vocabulary()[piece])
            at += len(piece)
    return result


def test_recorded_turns_pass_in_any_tokenisation_unless_they_are_malformed():
    rng, stopped = random.Random(0), 0
    for turn in data.load("recorded_turns"):
        builtins = OFFERED[turn["model"]]
        tokens = judge.recorded_tokens(turn)
        malformed = turn["stop"] != "cut" and judge.verdict(tokens, builtins=builtins) is not None
        stopped += malformed
        for variant in (tokens, retokenised(tokens, rng)):
            guard = Guard(TurnSpec(builtin_tools=builtins))
            assert all(map(guard.accept, variant)) != malformed, turn["source"]
            assert guard.finished == (turn["stop"] != "cut" and not malformed)
    assert stopped == 7


@pytest.mark.parametrize("channel", ["analysis", "commentary"])
@pytest.mark.parametrize("recipient", ["functions.get", "python", "browser.search"])
def test_every_call_header_passes(channel, recipient):
    spec, rng = TurnSpec([{"name": "get"}], ["python", "browser"]), random.Random(0)
    leads, names = (" ", "<|constrain|>", " <|constrain|>"), ("json", "JSON", "code")
    for content_type in ["", *map("".join, itertools.product(leads, names))]:
        for header in (
            f"<|channel|>{channel} to={recipient}",
            f" to={recipient}<|channel|>{channel}",
        ):
            tokens = ids(f"{header}{content_type}<|message|>{{}}<|call|>")
            assert judge.verdict(tokens, ["get"], ["python", "browser"]) is None
            assert passes(spec, tokens) and passes(spec, retokenised(tokens, rng))


def call(name, arguments):
    header = ids(f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>")
    return [*header, *judge.plain(arguments), judge.CALL]


def test_a_tool_that_is_not_strict_takes_every_real_call_in_any_key_order():
    count = 0
    for tool in data.load("tool_schemas"):
        spec = TurnSpec([{"name": tool["name"], "parameters": tool["parameters"]}])
        for arguments in tool.get("valid_arguments", ()):
            count += 1
            backwards = dict(reversed(arguments.items()))
            for text in (
                json.dumps(arguments),
                json.dumps(backwards, indent=4, ensure_ascii=False),
            ):
                assert passes(spec, call(tool["name"], text)), text
    assert count == 989


@pytest.mark.parametrize("schema", [{"$ref": "http://localhost/x"}, {"not": {}}, 7, "text"])
def test_the_schema_of_a_tool_that_is_not_strict_is_never_refused(schema):
    assert passes(TurnSpec([{"name": "f", "parameters": schema}]), call("f", '{"a": 1}'))


def test_arguments_hold_any_text_and_spelled_markers():
    arguments = json.dumps(
        {"<|end|>": '<|call|> \x7f 🫙 \\ " \0', "n": -1.5e-7}, ensure_ascii=False
    )
    assert passes(TurnSpec([{"name": "f"}]), call("f", arguments))


def test_whitespace_fits_pretty_printing_but_is_bounded():
    value = 1
    for _ in range(15):
        value = {"a": value}
    spec = TurnSpec([{"name": "f"}])
    assert passes(spec, call("f", json.dumps(value, indent=4) + "\n"))
    assert passes(spec, call("f", "{" + " " * 64 + "}"))
    assert not passes(spec, call("f", "{" + " " * 65 + "}"))
