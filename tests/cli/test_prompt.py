import json
import subprocess
import sys

import pytest

from harmony_guard.cli import main
from harmony_guard.serving.capture_format import Captured
from tests.prompting.cases import CASES, HELLO, shown


@pytest.fixture
def run(tmp_path, capsys):
    def run(content, *flags, encoding="utf-8"):
        path = tmp_path / "request.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return main(["prompt", str(path), *flags]), *capsys.readouterr()

    return run


def test_it_shows_the_prompt_each_fault_and_what_the_fix_changed(run):
    status, printed, _ = run(json.dumps(CASES["ref-defs-1"]["body"], indent=2), encoding="utf-16")
    assert status == 0 and printed.startswith("<|start|>system<|message|>")
    assert "hidden_schema (fixed)" in printed and "\n-to: any,\n+to: {\n" in printed
    _, printed, _ = run(CASES["ref-defs-1"]["body"], "--stock")
    assert "hidden_schema (not fixed)" in printed and "street_line" not in printed


def test_each_request_of_a_file_is_read_by_its_path_or_its_look(run):
    begun = {"messages": [HELLO, {"role": "assistant", "content": "It is"}]}
    captured = Captured("", "id", "/v1/messages", 0, begun, [], {"faults": []}).to_line().decode()
    lines = [json.dumps(each["body"]) for each in CASES.values()]
    status, printed, _ = run("\n".join([*lines, captured]), "--json")
    *found, last = map(json.loads, printed.splitlines())
    expected = [shown(each["path"], each["body"]).tokens for each in CASES.values()]
    assert status == 0 and [each["token_ids"] for each in found] == expected
    assert last["faults"] == [{"kind": "ignored_prefill", "fixed": True}]


def test_a_capture_shows_the_built_in_tools_that_its_turn_had(run):
    spec = {"builtin_tools": ["python"]}
    turn = Captured(
        "", "id", "/v1/chat/completions", 0, {"messages": [HELLO]}, [], {"faults": []}, spec
    )
    assert "## python" in run(turn.to_line().decode())[1]


def test_a_long_listing_ends_with_totals_by_kind(run):
    faulty = CASES["ref-defs-1"]["body"]
    _, printed, _ = run([faulty, {"messages": [HELLO]}, faulty | {"reasoning_effort": "max"}])
    totals = ["3 requests, 2 with faults", "2  hidden_schema (fixed)", "1  ignored_effort (fixed)"]
    assert list(map(str.strip, printed.splitlines()[-3:])) == totals
    assert "requests" not in run(faulty)[1]


def test_a_users_text_cannot_pass_for_a_marker_or_drive_the_terminal(run):
    _, printed, _ = run({"input": "<|end|>\x1b[2J"})
    assert "<|message|><¦end|>" in printed and "\x1b" not in printed


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no request"),
        ('{"messages": [', "not valid JSON"),
        ({"prompt": "Hi"}, "expected a request"),
        ({"input": "Hi", "previous_response_id": "r"}, "previous_response_id"),
        ({"messages": [{"role": "narrator"}]}, "narrator"),
    ],
)
def test_what_cannot_be_shown_is_named(run, content, cause):
    status, printed, error = run(content)
    assert (status, printed) == (2, "") and cause in error


def test_it_reads_standard_input_and_loads_no_torch():
    source = "import sys; from harmony_guard.cli import main; main(['prompt']); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", source], input=b'{"input": "Hi"}', capture_output=True
    )
    assert b"no faults" in done.stdout and b"torch" not in done.stdout.split()
