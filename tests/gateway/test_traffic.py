"""What an operator sees: ids, the access log and metrics."""

import json
import logging
import re

import pytest
from starlette.responses import Response

from harmony_guard.gateway import streaming
from tests.engines.vllm.turns import ANSWER
from tests.gateway.fake import CUT, HANG
from tests.gateway.test_failures import CHAT, HALF, HELLO, any_mode
from tests.judge import ids


@pytest.fixture
def logged(caplog, wait_for):
    """Gives the access log's line for an id. It is written once the reply has left."""
    caplog.set_level(logging.INFO, "harmony_guard.access")

    return lambda name: wait_for(lambda: [m for m in caplog.messages if f" id={name} " in m])[0]


def post(gateway, name, path=CHAT, **body):
    body = {"messages": HELLO} | body
    return gateway.http.post(path, json=body, headers={"x-request-id": name})


@pytest.mark.parametrize("stream", [False, True])
def test_one_id_names_the_request_its_reply_and_its_line(gateway, fake, logged, stream):
    def counts():
        return [
            gateway.metric("harmony_guard_gateway_responses_total", route=CHAT, status="200"),
            gateway.metric("harmony_guard_gateway_duration_seconds_count", route=CHAT),
            gateway.metric("harmony_guard_gateway_first_token_seconds_count"),
            gateway.metric("harmony_guard_gateway_tokens_total", kind="sampled"),
        ]

    fake.play(ANSWER)
    before, response = counts(), post(gateway, "mine-1", stream=stream)
    assert response.headers["x-request-id"] == "mine-1" and '"chatcmpl-mine-1"' in response.text
    prompt, sampled = len(fake.requests[0]["prompt"]), len(ids(ANSWER))
    assert re.fullmatch(
        rf"127.0.0.1 POST '{CHAT}' 200 id=mine-1 seconds=[\d.]+ first_token=[\d.]+ "
        rf"prompt={prompt} cached=0 sampled={sampled}",
        logged("mine-1"),
    )
    assert [now - was for now, was in zip(counts(), before, strict=True)] == [1, 1, 1, sampled]


def test_mode_off_passes_the_id_on(gateway, fake):
    fake.play(Response(b"{}"))
    post(gateway, "mine-2", guided_decoding="off")
    assert fake.headers[-1]["x-request-id"] == "mine-2"


@pytest.mark.parametrize("given", ["", "two words", "x" * 129])
def test_a_client_cannot_write_in_the_log(gateway, logged, given):
    response = post(gateway, given, "/v1/%0A%1Bodd?key=secret")
    assert re.fullmatch("[0-9a-f]{24}", name := response.headers["x-request-id"])
    assert r" '/v1/\n\x1bodd' 404 " in logged(name) and "secret" not in logged(name)
    assert gateway.metric("harmony_guard_gateway_responses_total", route="other", status="404")


def test_nor_by_a_forwarded_address(gateway, logged):
    for name, address in (("far", "10.0.0.9"), ("odd", "10.0.0.9 GET")):
        gateway.http.get("/nope", headers={"x-request-id": name, "x-forwarded-for": address})
    assert logged("far").startswith("10.0.0.9 GET '") and logged("odd").startswith("- GET '")


def test_a_stream_that_fails_or_is_left_is_no_success(gateway, fake, logged):
    fake.play([HALF, *[b": pad\n\n"] * 50, CUT], [HALF, HANG])
    post(gateway, "cut", stream=True)
    body, headers = {"messages": HELLO, "stream": True}, {"x-request-id": "left"}
    with gateway.http.stream("POST", CHAT, json=body, headers=headers):
        pass
    assert " 502 " in logged("cut") and " 499 " in logged("left")


@any_mode
def test_a_stream_that_waits_is_kept_alive(gateway, fake, monkeypatch, mode):
    monkeypatch.setattr(streaming, "_QUIET_SECONDS", 0.01)
    fake.play([HALF, HANG])
    body, text = {"messages": HELLO, "stream": True, "guided_decoding": mode}, ""
    with gateway.http.stream("POST", CHAT, json=body) as response:
        chunks = response.iter_text()
        while not text.endswith(": keep-alive\n\n" * 2):
            text += next(chunks)
    events = [each for each in text.split("\n\n")[:-1] if each != ": keep-alive"]
    assert events and all(json.loads(each.removeprefix("data: ")) for each in events)
