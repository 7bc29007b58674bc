import json

import pytest

from harmony_guard.cli import main
from harmony_guard.serving.capture import Capture
from tests.engines.vllm.turns import ANSWER, BROKEN, ask
from tests.gateway import hosting
from tests.judge import ids


@pytest.mark.parametrize("stream", [False, True])
def test_a_faulty_turn_is_captured_for_check(own_fake, tmp_path, capsys, stream):
    capture = Capture(tmp_path, 10**6)
    with hosting.gateway(own_fake.url, key="hush", capture=capture) as gateway:
        gateway.http.headers["Authorization"] = "Bearer hush"
        for turn in (ANSWER, BROKEN):
            own_fake.play(turn)
            report = ask(gateway, "chat", stream, vllm_xargs={"harmony_guard": "repair"}).report
    capture.close()
    (file,) = tmp_path.glob("*.jsonl")
    record = json.loads(file.read_text())
    assert (record["token_ids"], record["report"]) == (ids(BROKEN), report)
    assert record["request"]["messages"] and "hush" not in file.read_text()
    assert main(["check", str(tmp_path)]) == 1 and "bad_header" in capsys.readouterr().out
