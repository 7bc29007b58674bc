"""Transport, checks of the arms, and resuming, against a server that misbehaves on request."""

import json
import signal
import subprocess
import sys
import threading
from collections import Counter
from itertools import groupby

import pytest

from harmony_guard.ab.store import Store
from harmony_guard.protocol.vocabulary import encode, encode_text
from tests.ab import fake
from tests.ab.fake import completion, is_probe
from tests.ab.helpers import ANSWER, BAD_CHANNEL, ab, results, stored, words
from tests.ab.test_report import STORED

EVENTS = "text/event-stream"
OFF = ("--arms", "off")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def events(*chunks):
    lines = (f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n" for chunk in chunks)
    return 200, EVENTS, "".join(lines).encode()


def obedient(body):
    """Malformed unless guarded, and it reports its mode."""
    mode = body["vllm_xargs"]["harmony_guard"]
    ids = encode(ANSWER if mode == "guard" else BAD_CHANNEL)
    return completion(ids, **{} if mode == "off" else {"harmony_guard": {"mode": mode}})


@pytest.mark.parametrize(
    "failure",
    [
        None,
        (503, "text/html", b"<h1>busy</h1>"),
        (429, "text/plain", b"slow down"),
        (200, "text/html", b"<h1>log in</h1>"),
        (200, "application/json", b"[1]"),
        events({"choices": [{"delta": {}, "token_ids": [200005]}]}),
    ],
)
def test_transport_failures_are_retried_and_never_blamed_on_the_model(out, failure):
    attempts = Counter()

    def flaky(body):
        attempts[body.get("seed")] += 1
        return completion() if is_probe(body) or attempts[body["seed"]] > 2 else failure

    with fake.serve(flaky) as server:
        assert ab(out, "--base-url", server.url, *OFF, "--requests", 3) == 0
    arm = results(out)["arms"]["off"]
    assert (arm["graded"], arm["retries"]) == (3, 6)
    assert arm["malformed"] == arm["truncated"] == arm["http_error"] == 0


def test_a_request_that_times_out_is_set_apart_and_sent_again_on_resume(out, capsys):
    release = threading.Event()

    def slow(body):
        if body["messages"][0]["content"] == "slow" and not release.is_set():
            release.wait()
            return None
        return completion()

    with fake.serve(slow) as server:
        flags = ("--base-url", server.url, *OFF, "--fail-above", "10%")
        assert ab(out, *flags, "--timeout", 0.75, workload=["slow", "quick"]) == 1
        release.set()
        assert "0 malformed and 1 ungraded of 2" in capsys.readouterr().out
        arm = results(out)["arms"]["off"]
        assert (arm["graded"], arm["transport_failure"], arm["broken"]) == (1, 1, 0)
        assert not results(out)["complete"]
        assert ab(out, *flags, workload=["slow", "quick"]) == 0
    assert results(out)["complete"]
    assert results(out)["arms"]["off"]["retries"] >= 4


def test_a_dead_server_stops_the_run(out, capsys):
    with fake.serve(lambda body: completion() if is_probe(body) else None) as server:
        assert ab(out, "--base-url", server.url, *OFF, "--requests", 100, "--concurrency", 1) == 2
    assert "the same command resumes" in capsys.readouterr().err
    assert len(stored(out, "off")) == 8


DIED = "EngineCore encountered an issue. See stack trace (above) for the root cause."
OUTAGES = [
    (500, "application/json", json.dumps({"error": {"message": DIED}}).encode()),
    (500, "text/plain", b"Internal Server Error"),
    (404, "text/plain", b"no healthy backend"),
    events({"error": {"message": "lost the engine"}}),
    {"choices": [{"finish_reason": "abort", "token_ids": [200005]}]},
]


@pytest.mark.parametrize("outage", OUTAGES)
@pytest.mark.parametrize("is_brief", [True, False])
def test_an_outage_is_no_arms_fault(out, capsys, outage, is_brief):
    down = range(13, 15 if is_brief else 10**6)
    with fake.serve(lambda body: outage if len(server.seen) in down else obedient(body)) as server:
        flags = ("--base-url", server.url, "--arms", "off,guard", "--requests", 10)
        assert ab(out, *flags, "--concurrency", 1) == (0 if is_brief else 2)
        assert ("the server is down" in capsys.readouterr().err) != is_brief
        assert results(out)["arms"]["guard"]["broken"] == 0
        down = ()
        assert ab(out, *flags, "--concurrency", 1) == 0
    guard = results(out)["arms"]["guard"]
    assert (guard["graded"], guard["broken"], guard["errors"]) == (10, 0, {})


def test_a_run_of_the_first_release_resumes_with_its_own_prompts(out):
    run = json.loads((STORED / "run.json").read_text())
    records = list(map(json.loads, (STORED / "outcomes.jsonl").read_text().splitlines()))
    del records[-1]
    out.mkdir()
    (out / "outcomes.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    with fake.serve(obedient) as server:
        run["settings"] |= {"model": "first", "base_url": server.url}
        (out / "run.json").write_text(json.dumps(run | {"workload": "built-in"}))
        flags = ("--arms", "off,guard", "--requests", 6, "--temperature", "0,0.5")
        assert ab(out, "--base-url", server.url, *flags) == 0
    [sent] = server.seen
    assert sent["messages"] in [case["request"]["messages"] for case in run["cases"]]
    assert results(out)["arms"]["guard"]["http_error"] == 0


def test_only_its_owner_can_read_a_run(out):
    with fake.serve(obedient) as server:
        flags = ("--base-url", server.url, *OFF)
        assert ab(out, *flags, workload=["A secret."]) == 0
        assert out.stat().st_mode & 0o077 == 0
        for file in out.iterdir():
            file.chmod(0o644)
        assert ab(out, *flags, workload=["A secret."]) == 0
    modes = {file.name: file.stat().st_mode & 0o077 for file in out.glob("[!.]*")}
    assert modes == dict.fromkeys(("run.json", "outcomes.jsonl", "results.json", "report.html"), 0)


@pytest.mark.parametrize(
    "messages",
    [
        [("system", "One."), ("user", "Two.")],
        [("user", "One.Two.")],
        [("user", "One.\n"), ("user", "Two.")],
    ],
)
def test_a_run_does_not_resume_after_its_prompts_have_changed(out, capsys, messages):
    def run(messages):
        request = {"messages": [{"role": role, "content": text} for role, text in messages]}
        return ab(out, "--base-url", server.url, *OFF, workload=[request])

    with fake.serve(obedient) as server:
        assert (run([("user", "One."), ("user", "Two.")]), run(messages)) == (0, 2)
    assert "the workload differs" in capsys.readouterr().err


def test_every_distinct_error_is_named(out, capsys):
    def refuse(body):
        return completion() if is_probe(body) else (400, "text/plain", b"no.%d" % len(server.seen))

    with fake.serve(refuse) as server:
        ab(out, "--base-url", server.url, *OFF, "--requests", 9, "--concurrency", 1)
    for text in (capsys.readouterr().out, (out / "report.html").read_text()):
        assert all(f"HTTP 400: no.{number}" in text for number in range(1, 10))


def test_an_outage_is_named_in_the_servers_words(out, capsys):
    refusal = (502, "application/json", b'{"error": {"message": "the upstream broke off"}}')
    with fake.serve(lambda body: completion() if is_probe(body) else refusal) as server:
        ab(out, "--base-url", server.url, *OFF, "--requests", 1)
    assert "HTTP 502: the upstream broke off" in capsys.readouterr().out


def test_skipped_lines_are_named_and_counted(out, capsys):
    with fake.serve() as server:
        assert ab(out, "--base-url", server.url, *OFF, "--skip-bad-lines", workload=[7, "Hi"]) == 0
    printed = capsys.readouterr()
    assert "line 1" in printed.err and "skipped in the workload: 1." in printed.out
    assert (results(out)["skipped_lines"], len(server.seen)) == (1, 1)


@pytest.mark.parametrize(
    ("error", "shown"),
    [
        ((500, "application/json", b'{"error": {"message": "boom"}}'), "HTTP 500: boom"),
        (events({"error": {"message": "boom"}}), "HTTP 200: boom"),
    ],
)
def test_http_errors_are_counted_apart_and_not_retried(out, error, shown):
    with fake.serve(lambda body: completion() if is_probe(body) else error) as server:
        assert ab(out, "--base-url", server.url, *OFF, "--requests", 2) == 2
    arm = results(out)["arms"]["off"]
    assert (arm["errors"], arm["malformed"], len(server.seen)) == ({shown: 2}, 0, 2)


def test_a_stream_may_hold_any_line_separator(out):
    choice = {"delta": {"content": "a\u2028b\x85c"}, "token_ids": [200005], "finish_reason": "stop"}
    with fake.serve(lambda body: events({"choices": [choice]})) as server:
        ab(out, "--base-url", server.url, *OFF, "--requests", 1)
    assert stored(out, "off")[0]["content"] == "a\u2028b\x85c"


def no_mask(body):
    forced = [int(token) for token in body.get("logit_bias", ())]
    return obedient(body) | (completion(forced) if forced else {})


def cooled(body):
    return completion(harmony_guard={"mode": "guard", "sampling": {"temperature": {}}})


@pytest.mark.parametrize(
    ("answer", "arm", "message"),
    [
        (lambda body: completion(), "guard", "ignores the harmony_guard flag"),
        (lambda body: completion(), "repair", "ignores the harmony_guard flag"),
        (lambda body: completion(harmony_guard={"mode": "guard"}), "off", "ran in mode 'guard'"),
        (no_mask, "strict-tools", "arm strict-tools has no effect"),
        (no_mask, "guard", "arm guard has no effect"),
        (cooled, "guard", "changed the sampling"),
        (lambda body: {"choices": [{"finish_reason": "stop"}]}, "off", "no token ids"),
        (lambda body: completion(encode_text("Hi")), "off", "no Harmony markers"),
    ],
)
def test_an_arm_that_does_not_take_effect_stops_the_run(out, capsys, answer, arm, message):
    with fake.serve(answer) as server:
        assert ab(out, "--base-url", server.url, "--arms", arm) == 2
    assert message in capsys.readouterr().err
    assert server.seen == []


def test_stock_arms_need_no_plugin_and_an_unconfirmed_mask_is_said_to_be(out, capsys):
    with fake.serve() as server:
        assert ab(out, "--base-url", server.url, "--arms", "strict-tools,off", "--requests", 2) == 0
    assert "The mask in strict-tools could not be confirmed" in words(capsys.readouterr().out)
    assert results(out)["baseline"] == "off"


def test_arms_get_the_same_requests_and_never_overlap(out):
    with fake.serve(obedient) as server:
        flags = ("--arms", "off,guard", "--requests", 40, "--concurrency", 2, "--model", "second")
        assert ab(out, "--base-url", server.url + "/v1/", *flags, "--temperature", "1,1.5") == 0
    salts = [(salt, len(list(run))) for salt, run in groupby(b["cache_salt"] for b in server.seen)]
    assert [size for _, size in salts] == [32, 32, 8, 8]
    by_arm = {}
    for body in sorted(server.seen, key=lambda body: body["seed"]):
        del body["cache_salt"]
        by_arm.setdefault(tuple(body.pop("vllm_xargs").values()), []).append(body)
    assert by_arm["off",] == by_arm["guard", "off"]
    assert {body["model"] for body in server.seen} == {"second"}


@pytest.mark.parametrize(("arms", "status"), [("off,guard", 0), ("off", 1), ("repair,off", 1)])
def test_the_gate_is_on_the_most_guarded_arm(out, arms, status):
    with fake.serve(obedient) as server:
        flags = ("--arms", arms, "--requests", 2, "--fail-above", 0)
        assert ab(out, "--base-url", server.url, *flags) == status


def test_the_key_is_sent_and_never_written(out, capsys, monkeypatch):
    key = "test-key-0123456789"
    echo = (400, "text/plain", f"bad request from {key}".encode())
    with fake.serve(lambda body: completion() if is_probe(body) else echo, key) as server:
        flags = ("--base-url", f"{server.url}/v1?token={key}", *OFF, "--requests", 1)
        assert ab(out, *flags) == 2
        assert "OPENAI_API_KEY" in capsys.readouterr().err
        monkeypatch.setenv("OPENAI_API_KEY", key + "\n")
        ab(out, *flags)
    assert results(out)["arms"]["off"]["errors"] == {"HTTP 400: bad request from ***": 1}
    assert key not in "".join([*capsys.readouterr(), *(path.read_text() for path in out.iterdir())])


def test_a_bad_workload_is_refused_before_anything_is_sent(out, capsys):
    with fake.serve() as server:
        assert ab(out, "--base-url", server.url, workload=["Hi", 7]) == 2
    assert "line 2" in capsys.readouterr().err
    assert not server.seen
    assert not out.exists()


def test_after_ctrl_c_and_a_torn_line_the_same_command_sends_only_the_rest(out):
    stuck, release = threading.Event(), threading.Event()

    def answer(body):
        if len(server.seen) == 4 and not release.is_set():
            stuck.set()
            release.wait()
            return None
        return completion()

    with fake.serve(answer) as server:
        flags = ("--base-url", server.url, *OFF, "--requests", "6", "--concurrency", "1")
        with subprocess.Popen(
            [sys.executable, "-m", "harmony_guard", "ab", "--out", out, *flags],
            stdout=subprocess.DEVNULL,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            assert stuck.wait(120)
            process.send_signal(signal.SIGINT)
        release.set()
        assert process.returncode == 130
        assert (results(out)["arms"]["off"]["requests"], results(out)["complete"]) == (3, False)

        log = out / "outcomes.jsonl"
        log.write_bytes(log.read_bytes()[:-20])
        assert ab(out, *flags) == 0
    seeds = [body["seed"] for body in server.seen]
    assert (len(seeds), seeds[4:6]) == (8, seeds[2:4])
    assert (results(out)["arms"]["off"]["requests"], results(out)["complete"]) == (6, True)


def test_a_stored_run_grows_but_never_mixes_with_another(out, capsys):
    with fake.serve(obedient) as server:
        url = ("--base-url", server.url)
        assert ab(out, *url, *OFF, "--requests", 2) == 0
        assert ab(out, *url, "--arms", "off,guard", "--requests", 3) == 0
        assert len(server.seen) == 6
        before = {path: path.read_bytes() for path in out.glob("*.*")}
        assert ab(out, *url, *OFF, "--seed", 1) == 2
        assert "seed was 0" in capsys.readouterr().err
        assert ab(out, *url, *OFF, workload=["Hi"]) == 2
        assert "the workload differs" in capsys.readouterr().err
        with Store(out).locked():
            assert ab(out, *url, *OFF) == 2
        assert "another run is writing" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in out.glob("*.*")}


@pytest.mark.parametrize(
    "flags",
    [
        ("--arms", "off,on"),
        ("--requests", "0"),
        ("--temperature", "1,nan"),
        ("--max-tokens", "8,"),
        ("--fail-above", "5"),
        ("--timeout", "0"),
    ],
)
def test_a_bad_flag_is_named(out, capsys, flags):
    with pytest.raises(SystemExit):
        ab(out, "--rebuild", out, *flags)
    assert f"argument {flags[0]}" in capsys.readouterr().err
