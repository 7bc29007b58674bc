"""What the gateway checks before it serves."""

import socket

import httpx
import pytest

from harmony_guard.cli import main
from harmony_guard.serving.settings import Mode
from tests.engines.vllm.turns import BROKEN, CALL
from tests.gateway import hosting
from tests.judge import plain


@pytest.fixture
def refusal(capsys):
    def run(url, *flags):
        assert main(["gateway", "--upstream", url, *flags]) == 2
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


def test_so_does_a_bad_setting_or_port_or_a_missing_upstream(own_fake, refusal, monkeypatch):
    assert "cannot listen" in refusal(own_fake.url, "--port", str(httpx.URL(own_fake.url).port))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        message = refusal(f"http://me:secret@127.0.0.1:{unused.getsockname()[1]}")
    assert "cannot be reached" in message and "secret" not in message
    monkeypatch.setenv("HARMONY_GUARD_MASK", "never")
    assert "HARMONY_GUARD_MASK is 'never'" in refusal(own_fake.url)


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
        assert main(["doctor", gateway.url]) == 1
    assert "fix: start the gateway with no HARMONY_GUARD_MODE\n" in capsys.readouterr().out


def test_the_stand_in_says_where_to_get_llama_cpp(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["standin", "--engine", "llama.cpp"]) == 2
    assert "llama-server is not on the PATH" in capsys.readouterr().err
