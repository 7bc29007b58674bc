"""Capture: what is written, what is dropped, and the way back through `check` and `ab`."""

import json
import os
import resource
import signal
import stat

import pytest
from filelock import FileLock
from prometheus_client import REGISTRY

from harmony_guard import SpecError
from harmony_guard.ab.workload import Case, ask, read_workload
from harmony_guard.cli import main
from harmony_guard.cli.saved_output import read_saved
from harmony_guard.parsing.tokens import spell
from harmony_guard.protocol.vocabulary import encode
from harmony_guard.serving import capture_writer, metrics
from harmony_guard.serving.capture_format import files_in
from harmony_guard.serving.capture_writer import Capture
from harmony_guard.serving.checker import Intervention, MaskStatus
from harmony_guard.serving.planner import TurnRequest, plan
from harmony_guard.serving.reader import TurnReader
from harmony_guard.serving.report import Report
from harmony_guard.serving.settings import GuardSettings, Mode
from tests.ab.test_bodies import damaged

ANSWER = "<|channel|>final<|message|>Nine jars.<|return|>"
CALL = "<|channel|>commentary to=functions.wash<|message|>{}<|call|>"
CUT = ANSWER.removesuffix("<|return|>")
PROMPT = "<|start|>user<|message|>Hi<|end|><|start|>assistant"
CLOSED = [Intervention("wrong_closer", 6)]
HI = ask("Hi")


