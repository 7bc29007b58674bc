"""What the gateway checks before it serves."""

import re
import socket
from contextlib import ExitStack

import httpx
import pytest

from harmony_guard.cli import main
from harmony_guard.serving.settings import Mode
from tests import forked
from tests.engines.vllm.turns import BROKEN, CALL
from tests.gateway import engines, hosting
from tests.gateway.fake import FakeEngine
from tests.judge import plain


@pytest.fixture
def refusal(capsys):
    def run(url, *flags):
        assert main(["gateway", "--upstream", url, "--port", "0", *flags]) == 2
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [
        ({"owner": "someone"}, "say which with --engine"),
        ({"owner": "library"}, "is Ollama, where the gateway cannot work"),
        ({"owner": "organization_owner"}, "llama-server -hf ggml-org/gpt-oss-20b-GGUF"),
        ({"tokenize": plain}, "the vocabulary of fake is not Harmony's"),
        ({"gives_ids": False}, "returns no token ids"),
        ({"takes_bias": False}, "it ignores logit_bias"),
    ],
)
def test_an_unfit_engine_stops_it(own_fake, refusal, flaw, cause):
    vars(own_fake).update(flaw)
    assert cause in refusal(own_fake.url)


def test_so_does_a_vllm_that_guards_by_itself(server, refusal):
    assert "any guard of its own" in refusal(server.url)


def test_so_does_a_bad_setting_or_port(own_fake, refusal, monkeypatch):
    assert "cannot listen" in refusal(own_fake.url, "--port", str(httpx.URL(own_fake.url).port))
    monkeypatch.setenv("HARMONY_GUARD_MASK", "never")
    assert "HARMONY_GUARD_MASK is 'never'" in refusal(own_fake.url)


def test_it_waits_for_an_upstream_that_is_not_up_and_says_so(tmp_path, wait_for):
    engine, log = FakeEngine(), tmp_path / "log"
    engine.is_healthy = False
    with socket.socket() as closed, log.open("w") as output, ExitStack() as stack:
        closed.bind(("127.0.0.1", 0))
        upstream = f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}"
        command = [*engines.COMMAND, "gateway", "--upstream", upstream, "--port", "0"]
        process = forked.Process(command, None, output)
        stack.callback(process.wait)
        stack.callback(process.terminate)
        wait_for(lambda: "cannot be reached" in log.read_text())
        url = re.search("listening at (.*)/v1", log.read_text())[1]
        gateway = stack.enter_context(hosting.client(url))
        stack.enter_context(hosting.hosted(engine.app, closed))
        for response in (gateway.http.get("/health"), gateway.post("/v1/responses", input="Hi")):
            assert response.status_code == 503 and "waiting for the upstream" in response.text
        engine.is_healthy = True
        wait_for(gateway.is_healthy)
        engine.play(CALL)
        name = gateway.post("/v1/responses", input="Hi").raise_for_status().headers["x-request-id"]
        wait_for(lambda: f" 200 id={name} " in log.read_text())
    assert "serving fake from vllm" in log.read_text() and "secret" not in log.read_text()


def test_mode_repair_runs_on_a_named_engine_that_cannot_mask(own_fake):
    own_fake.owner, own_fake.takes_bias = "someone", False
    with hosting.gateway(own_fake.url, Mode.REPAIR, engine="vllm") as gateway:
        own_fake.play(BROKEN, BROKEN)
        assert "stood_down" not in gateway.chat()["harmony_guard"]
        report = gateway.chat(guided_decoding="guard")["harmony_guard"]
    assert (report["mode"], report["stood_down"]) == ("repair", "no_logit_bias")


def test_doctor_says_how_to_turn_a_gateways_mask_on(own_fake, capsys):
    with hosting.gateway(own_fake.url, Mode.REPAIR) as gateway:
        own_fake.play(CALL, CALL)
        assert main(["doctor", gateway.url]) == 0
    assert "to mask them, start the gateway with no HARMONY_GUARD_MODE\n" in capsys.readouterr().out


def test_the_stand_in_says_where_to_get_llama_cpp(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["standin", "--engine", "llama.cpp"]) == 2
    assert "llama-server is not on the PATH" in capsys.readouterr().err
