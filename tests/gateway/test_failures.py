"""Bad requests, a failing upstream, a client that leaves, and keys."""

import asyncio
import json
import socket
from contextlib import ExitStack, asynccontextmanager

import httpx
import psutil
import pytest
from starlette.responses import JSONResponse, RedirectResponse, Response, StreamingResponse

from harmony_guard.apis.chat import ChatWriter
from harmony_guard.gateway.adapters.base import Adapter
from harmony_guard.gateway.admission import MAX_BODY_MIB
from harmony_guard.gateway.leases import Lease
from tests.engines.vllm.turns import ANSWER, THOUGHT
from tests.gateway import hosting
from tests.gateway.fake import CONTEXT, CUT, EOF, HANG, FakeEngine
from tests.judge import ids

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello!"}]
HALF = THOUGHT + "<|channel|>final<|message|>It is"
REJECT = {"harmony_guard_unenforceable": "reject"}
KEY = "sk-do-not-show"

any_mode = pytest.mark.parametrize("mode", ["guard", "off"])


def problem(response):
    return response.status_code, response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logprobs": True}, "does not support 'logprobs'"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"guided_decoding": {"backend": "harmony_guard", "regex": "a"}}, "guided_decoding.regex"),
        ({"vllm_xargs": {"harmony_guard_spec": "{}"}}, "vllm_xargs.harmony_guard_spec"),
        ({"vllm_xargs": {"harmony_guard": "maybe"}}, "vllm_xargs.harmony_guard is 'maybe'"),
        ({"vllm_xargs": [1]}, "JSON object"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "it has no 'role'"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "use tool_calls"),
        ({"messages": [{"role": "user", "content": "a" * 1_200_000}]}, "maximum context length"),
        ({"messages": [{"role": "system", "content": " " * 1_200_000}]}, "maximum context length"),
        ({"messages": [{"role": "user", "content": "a " * CONTEXT}]}, "maximum context length"),
        ({"tools": [{"type": "web_search"}]}, "cannot run the hosted tool"),
        ({"tool_choice": "required", "vllm_xargs": REJECT}, "no tools were offered"),
        ({"structured_outputs": {"regex": "("}, "vllm_xargs": REJECT}, "response_format"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
    ],
)
def test_a_bad_request_is_told_why(gateway, fake, fields, cause):
    before = gateway.metric("harmony_guard_requests_total", outcome="rejected")
    status, message = problem(gateway.post(CHAT, **{"messages": HELLO, "stream": True} | fields))
    assert status == 400 and cause in message and not fake.requests
    assert gateway.metric("harmony_guard_requests_total", outcome="rejected") == before + 1


def test_a_field_that_has_no_effect_is_listed_unless_it_asks_for_nothing(gateway, fake):
    fake.play(ANSWER)
    idle = {"logprobs": False, "audio": None, "service_tier": "auto", "best_of": 1, "stop": ""}
    reply = gateway.chat(user="me", store=False, brand_new=1, thinking_token_budget=-1, **idle)
    report = {"mode": "guard", "faults": [], "ignored": ["user", "store", "brand_new"]}
    assert reply["harmony_guard"] == report


@pytest.mark.parametrize("field", ["previous_response_id", "background"])
def test_it_stores_no_responses(gateway, field):
    status, message = problem(gateway.post("/v1/responses", input="Hi", **{field: "yes"}))
    assert status == 400 and "stores nothing" in message and field in message


def test_each_api_has_its_own_errors_before_a_stream_and_inside_one(gateway, fake):
    long = [{"role": "user", "content": "a " * CONTEXT}]
    assert "prompt is too long" in problem(gateway.post("/v1/messages", messages=long))[1]
    *_, failed = gateway.stream("/v1/responses", input=long)
    assert failed["response"]["error"]["code"] == "context_length_exceeded"

    fake.play(*[[HALF, *[b": pad\n\n"] * 50, CUT]] * 2)
    *_, failed = gateway.stream("/v1/responses", input=HELLO)
    assert (failed["type"], failed["response"]["error"]["code"]) == (
        "response.failed",
        "server_error",
    )
    *_, failed = gateway.stream("/v1/messages", messages=HELLO)
    assert (failed["type"], failed["error"]["type"]) == ("error", "api_error")


@pytest.mark.parametrize("body", [b"", b"[]", b'{"a": "\xff"}', b"[" * 5000])
def test_a_body_that_is_no_json_object(gateway, body):
    assert gateway.http.post(CHAT, content=body).status_code == 400


