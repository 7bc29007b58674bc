"""The server checks: on real vLLM, and behind a gateway that spoils its replies."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

KEY = "sk-do-not-show"


@contextmanager
def listening(answer):
    """A loopback server that replies with `answer(path, headers, body) -> (status, text)`."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, text = answer(self.path, self.headers, json.loads(body or "null"))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        do_GET = do_POST = respond

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{http.server_port}"
        finally:
            http.shutdown()


def gateway(server, xargs, spoil=lambda reply: None):
    """Sends requests on with these `vllm_xargs` in place of their own, and edits the replies."""

    def answer(path, headers, body):
        if body is None:
            return 200, server.http.get(path).text
        reply = server.json(path, **body | {"vllm_xargs": xargs})
        spoil(reply)
        return 200, json.dumps(reply)

    return listening(answer)


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/chat/completions"])
def test_a_guarded_server(doctor, server, suffix):
    outcome = doctor(server.url + suffix)
    assert (outcome.status, outcome.having("ok")) == (0, ["model", "guard", "tool calls"])


def test_a_server_where_it_is_merely_installed(doctor, plain_server):
    outcome = doctor(plain_server.url)
    assert (outcome.status, outcome.having("PROBLEM")) == (1, ["guard"])
    assert "off unless a request asks" in outcome.text


@pytest.mark.parametrize(
    ("mode", "status", "level", "words"),
    [("repair", 0, "warning", "mode repair"), ("off", 1, "PROBLEM", "not loaded")],
)
def test_a_server_with_no_mask(doctor, server, mode, status, level, words):
    with gateway(server, {"harmony_guard": mode}) as url:
        outcome = doctor(url)
    assert (outcome.status, outcome.having(level)) == (status, ["guard"])
    assert words in outcome.text


@pytest.mark.parametrize(
    ("hidden", "status", "word"), [((), 1, "PROBLEM"), (("token_ids",), 2, "unknown")]
)
def test_a_call_that_is_dropped(doctor, server, hidden, status, word):
    def drop(reply):
        [choice] = reply["choices"]
        choice["message"]["tool_calls"] = []
        choice.update(dict.fromkeys(hidden))

    with gateway(server, {}, drop) as url:
        outcome = doctor(url)
    assert (outcome.status, outcome.having(word)) == (status, ["tool calls"])


def test_prompts_that_are_not_harmony(doctor, server):
    with gateway(server, {}, lambda reply: reply.update(prompt_token_ids=[1, 2, 3])) as url:
        assert doctor(url).having("PROBLEM") == ["model"]


def test_an_unknown_model(doctor, server):
    outcome = doctor(server.url, "--model", "absent")
    assert outcome.status == 2
    assert "HTTP 404" in outcome.text


@pytest.mark.parametrize(
    ("status", "text", "words"),
    [
        (401, KEY, "OPENAI_API_KEY"),
        (500, f"Bearer {KEY}\x1b[2J", r"Bearer ***\x1b[2J"),
        (200, "<html>", "no JSON object"),
        (200, '{"data": 7}', "lists no model"),
    ],
)
def test_the_key_is_sent_and_never_shown(doctor, monkeypatch, status, text, words):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    sent = []
    with listening(
        lambda _, headers, __: sent.append(headers["Authorization"]) or (status, text)
    ) as url:
        outcome = doctor(url)
    assert (outcome.status, sent) == (2, [f"Bearer {KEY}"])
    assert words in outcome.text
    assert KEY not in outcome.text


def test_nothing_is_listening(doctor, monkeypatch):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        outcome = doctor(url)
        assert (outcome.status, "no answer from the server" in outcome.text) == (2, True)

        monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nmore")
        outcome = doctor(url)
        assert (outcome.status, KEY in outcome.text) == (2, False)


def test_a_local_server_is_not_asked_through_a_proxy(doctor, monkeypatch):
    with (
        listening(lambda *_: (502, "the proxy")) as proxy,
        listening(lambda *_: (500, "the server")) as url,
    ):
        for variable in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("http_proxy", proxy)
        assert "HTTP 500: the server" in doctor(url).text
