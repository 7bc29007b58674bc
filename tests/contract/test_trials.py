"""`ab` and `doctor` provoke faults, and must leave no trace in a live server's counters."""

import pytest

from harmony_guard.cli import main
from harmony_guard.connection import TRIAL
from harmony_guard.serving.capture_writer import Capture
from tests.engines.vllm.turns import BROKEN, QUESTION
from tests.gateway import hosting
from tests.servers import replay


def counters(host):
    lines = host.http.get("/metrics").text.splitlines()
    ours = (each for each in lines if each.startswith("harmony_guard_") and "_total" in each)
    return {each for each in ours if "_gateway_" not in each and not each.endswith(" 0.0")}


@pytest.fixture(params=["plugin", "gateway"])
def capturing(request, server, plain_server, capture_folder, tmp_path):
    if request.param == "plugin":
        yield server, capture_folder
        return
    capture = Capture(folder := tmp_path / "captures", 10**6)
    with hosting.gateway(plain_server.url, capture=capture) as gateway:
        yield gateway, folder


def test_only_real_traffic_is_counted_and_captured(capturing, tmp_path, wait_for):
    host, folder = capturing

    def captured():
        return [line for path in folder.glob("*.jsonl") for line in path.read_text().splitlines()]

    def broken(name, **headers):
        # It has a prompt fault, and is large enough to be read on a thread.
        body = {"messages": QUESTION, "stream": True, "vllm_xargs": replay(BROKEN)}
        body |= {"reasoning_effort": "minimal", "user": "x" * 20_000}
        headers["x-request-id"] = name
        assert (
            "interventions"
            in host.http.post("/v1/chat/completions", json=body, headers=headers).text
        )

    def real(name):
        broken(name)
        wait_for(lambda: any(name in line for line in captured()))
        return len(captured())

    count, before = real("first-real"), counters(host)
    flags = ["--base-url", host.url, "--requests", "4", "--out", str(tmp_path / "ab")]
    assert main(["ab", *flags, "--arms", "off,guard"]) == main(["doctor", host.url]) == 0
    broken("trial", **{TRIAL: "1"})
    assert counters(host) == before
    assert real("second-real") == count + 1 and counters(host) != before