@pytest.mark.parametrize(("path", "status"), [("/v1/embeddings", 404), ("/v1/models", 405)])
def test_another_route_is_told_which_there_are(gateway, path, status):
    assert problem(gateway.post(path))[0] == status and CHAT in problem(gateway.post(path))[1]


def test_a_body_may_be_as_large_as_stated_and_no_larger(gateway, fake):
    fake.play(ANSWER)
    body = json.dumps({"messages": HELLO}).encode().ljust(MAX_BODY_MIB << 20)
    assert gateway.http.post(CHAT, content=body).is_success
    assert problem(gateway.http.post(CHAT, content=iter([body, b" "])))[0] == 413


def test_mode_off_passes_both_ways_untouched(gateway, fake):
    body = b'{ "guided_decoding": "off", "logprobs": true, "anything": 1.50 }'
    for status, reply in ((200, b'{"choices": [ ]}'), (500, b"It broke.")):
        fake.play(Response(reply, status))
        response = gateway.http.post(CHAT, content=body)
        assert (fake.requests[-1], response.status_code, response.content) == (body, status, reply)
    fake.play([events := b": ping\n\ndata: { }\n\ndata: [DONE]\n\n", EOF])
    assert gateway.http.post(CHAT, content=body).content == events


@any_mode
@pytest.mark.parametrize("ending", [CUT, EOF, b'data: {"error": {"message": "No memory."}}\n\n'])
def test_a_stream_that_breaks_off_ends_in_an_error(gateway, fake, mode, ending):
    fake.play([HALF, *[b": pad\n\n"] * 50, ending, EOF])
    response = gateway.post(CHAT, messages=HELLO, stream=True, guided_decoding=mode)
    if response.status_code != 502:  # It may all have come in one piece.
        events = [line for line in response.text.splitlines() if line.startswith("data: ")]
        *chunks, last = (json.loads(event[6:]) for event in events)
        assert "error" in last and not any(c["choices"][0]["finish_reason"] for c in chunks)


@pytest.mark.parametrize(
    ("script", "status", "cause"),
    [
        ([HALF, CUT], 502, "broke off"),
        ([HALF, EOF], 502, "broke off"),
        ([HALF, b'data: {"choices": [{"finish_reason": "abort"}]}\n\n'], 502, "abort"),
        ([HALF, b"data: <html>\n\n"], 502, "not in its API's shape"),
        ([HALF, b'data: {"error": {"code": 503, "message": "Busy."}}\n\n'], 503, "Busy."),
        ([HALF, b'data: {"error": {"code": [], "message": "Odd."}}\n\n'], 502, "Odd."),
        (Response("Oh no.", 500), 502, "Oh no."),
        (JSONResponse({"error": {"message": "No such model."}}, 404), 404, "No such model."),
        (Response(status_code=401), 502, "HARMONY_GUARD_UPSTREAM_KEY"),
        (RedirectResponse("/v1/completions"), 502, "redirect"),
    ],
)
def test_a_whole_reply_is_never_half_a_turn(gateway, fake, script, status, cause):
    fake.play(script, ANSWER)
    before = gateway.metric("harmony_guard_requests_total", outcome="unfinished")
    found, message = problem(gateway.post(CHAT, messages=HELLO))
    assert found == status and cause in message
    assert gateway.metric("harmony_guard_requests_total", outcome="unfinished") == before + 1


@any_mode
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("so_far", [[], [HALF]], ids=["at once", "later"])
def test_a_client_that_leaves_cancels_its_request(gateway, fake, mode, stream, so_far):
    fake.play([*so_far, HANG])
    body = json.dumps({"messages": HELLO, "stream": stream, "guided_decoding": mode})
    with socket.create_connection(("127.0.0.1", httpx.URL(gateway.url).port)) as client:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        assert fake.hanging.wait(60) and not fake.was_left.is_set()
    assert fake.was_left.wait(60)


def test_dropped_streams_leave_no_connection_behind(own_fake):
    tokens = ids("<|channel|>analysis<|message|>Hm.<|start|>")
    ends_at_its_stray = Response(ChatWriter.frame([{"choices": [{"token_ids": tokens}]}]))
    with hosting.gateway(own_fake.url) as gateway:
        for _ in range(20):
            own_fake.play(ends_at_its_stray, "<|start|>assistant" + HALF + "<|return|>")
            assert gateway.chat()["harmony_guard"]["interventions"]
        address = ("127.0.0.1", httpx.URL(own_fake.url).port)
        assert sum(each.raddr == address for each in psutil.Process().net_connections()) <= 2