def serve(writer, body=HI, turns=(ANSWER,), found=CLOSED, name="r", prompt=PROMPT, **offer):
    """What a host does with a request, whose choices are `turns`."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    report, prompt = Report(Mode.REPAIR, writer.recorder("/v1/any", body)), encode(prompt)
    planned = plan(TurnRequest(GuardSettings(Mode.REPAIR), offer)).for_prompt(prompt, 100)
    for choice, turn in enumerate(turns):
        reader = TurnReader(planned, prompt)
        reader.feed(encode(turn))
        reader.end_generation(MaskStatus(interventions=found), 1000)
        reader.finish(ended=False)
        report.add_turn(choice, reader, name)


def records(folder):
    return [json.loads(line) for file in files_in(folder) for line in file.read_text().splitlines()]


def drops(reason):
    return REGISTRY.get_sample_value("harmony_guard_capture_drops_total", {"reason": reason})


@pytest.fixture
def writer(tmp_path):
    metrics.start_at_zero()
    return Capture(tmp_path, 10**6)


@pytest.mark.parametrize(("sample", "kept"), [(0, [1, 2]), (1, [0, 1, 2])])
def test_faults_interventions_and_a_sample_are_kept(tmp_path, sample, kept):
    writer = Capture(tmp_path, 10**6, sample)
    serve(writer, name="0", found=[])
    serve(writer, name="1")
    serve(writer, name="2", turns=[CUT], found=[])
    writer.close()
    assert [int(record["request_id"]) for record in records(tmp_path)] == kept


def test_a_record_has_only_its_own_turn_and_prompt(writer, tmp_path):
    body = {"prompt": ["first", "second"], "n": 2}
    serve(writer, body, [CUT, ANSWER, CALL, ANSWER], found=[])
    writer.close()
    assert [(r["choice"], r["request"]["prompt"], r["report"]) for r in records(tmp_path)] == [
        (0, "first", {"mode": "repair", "faults": ["truncated"]}),
        (2, "second", {"mode": "repair", "faults": ["unoffered_tool", "no_answer"]}),
    ]


def test_files_are_private_and_hold_no_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("HARMONY_GUARD_CAPTURE", str(folder := tmp_path / "new"))
    function = {"name": "open", "parameters": {"properties": {"key": {}, "headers": {}}}}
    server = {"type": "mcp", "headers": {"X": "hush"}, "authorization": "hush"}
    body = ask("Hi", max_tokens=9, tools=[function, server | {"server_url": "https://hush"}])
    body |= {"api_key": "hush", "cache_salt": "hush", "metadata": {"accessToken": "hush"}}
    before = os.umask(0)
    try:
        writer = Capture.from_environment()
        serve(writer, body)
        writer.close()
    finally:
        os.umask(before)
    [record] = records(folder)
    assert "hush" not in json.dumps(record)
    assert (record["request"]["tools"][0], record["request"]["max_tokens"]) == (function, 9)
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o77 for path in [folder, *folder.iterdir()])


def test_it_is_off_by_default(monkeypatch):
    monkeypatch.delenv("HARMONY_GUARD_CAPTURE", raising=False)
    assert Capture.from_environment() is None


@pytest.mark.parametrize(
    ("suffix", "value"), [("_SAMPLE", "5%"), ("_SAMPLE", "2"), ("_MB", "nan"), ("", __file__)]
)
def test_a_bad_setting_is_named(tmp_path, monkeypatch, suffix, value):
    monkeypatch.setenv("HARMONY_GUARD_CAPTURE", str(tmp_path))
    monkeypatch.setenv(f"HARMONY_GUARD_CAPTURE{suffix}", value)
    with pytest.raises(SpecError, match=f"HARMONY_GUARD_CAPTURE{suffix} is"):
        Capture.from_environment()


def test_several_writers_share_one_limit_and_delete_only_their_own_kind(tmp_path):
    (tmp_path / "notes.jsonl").write_text("mine")
    writers = [Capture(tmp_path, 20_000) for _ in range(3)]
    for number in range(150):
        serve(writers[number % 3])
    for writer in writers:
        writer.close()
    serve(last := Capture(tmp_path, 20_000), ask("Last"))
    last.close()
    assert 17_000 < sum(file.stat().st_size for file in files_in(tmp_path)) <= 20_000
    assert records(tmp_path)[-1]["request"] == ask("Last")
    assert (tmp_path / "notes.jsonl").read_text() == "mine"


def test_a_stalled_disk_delays_no_request(tmp_path, monkeypatch):
    monkeypatch.setattr(capture_writer, "_MAX_WAITING", 4)
    monkeypatch.setattr(capture_writer, "_LOCK_SECONDS", 600)
    writer = Capture(tmp_path, 10**6)
    before = drops("backlog") or 0
    with FileLock(tmp_path / ".lock"):
        for _ in range(10):
            serve(writer)
    writer.close()
    assert (len(records(tmp_path)), drops("backlog") - before) == (4, 6)


def test_what_cannot_be_written_is_counted_and_leaves_no_torn_line(writer, tmp_path):
    before = drops("error"), drops("too_large")
    bodies = [ask("Hi"), ask("x" * 20_000), b"not JSON", ask("x" * 10**6), ask("Hi")]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # as good as a full disk
    try:
        for number, body in enumerate(bodies):
            serve(writer, body, name=f"r{number}")
        writer.close()
        serve(writer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [record["request_id"] for record in records(tmp_path)] == ["r0", "r4"]
    assert (drops("error") - before[0], drops("too_large") - before[1]) == (3, 1)


@pytest.mark.parametrize("begun", [0, 2, 4])
def test_check_shows_an_intervention_in_place_and_it_is_no_fault(writer, tmp_path, capsys, begun):
    lead, rest = spell(encode(ANSWER)[:begun]), spell(encode(ANSWER)[begun:])
    serve(writer, turns=[rest], found=[("wrong_closer", 6 - begun)], prompt=PROMPT + lead)
    writer.close()
    assert main(["check", str(tmp_path)]) == 0
    heading, label, text, caret = capsys.readouterr().out.splitlines()[:4]
    assert heading.endswith(":1 (request r)")
    assert label == "  intervention (wrong_closer) at token 6"
    assert text[caret.index("^") :] == "<|return|>"


def test_check_finds_what_the_server_found(writer, tmp_path, capsys):
    wash = {"name": "wash", "parameters": {"required": ["shelf"]}}
    serve(writer, turns=[CALL], tools=[{"name": "count"}])
    serve(writer, turns=[CALL], tools=[wash])
    serve(writer, turns=[CALL], tools=[{"name": "wash"}], tool_choice="none")
    serve(writer, response_format={"type": "json_object"})
    serve(writer, turns=[CUT, ANSWER])
    serve(writer, prompt=f"{PROMPT}<|channel|>analysis<|message|>Hm.<|end|>")
    writer.close()
    assert main(["check", "--json", str(tmp_path)]) == 1
    turns = json.loads(capsys.readouterr().out)["turns"]
    found = [[fault["kind"] for fault in turn["faults"]] for turn in turns]
    assert found == [record["report"]["faults"] for record in records(tmp_path)]
    assert sum(map(bool, found)) == 6


def test_a_damaged_record_is_read_or_named(writer, tmp_path):
    serve(writer, prompt=PROMPT + "<|channel|>", tools=[{"name": "wash"}])
    writer.close()
    lines = [json.dumps(each) for each in damaged(*records(tmp_path)) if isinstance(each, dict)]
    (tmp_path / "damaged").write_text("\n".join(lines))
    found = list(read_saved(str(tmp_path / "damaged")))
    assert [each.line for each in found] == list(range(1, len(lines) + 1))


def test_ab_replays_each_request_of_a_folder_once(writer, tmp_path):
    serve(writer, {"model": "m", "input": "Hi"})
    serve(writer, ask("Bye", stream=True, n=2), [ANSWER, CUT])
    writer.close()
    assert read_workload(str(tmp_path)) == [Case(HI), Case(ask("Bye"))]
