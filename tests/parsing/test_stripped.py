"""Turns whose markers were removed."""

import re

import pytest

from harmony_guard import parse
from harmony_guard.parsing.stripped import find_messages
from harmony_guard.parsing.tokens import spell
from tests.parsing.reading import fields, kinds, offering, read
from tests.parsing.test_properties import turns

NAMES = ["count_jars", "run_code", "geojson", "run_analysis", "Current Search"]
SPEC = offering(*NAMES, builtins=["python", "browser"])
CALL = 'assistantcommentary to=functions.count_jars json{"a":1}'


def test_every_header_form_reads_the_same_without_its_markers():
    for tokens in turns([*(f"functions.{name}" for name in NAMES), "browser.search"]):
        text = re.sub(r"<\|\w+\|>", "", spell(tokens))
        if re.search(r"(?i:json)Nine|(JSON|code)\{", text):
            continue  # An answer with a content type is JSON, and a glued one is `json`.
        turn = read(text, SPEC, "stop")
        assert (fields(turn), kinds(turn)) == (fields(parse(tokens, SPEC)), ["markers_stripped"])


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("finalNine.", None, "Nine."),
        ("assistantfinalnine", None, "nine"),
        ("analysiswe tally", "we tally", None),
        ("Tally.assistantfinalNine.", "Tally.", "Nine."),
        ("assistantanalysisTally.\nassistantfinalNine.<|return|>", "Tally.\n", "Nine."),
        ("analysis Tally. assistantfinal Nine.", " Tally. ", " Nine."),
        ('analysisSay "9"assistantfinal"9"', 'Say "9"', '"9"'),
        ("analysisTally.assistantfinal json[9]", "Tally.", "[9]"),
        ("analysisA.assistantfinal JSON 5 is newer.", "A.", " JSON 5 is newer."),
        ('analysisA.assistantfinal json "keys" are text.', "A.", ' json "keys" are text.'),
        ('analysisA.assistantfinal json{"cut":"sho', "A.", '{"cut":"sho'),
        ("analysisA.assistantfinalB.assistantfinalNine.", "A.\nB.", "Nine."),
        ("analysisUse assistantfinal now.assistantfinalNine.", "Use assistantfinal now.", "Nine."),
        (f"analysisNot {CALL}.assistantfinalNine.", f"Not {CALL}.", "Nine."),
        ("analysisA.assistantfinalSplit at 'assistantfinal'.", "A.", "Split at 'assistantfinal'."),
        ("analysisUse `x`assistantfinalNine.", "Use `x`", "Nine."),
        ("analysis```py\nx\n```assistantfinalNine.", "```py\nx\n```", "Nine."),
        ("analysis`assistantfinal` ends it.", "`assistantfinal` ends it.", None),
        ("analysisA ` and `assistantfinal`.", "A ` and `assistantfinal`.", None),
        ("userHi\nassistantanalysisTally.assistantfinalNine.", "Tally.", "Nine."),
    ],
)
def test_reasoning_and_answer_are_told_apart(text, reasoning, content):
    turn = read(text, SPEC, "stop")
    assert fields(turn) == {"reasoning": reasoning, "content": content, "tool_calls": []}
    assert kinds(turn)[0] == "markers_stripped"


@pytest.mark.parametrize("spec", [SPEC, None])
@pytest.mark.parametrize(
    ("text", "name", "arguments", "trailing"),
    [
        (CALL, "count_jars", '{"a":1}', False),
        (CALL.removeprefix("assistant"), "count_jars", '{"a":1}', False),
        (CALL.replace(" json", "json"), "count_jars", '{"a":1}', False),
        (" to=functions.count_jarscommentary json{}", "count_jars", "{}", False),
        (
            CALL.replace("1", '"x.assistantfinalY"'),
            "count_jars",
            '{"a":"x.assistantfinalY"}',
            False,
        ),
        ("analysisA.assistantanalysis to=python codeprint({9})", "python", "print({9})", False),
        ("analysisA.assistant to=pythonanalysisprint(9)", "python", "print(9)", False),
        (CALL + CALL, "count_jars", '{"a":1}', True),
        (
            CALL + "functions.count_jars to=assistantcommentary9assistantfinalNine.",
            *("count_jars", '{"a":1}', True),
        ),
    ],
)
def test_the_first_call_ends_the_turn(spec, text, name, arguments, trailing):
    turn = read(text, spec, "stop")
    assert fields(turn)["tool_calls"] == [{"name": name, "arguments": arguments}]
    assert (turn.content, kinds(turn)) == (
        None,
        ["markers_stripped", *["trailing_output"] * trailing],
    )


def test_no_cut_shows_reasoning_or_completes_a_call():
    text = f"analysisTally.{CALL}"
    for length in range(len(text)):
        turn = read(text[:length], SPEC)
        assert turn.content is None
        assert not any(call.complete or call.name != "count_jars" for call in turn.tool_calls)


@pytest.mark.parametrize("body", [f"analysisTally.{CALL}", "analysisTally.assistantfinalNine."])
def test_the_same_words_in_a_body_are_text(body):
    turn = read(f"<|channel|>final<|message|>{body}<|return|>", SPEC)
    assert (turn.content, turn.faults) == (body, [])


@pytest.mark.parametrize("text", ["finally, nine.", "Split at assistantfinal to get it."])
def test_a_plain_answer_is_not_divided(text):
    turn = read(text, SPEC, "stop")
    assert (turn.content, kinds(turn)) == (text, ["missing_message_marker"])


def test_backticks_are_counted_once():
    class Text(str):
        scanned = 0

        def count(self, part, start, end):
            self.scanned += end - start
            return super().count(part, start, end)

    text = Text("analysis" + "`x`assistantanalysis" * 200)
    assert len(find_messages(text, None)) == 201
    assert text.scanned <= len(text)
