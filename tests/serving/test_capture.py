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
from harmony_guard.protocol.vocabulary import encode
from harmony_guard.serving import capture
from harmony_guard.serving.capture import Capture, files_in

CHAT = "/v1/chat/completions"
ANSWER = encode("<|channel|>final<|message|>Nine jars.<|return|>")
CALL = encode("<|channel|>commentary to=functions.wash<|message|>{}<|call|>")
CLEAN = {"mode": "guard", "faults": []}
GUARDED = CLEAN | {"interventions": [{"kind": "wrong_closer", "position": 6}]}


def records(folder):
    return [json.loads(line) for file in files_in(folder) for line in file.read_text().splitlines()]


def drops(reason):
    return REGISTRY.get_sample_value("harmony_guard_capture_drops_total", {"reason": reason})


def write(folder, *requests, max_bytes=10**6, sample=0):
    writer = Capture(folder, max_bytes, sample)
    for number, (body, turns, report) in enumerate(requests):
        writer.record(f"r{number}", CHAT, body, turns, report)
    writer.close()


@pytest.mark.parametrize(("sample", "kept"), [(0, ["r1", "r2"]), (1, ["r0", "r1", "r2"])])
def test_faults_interventions_and_a_sample_are_kept(tmp_path, sample, kept):
    reports = [CLEAN, GUARDED, CLEAN | {"faults": ["truncated"]}]
    write(tmp_path, *((ask("Hi"), [ANSWER], report) for report in reports), sample=sample)
    assert [record["request_id"] for record in records(tmp_path)] == kept


def test_files_are_private_and_hold_no_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("HARMONY_GUARD_CAPTURE", str(folder := tmp_path / "new"))
    function = {"name": "open", "parameters": {"properties": {"key": {}, "headers": {}}}}
    server = {"type": "mcp", "headers": {"X": "hush"}, "authorization": "hush"}
    body = ask("Hi", max_tokens=9, tools=[function, server | {"server_url": "https://hush"}])
    body |= {"api_key": "hush", "cache_salt": "hush", "metadata": {"accessToken": "hush"}}
    before = os.umask(0)
    try:
        writer = Capture.from_environment()
        writer.record("r", CHAT + "?key=hush", json.dumps(body).encode(), [ANSWER], GUARDED)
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
        writers[number % 3].record(str(number), CHAT, ask("Hi"), [ANSWER], GUARDED)
    for writer in writers:
        writer.close()
    write(tmp_path, (ask("Last"), [ANSWER], GUARDED), max_bytes=20_000)
    assert 17_000 < sum(file.stat().st_size for file in files_in(tmp_path)) <= 20_000
    assert records(tmp_path)[-1]["request"] == ask("Last")
    assert (tmp_path / "notes.jsonl").read_text() == "mine"


def test_a_stalled_disk_delays_no_request(tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "_MAX_WAITING", 4)
    monkeypatch.setattr(capture, "_LOCK_SECONDS", 600)
    writer = Capture(tmp_path, 10**6)
    before = drops("backlog")
    with FileLock(tmp_path / ".lock"):
        for _ in range(10):
            writer.record("r", CHAT, ask("Hi"), [ANSWER], GUARDED)
    writer.close()
    assert (len(records(tmp_path)), drops("backlog") - before) == (4, 6)


def test_what_cannot_be_written_is_counted_and_leaves_no_torn_line(tmp_path):
    Capture(tmp_path, 1)
    before = drops("error"), drops("too_large")
    bodies = [ask("Hi"), ask("x" * 20_000), b"not JSON", ask("x" * 10**6), ask("Hi")]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # as good as a full disk
    try:
        write(tmp_path, *((body, [ANSWER], GUARDED) for body in bodies))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [record["request_id"] for record in records(tmp_path)] == ["r0", "r4"]
    assert (drops("error") - before[0], drops("too_large") - before[1]) == (2, 1)


def test_check_shows_an_intervention_in_place_and_it_is_no_fault(tmp_path, capsys):
    write(tmp_path, (ask("Hi"), [ANSWER], GUARDED))
    assert main(["check", str(tmp_path)]) == 0
    heading, label, text, caret = capsys.readouterr().out.splitlines()[:4]
    assert heading.endswith(":1 (request r0)")
    assert label == "  intervention (wrong_closer) at token 6"
    assert text[caret.index("^") :] == "<|return|>"


def test_check_reads_each_turn_as_its_request_asked(tmp_path, capsys):
    offer = {"input": "Hi", "tools": [{"type": "function", "name": "count"}]}
    second = {"kind": "budget", "position": 1, "choice": 1}
    write(
        tmp_path,
        (offer, [CALL], CLEAN | {"faults": ["unknown_function"]}),
        (ask("Hi"), [ANSWER[:-1]] * 2, CLEAN | {"faults_by_choice": [], "interventions": [second]}),
        ({"prompt": "<|start|>assistant<|channel|>final"}, [ANSWER[2:]], GUARDED),
        (ask("Hi"), [ANSWER], CLEAN | {"faults": ["schema_mismatch"]}),
        (offer, [ANSWER, ANSWER], GUARDED),
    )
    assert main(["check", "--json", str(tmp_path)]) == 1
    found = json.loads(capsys.readouterr().out)
    assert found["totals"]["faults"] == {"unknown_function": 1, "schema_mismatch": 1}
    positions = [[each["position"] for each in turn["interventions"]] for turn in found["turns"]]
    assert positions == [[], [], [1], [8], [], [None], []]


def test_ab_replays_a_folder(tmp_path):
    write(tmp_path, ({"model": "m", "input": "Hi"}, [ANSWER], GUARDED))
    write(tmp_path, (ask("Bye", stream=True), [ANSWER], GUARDED))
    assert read_workload(str(tmp_path)) == [Case(ask("Hi")), Case(ask("Bye"))]
