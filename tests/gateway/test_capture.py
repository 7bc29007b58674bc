import json
import os
import signal
import sys
import time

import pytest
from filelock import FileLock

from harmony_guard.cli import main
from harmony_guard.serving.capture_writer import Capture
from harmony_guard.standin.server import launch
from tests.engines.vllm.turns import ANSWER, APIS, BROKEN, ask
from tests.gateway import hosting
from tests.judge import ids


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_faulty_turn_is_captured_for_check(own_fake, tmp_path, capsys, api, stream):
    capture = Capture(tmp_path, 10**6)
    with hosting.gateway(own_fake.url, key="hush", capture=capture) as gateway:
        gateway.http.headers["Authorization"] = "Bearer hush"
        for turn in (ANSWER, BROKEN):
            own_fake.play(turn)
            report = ask(gateway, api, stream, vllm_xargs={"harmony_guard": "repair"}).report
    capture.close()
    (file,) = tmp_path.glob("*.jsonl")
    record = json.loads(file.read_text())
    assert (record["token_ids"], record["report"]) == (ids(BROKEN), report)
    assert api in record["route"] and "hush" not in file.read_text()
    assert main(["prompt", str(file)]) == 0 and "weather in Paris" in capsys.readouterr().out
    assert main(["check", str(tmp_path)]) == 1 and "bad_header" in capsys.readouterr().out


def test_a_signal_loses_no_turn_that_waits_for_the_folders_lock(own_fake, tmp_path):
    command = [sys.executable, "-m", "harmony_guard", "gateway", "--upstream", own_fake.url]
    env = {**os.environ, "HARMONY_GUARD_CAPTURE": str(tmp_path)}
    with launch(command, env) as server, FileLock(tmp_path / ".lock"):
        with hosting.client(server.url) as gateway:
            for _ in range(3):
                own_fake.play(BROKEN)
                gateway.chat(guided_decoding="repair")
        os.kill(server.pid, signal.SIGTERM)
        time.sleep(2)
        assert not list(tmp_path.glob("*.jsonl"))
    (file,) = tmp_path.glob("*.jsonl")
    assert len(file.read_text().splitlines()) == 3


def test_check_holds_a_captured_text_to_its_tools_grammar(own_fake, tmp_path, capsys):
    shape = {"type": "grammar", "syntax": "regex", "definition": r"\d+"}
    capture, tools = Capture(tmp_path, 10**6), [{"type": "custom", "name": "n", "format": shape}]
    with hosting.gateway(own_fake.url, capture=capture) as gateway:
        own_fake.play('<|channel|>commentary to=functions.n<|message|>{"a":"12x"}<|call|>')
        gateway.json("/v1/responses", input="Hi", tools=tools)
    assert main(["check", str(tmp_path)]) == 1 and "schema_mismatch" in capsys.readouterr().out
