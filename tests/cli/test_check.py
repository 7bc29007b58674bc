import io
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harmony_guard.cli import main
from harmony_guard.cli.saved_output import read_saved
from harmony_guard.cli.saved_turn import Saved
from harmony_guard.protocol.vocabulary import encode

GOOD = (
    "<|channel|>analysis<|message|>Tally\nthe café's jars.<|end|>"
    "<|start|>assistant<|channel|>final<|message|>Nine jars.<|return|>"
)
BAD = GOOD.replace("final<|message|>", "final ")
IDS = encode(BAD)
CALL = "<|channel|>commentary to=functions.f<|message|>{}<|call|>"
NEEDS_A = {"required": ["a"]}
PROMPT = "<|start|>system<|message|>Be brief.<|end|><|start|>user<|message|>Jars?<|end|>"
PADDING = "<|endoftext|>" * 2
HISTORY = f"{PROMPT}<|start|>assistant{CALL}<|start|>functions.f to=assistant<|message|>9<|end|>"


@pytest.fixture
def check(tmp_path, capsys):
    def run(content, *options):
        path = tmp_path / "saved"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return main(["check", str(path), *options]), *capsys.readouterr()

    return run


def response(**choice):
    return {"id": "a", "choices": [{"index": 0, "finish_reason": "stop", **choice}]}


