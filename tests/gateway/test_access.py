"""Who may use the gateway, and what one client can learn of another."""

import httpx
import pytest

from harmony_guard.cli import main
from harmony_guard.errors import CommandError
from harmony_guard.gateway.admission import KEY_VARIABLE
from tests.engines.vllm.turns import ANSWER, QUESTION
from tests.gateway import hosting

CHAT, PAGE = "/v1/chat/completions", "https://app.example"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}


def from_page(gateway, origin, **headers):
    content = httpx.Request("POST", "/", json={"messages": QUESTION}).content
    headers |= {"Origin": origin, "Content-Type": "text/plain"}
    return gateway.http.post(CHAT, content=content, headers=headers)


@pytest.mark.parametrize("origin", [PAGE, "null", "http://127.0.0.1:8800"])
def test_a_page_is_refused_before_the_upstream_hears_of_it(gateway, fake, origin):
    response = from_page(gateway, origin)
    assert response.status_code == 403 and "--allow-origin" in response.text
    assert gateway.http.options(CHAT, headers={"Origin": origin, **PREFLIGHT}).status_code == 403
    assert not fake.requests


@pytest.mark.parametrize("allowed", [PAGE, "*"])
def test_an_allowed_page_gets_its_preflight_and_still_needs_the_key(own_fake, allowed):
    with hosting.gateway(own_fake.url, key="k", origins=[allowed]) as gateway:
        own_fake.play(ANSWER, ANSWER)
        replies = (
            gateway.http.options(CHAT, headers={"Origin": PAGE, **PREFLIGHT}),
            from_page(gateway, PAGE),
            from_page(gateway, PAGE, Authorization="Bearer k"),
        )
        other = from_page(gateway, PAGE + ".org", Authorization="Bearer k")
    assert [each.status_code for each in replies] == [200, 401, 200]
    assert {each.headers["Access-Control-Allow-Origin"] for each in replies} == {allowed}
    assert other.status_code == (200 if allowed == "*" else 403)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1"])
def test_a_public_host_needs_a_key_or_the_flag(own_fake, monkeypatch, capsys, host):
    def listen(*_):
        raise CommandError("it would have listened")

    monkeypatch.setattr("harmony_guard.cli.gateway._listen", listen)

    def refusal(*flags):
        assert main(["gateway", "--upstream", own_fake.url, "--host", host, *flags]) == 2
        return capsys.readouterr().err

    monkeypatch.setenv(KEY_VARIABLE, " ")
    assert "or pass --no-key" in refusal()
    assert "would have listened" in refusal("--no-key")
    monkeypatch.setenv(KEY_VARIABLE, "k")
    assert "would have listened" in refusal()


def test_an_origin_with_a_path_is_a_mistake(capsys):
    with pytest.raises(SystemExit):
        main(["gateway", "--upstream", "x", "--allow-origin", f"{PAGE}/chat"])
    assert "is no origin" in capsys.readouterr().err