@pytest.mark.parametrize("so_far", [[], [HALF]], ids=["at once", "later"])
def test_a_silent_upstream_gives_a_504(own_fake, so_far):
    with hosting.gateway(own_fake.url, timeout=0.2) as gateway:
        own_fake.play([*so_far, HANG])
        response = gateway.post(CHAT, messages=HELLO, stream=True)
    assert so_far or response.status_code == 504
    assert json.loads(response.text.rpartition("data: ")[2])["error"]["code"] == 504


def test_the_wait_for_a_slot_counts_towards_the_time_out(own_fake, monkeypatch):
    """The slot comes in time, and so would the reply, but the two together take too long."""

    @asynccontextmanager
    async def slow_lease(*_):
        await asyncio.sleep(waits.pop())
        yield Lease()

    async def slow_reply():
        await asyncio.sleep(0.2)
        yield ChatWriter.frame([{"choices": [{"token_ids": ids(ANSWER), "finish_reason": "stop"}]}])

    waits = [0.2, 600]
    monkeypatch.setattr(Adapter, "lease", slow_lease)
    with hosting.gateway(own_fake.url, timeout=0.3) as gateway:
        own_fake.play(StreamingResponse(slow_reply()))
        for _ in range(2):
            status, message = problem(gateway.post(CHAT, messages=HELLO))
            assert status == 504 and "no slot" in message


def test_an_upstream_that_goes_down_gives_a_502():
    engine, upstream = FakeEngine(), ExitStack()
    with upstream, hosting.gateway(upstream.enter_context(hosting.hosted(engine.app))) as gateway:
        assert gateway.is_healthy()
        engine.is_healthy = False
        assert not gateway.is_healthy()
        upstream.close()
        for mode in ("guard", "off"):
            status, message = problem(gateway.post(CHAT, messages=HELLO, guided_decoding=mode))
            assert status == 502 and "cannot be reached" in message
        assert gateway.http.get("/v1/models").status_code == 502


@any_mode
@pytest.mark.parametrize("step", ["send", "receive", "aclose"])
def test_any_error_of_a_dying_connection_gives_a_502(own_fake, monkeypatch, mode, step):
    """anyio has raised AttributeError here, which httpx passes on as it is."""

    async def fail(*_, **__):
        raise AttributeError("'NoneType' object has no attribute 'call_soon'")

    with hosting.gateway(own_fake.url) as gateway, monkeypatch.context() as patch:
        own_fake.play([HALF, CUT], [HALF, CUT])
        patch.setattr(f"anyio._backends._asyncio.SocketStream.{step}", fail)
        response = gateway.post(CHAT, messages=HELLO, guided_decoding=mode)
    told = json.loads(response.text.rpartition("data: ")[2])["error"]
    assert told["code"] == 502 and "broke off" in told["message"]


def test_each_side_has_its_own_key_and_neither_is_shown(own_fake, monkeypatch, caplog):
    monkeypatch.setenv("HARMONY_GUARD_UPSTREAM_KEY", KEY)
    caplog.set_level("INFO")
    with hosting.gateway(own_fake.url, key="for-clients") as gateway:
        for sent in ("", "Bearer wrong", f"Bearer {KEY}", "Basic for-clients"):
            gateway.http.headers["Authorization"] = sent
            assert problem(gateway.post(CHAT, messages=HELLO))[0] == 401
            assert gateway.http.get("/v1/models").status_code == 401
        assert gateway.is_healthy() and gateway.http.get("/metrics").is_success

        assert gateway.http.get("/v1/models", headers={"x-api-key": "for-clients"}).is_success
        gateway.http.headers["Authorization"] = "Bearer for-clients"
        for mode in ("off", "guard"):
            own_fake.play(Response(f"{KEY} is over its quota", 500, {"Set-Cookie": "a=b"}))
            response = gateway.post(CHAT, messages=HELLO, guided_decoding=mode)
            assert "*** is over its quota" in response.text
    assert {each["Authorization"] for each in own_fake.headers} == {f"Bearer {KEY}"}
    assert "Cookie" not in own_fake.headers[-1]
    assert caplog.text and KEY not in caplog.text and "for-clients" not in caplog.text