def events(chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n"


LAYOUTS = {
    "text": BAD,
    "blank lines": f"\n\n{BAD} \n\n",
    "windows": f"{BAD}\n".replace("\n", "\r\n").encode("utf-16"),
    "dividers": f"---\n{BAD}\n---\n",
    "prompt without markers": f"userJars?assistant{BAD}",
    "opening": f"<|start|>assistant{BAD}",
    "prompt": f"{PROMPT}<|start|>assistant{BAD}",
    "history": f"{HISTORY}<|start|>assistant{BAD}",
    "padded": f"{PADDING}{PROMPT}<|start|>assistant{BAD}{PADDING}",
    "padded ids": json.dumps(IDS + encode(PADDING)),
    "ids": json.dumps(IDS),
    "ids with a prompt": json.dumps(encode(f"{PROMPT}<|start|>assistant") + IDS),
    "ids with a prompt without markers": json.dumps(encode("userJars?assistant") + IDS),
    "indented ids": json.dumps(IDS, indent=2),
    "bare ids": "\n".join(map(str, IDS)),
    "numpy ids": f"[{' '.join(map(str, IDS[:9]))}\n {' '.join(map(str, IDS[9:]))}]",
    "numpy batch": f"[[{' '.join(map(str, IDS))}]]",
    "string": json.dumps(BAD),
    "record": json.dumps({"completion": BAD}) + "\n\n",
    "prompt and response": json.dumps({"prompt": "Jars?", "response": BAD}),
    "prompt in text": json.dumps({"text": "Jars?", "output": BAD}),
    "prompt in tokens": json.dumps(
        {"tokens": encode(f"{PROMPT}<|start|>assistant"), "output": BAD}
    ),
    "SGLang": json.dumps({"text": "analysisTally.assistantfinal Nine jars.", "output_ids": IDS}),
    "ids in output": json.dumps({"text": "Jars?", "output": IDS}),
    "answer in output": json.dumps({"text": BAD, "output": "Nine jars."}),
    "records in a list": json.dumps([{"token_ids": IDS}], indent=2),
    "chat": json.dumps(response(message={"content": None}, token_ids=IDS), indent=2),
    "completion": json.dumps(response(text=BAD.removesuffix("<|return|>"), token_ids=None)),
    "batch": json.dumps({"response": {"body": response(token_ids=IDS)}}),
    "stream": events(
        [*(response(token_ids=[token], finish_reason=None) for token in IDS[:-1]), response()]
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_result(check, layout):
    status, out, err = check(LAYOUTS[layout], "--json")
    [turn] = json.loads(out)["turns"]
    assert (status, err) == (1, "")
    assert [(fault["kind"], fault["position"]) for fault in turn["faults"]] == [
        ("missing_message_marker", IDS.index(200006))
    ]
    assert (turn["content"], turn["repaired"]) == ("Nine jars.", GOOD)


@pytest.mark.parametrize("write", [str, json.dumps, lambda text: " ".join(map(str, encode(text)))])
def test_turns_on_separate_lines_are_totalled(check, write):
    _, out, _ = check("\n".join(map(write, [BAD, GOOD, BAD])), "--json")
    assert json.loads(out)["totals"] == {
        "turns": 3,
        "with_faults": 2,
        "unreadable": 0,
        "faults": {"missing_message_marker": 2},
    }


def test_a_clean_turn_of_a_padded_batch_does_not_hide_the_next(check):
    content = "".join(f"{PADDING}{PROMPT}<|start|>assistant{t}{PADDING}\n" for t in (GOOD, BAD))
    totals = json.loads(check(content, "--json")[1])["totals"]
    assert (totals["turns"], totals["faults"]) == (2, {"missing_message_marker": 1})


@pytest.mark.parametrize(
    "prompt",
    [
        'systemYou are ChatGPT.\nReasoning: low.userIs {"text": 1} JSON?assistant',
        "userJars? assistant",
        "userJars?assistantfinalEight.userAgain?assistant",
        "userJars?assistant to=functions.fcommentary json{}"
        "functions.f to=assistantcommentary9assistant",
    ],
)
@pytest.mark.parametrize("write", [str, lambda text: json.dumps(encode(text))])
def test_a_prompt_without_markers_is_skipped(check, prompt, write):
    lines = (write(f"{prompt}analysisTally.assistantfinal{n}.") for n in ("Nine", "Ten"))
    text = "".join(f"{line}\n" for line in lines)
    found = json.loads(check(text, "--json")[1])
    turns = [(turn["reasoning"], turn["content"]) for turn in found["turns"]]
    assert turns == [("Tally.", "Nine."), ("Tally.", "Ten.")]
    assert found["totals"]["faults"] == {"markers_stripped": 2}


@pytest.mark.parametrize("divider", ["---", "\n* * *\n", "=" * 80, "=== Turn 2 ==="])
@pytest.mark.parametrize("remove", ["", r"<\|(return|call)\|>", r"<\|\w+\|>"])
def test_a_divider_is_part_of_no_turn(check, divider, remove):
    text = re.sub(remove, "", f"\n{divider}\n".join([GOOD, CALL, GOOD, ""]))
    found = json.loads(check(text, "--json", *["--stop-stripped"] * bool(remove))[1])
    assert [turn["content"] for turn in found["turns"]] == ["Nine jars.", None, "Nine jars."]
    assert set(found["totals"]["faults"]) <= {"markers_stripped"}


def test_an_answer_keeps_its_own_headings(check):
    text = "analysisTally.assistantfinalNine.\n## Step 2\n"
    [turn] = json.loads(check(text, "--json")[1])["turns"]
    assert turn["content"] == "Nine.\n## Step 2"


def test_other_text_after_a_stop_token_is_named(check):
    status, out, err = check(f"{GOOD}\n\nPrompt: Lids?\n{GOOD}")
    assert (status, out) == (2, "2 turns checked, 0 with faults, 1 unreadable\n")
    assert "line 4: this text stands between two turns" in err
    assert "trailing_output" in check(f"{GOOD}\nlids lids")[1]


def test_a_fault_is_shown_in_place_and_cannot_steer_the_terminal(check):
    status, out, _ = check("<|channel|>final<|message|>棚\x1b[2J\u202e<|call|>")
    assert status == 1
    assert out.splitlines()[1:] == [
        "  wrong_closer at token 9",
        r"    ...|channel|>final<|message|>棚\x1b[2J\u202e<|call|>",
        " " * 48 + "^",
        "    A message ends with the wrong token for its kind. It is kept as what its header says.",
        "  read as:",
        r"    content    棚\x1b[2J\u202e",
        "",
        "1 turn checked, 1 with faults",
        "      1  wrong_closer",
    ]


def test_standard_input(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(GOOD.encode("utf-8-sig"))))
    assert main(["check"]) == 0
    assert capsys.readouterr().out == "1 turn checked, 0 with faults\n"


def test_an_invented_user_turn_is_not_taken_for_a_prompt(check):
    invented = GOOD.replace("<|end|>", "<|end|><|start|>user<|message|>Go on.<|end|>")
    status, out, _ = check(f"{PROMPT}<|start|>assistant{invented}")
    assert status == 1
    assert "foreign_message" in out


def test_a_missing_stop_token_is_a_cut_unless_it_was_stripped(check):
    text = GOOD.removesuffix("<|return|>")
    assert "truncated" in check(text)[1]
    assert "truncated" in check(json.dumps(response(text=text, stop_reason="jars.")))[1]
    assert check(text, "--stop-stripped")[0] == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (" \n", "holds no model output"),
        ("café".encode("cp1252"), "not valid UTF-8"),
        ('{"completion": ', "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ('{"prompt": "Jars?"}', "expected model output"),
        ('{"token_ids": ["200005"]}', "unquoted"),
        ('"200005","17196"', "no Harmony markers"),
        ("[1, -2]", "item 1 is not a token id"),
        ("200005 17196\nthe end", "line 2: expected only token ids"),
        (f"ids: {IDS}", "no Harmony markers"),
        ("Dear diary,\nnine jars.", "no Harmony markers"),
        (f'id,completion\n1,"{GOOD}"', "other columns"),
        (f"output\n{CALL}", "other columns"),
        ("id;text\n1;analysisTally.assistantfinalNine.", "other columns"),
        (f'"Run (n)";"Raw turn"\n1;"{GOOD}"', "other columns"),
        (f'"id","turn"\n"1",{json.dumps(GOOD)}', "other columns"),
        ("Run,The turn\n1,analysisTally.assistantfinalNine.", "other columns"),
        (f"1\t{CALL}\n2\t{CALL}", "other columns"),
        (f"1\t{CALL}", "other columns"),
        ("First run\nanalysisTally.assistantfinalNine.", "labels"),
        ("systemYou are ChatGPT.userJars?assistant\n", "only a prompt"),
        (f"{CALL},stop\n{CALL},stop", "other columns"),
        ("1,analysisA.assistantfinalB.\n2,analysisC.assistantfinalD.", "other columns"),
        ("Output: analysisTally.assistantfinalNine.", "labels"),
        (f"INFO generated: {CALL}", "labels"),
        (f"turns:\n  - {CALL}", "labels"),
        (f"{PROMPT}<|start|>assistant", "only a prompt"),
        (json.dumps({"text": f"{PROMPT}<|start|>assistant"}), "only a prompt"),
        (json.dumps({"text": "Jars?", "output": None}), "expected model output"),
        (json.dumps({"text": "Jars?", "generation": BAD}), "in one of the fields"),
        (json.dumps({"response": "Nine jars.", "ids": IDS}), "in one of the fields"),
        (json.dumps({"output": {"0": GOOD, "1": BAD}}), "in one of the fields"),
        (f"# turn 1\n{GOOD}", "labels"),
        (f"```json\n{json.dumps([GOOD], indent=2)}\n```", "line 1: not valid JSON"),
        ("{\\rtf1\\ansi " + GOOD + "}", "not valid JSON"),
        (json.dumps(response(message={"content": "Nine jars."})), "return_token_ids"),
        (json.dumps(response(text="Nine jars.")), "return_token_ids"),
        ('{"error": {"message": "no"}}', "an error from the server"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_unreadable_input_names_the_cause(check, content, cause):
    status, out, err = check(content)
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("field", ["text", "token_ids"])
def test_a_line_that_is_cut_at_either_end_does_not_hide_the_others(tmp_path, place, field):
    good = json.dumps({field: GOOD if field == "text" else encode(GOOD), "more": [{"n": 1}]})
    for at in range(1, len(good)):
        for cut in (good[:at], good[at:]):
            lines = [good, good]
            lines.insert(place, cut)
            (tmp_path / "saved.jsonl").write_text("\n".join(lines))
            found = list(read_saved(str(tmp_path / "saved.jsonl")))
            assert [each.line for each in found if isinstance(each, Saved)] == [2 - place, 3], cut
            assert len(found) == 3, cut


@pytest.mark.parametrize("write", [str, lambda text: " ".join(map(str, encode(text)))])
def test_turns_without_stop_tokens_are_told_apart(check, write):
    first = " to=functions.f<|channel|>commentary<|message|>{}"
    turns = [GOOD, CALL, first, GOOD + "<|end|>", GOOD, f"{PROMPT}<|start|>assistant{GOOD}", first]
    lines = [write(re.sub(r"<\|(return|call)\|>", "", turn)) for turn in turns]
    assert check("\n".join(lines), "--stop-stripped") == (0, "7 turns checked, 0 with faults\n", "")


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (textwrap.fill(" ".join(map(str, encode(GOOD)[:-1])), 20), None),
        (GOOD.replace("<|end|>", "\n").removesuffix("<|return|>"), "missing_closer"),
        ('{"a":1}<|return|>', "missing_message_marker"),
        (f"Sure - {CALL}", "bad_header"),
        (CALL + "}", "trailing_output"),
    ],
)
def test_one_odd_turn_is_neither_split_nor_refused(check, content, fault):
    [turn] = json.loads(check(content, "--json", "--stop-stripped")[1])["turns"]
    assert [each["kind"] for each in turn["faults"]] == [fault] * bool(fault)


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (json.dumps([{"text": GOOD}] * 2, indent=2), [2, 5]),
        ("\n".join(map(json.dumps, ["Nine jars.", GOOD])), [1, 2]),
        (f'{{"text": \n{json.dumps({"text": GOOD})}\n{{"text": ', [2]),
    ],
)
def test_each_record_is_found_at_its_line(check, content, lines):
    assert [turn["line"] for turn in json.loads(check(content, "--json")[1])["turns"]] == lines


def test_text_without_markers_is_read_a_turn_a_line(check):
    lines = ["analysisTally\nthem.assistantfinalNine\njars.", "analysisAgain.assistantfinalTen."]
    lines += ["assistantcommentary to=functions.f json{}", "finalNone.", "  ", ""]
    status, out, _ = check("\n".join(lines), "--json")
    found = json.loads(out)
    assert [turn["content"] for turn in found["turns"]] == ["Nine\njars.", "Ten.", None, "None."]
    assert (status, found["totals"]["faults"]) == (1, {"markers_stripped": 4})


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("name", ["check", "doctor"])
def test_a_full_disk_is_not_a_fault(name):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "harmony_guard", name]
        done = subprocess.run(command, input=BAD, stdout=full, stderr=subprocess.PIPE, text=True)
    message = f"harmony-guard {name}: cannot write the output: No space left on device\n"
    assert (done.returncode, done.stderr) == (2, message)


def test_a_crash_is_not_a_fault(check, monkeypatch):
    monkeypatch.setattr("harmony_guard.cli.check.parse_served", None)
    assert check(BAD)[0] == 2


@pytest.mark.parametrize(
    ("tools", "status", "shown"),
    [
        ([{"type": "function", "function": {"name": "f"}}], 0, "0 with faults"),
        ({"name": "g"}, 1, "unknown_function"),
        ({"result": {"tools": [{"name": "f", "inputSchema": NEEDS_A}]}}, 1, "schema_mismatch"),
        ([{"name": "f", "input_schema": NEEDS_A}], 1, "schema_mismatch"),
        ({"messages": [], "functions": [{"name": "f"}]}, 0, "0 with faults"),
        ({"custom_id": "1", "body": {"tools": [{"name": "f"}]}}, 0, "0 with faults"),
        ({"messages": []}, 1, "unoffered_tool"),
        ({"tools": [{"name": "f"}], "tool_choice": "none"}, 1, "tool_choice_ignored"),
        ({"input": "Hi", "tools": [{"type": "function", "name": "f"}]}, 0, "0 with faults"),
        ({"tools": [{"name": "f"}], "tool_choice": {"type": "any"}}, 0, "0 with faults"),
        ({"tools": [{"name": "f"}], "tool_choice": {"type": "none"}}, 1, "tool_choice_ignored"),
        ([{"type": "custom", "name": "f", "input_schema": NEEDS_A}], 1, "schema_mismatch"),
        ([{"name": "f"}, {"name": "f"}], 0, "0 with faults"),
        ({"tools": [{"name": "f"}], "tool_choice": {"type": "tool", "name": "g"}}, 2, "names 'g'"),
        ({"tools": 7}, 2, "`tools` must be a list"),
        ({"f": {}}, 2, "expected a list of tools"),
    ],
)
def test_tools_file(check, tmp_path, tools, status, shown):
    (tmp_path / "tools").write_text(json.dumps(tools), encoding="utf-16")
    result, out, err = check(CALL, "--tools", str(tmp_path / "tools"))
    assert result == status
    assert shown in out + err
