"""Requests that are too long or too deep, and long text that is neither."""

import json

import pytest

from harmony_guard.standin import MODEL_NAME
from tests.engines.vllm.turns import ANSWER
from tests.prompting.cases import HELLO
from tests.servers import replay

CHAT, RESPONSES, MESSAGES = PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages"

each_route = pytest.mark.parametrize("path", PATHS)


def asking(path, text="Hi", **more):
    messages = [{"role": "system", "content": text}, HELLO]
    return (
        {"input": messages, **more}
        if path == RESPONSES
        else {"messages": messages, "max_tokens": 99, **more}
    )


@each_route
@pytest.mark.parametrize("text", ["\n" * 3_000_000, "so " * 140_000], ids=["newlines", "words"])
@pytest.mark.parametrize("prompt", ["fix", "report"])
def test_an_overflow_is_told_in_the_words_that_clients_know(host, path, text, prompt):
    response = host.post(path, **asking(path, text, vllm_xargs={"harmony_guard_prompt": prompt}))
    words = "prompt is too long" if path == MESSAGES else "maximum context length"
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_a_stream_of_responses_tells_of_it_as_an_event(host):
    *_, last = host.stream(RESPONSES, **asking(RESPONSES, "so " * 140_000))
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_a_prompt_that_does_not_fit_can_still_be_counted(host):
    short, long = (
        host.json(f"{MESSAGES}/count_tokens", messages=[HELLO], system="so" + " so" * more)
        for more in (0, 300_000)
    )
    assert long["input_tokens"] == short["input_tokens"] + 300_000


@each_route
@pytest.mark.parametrize(
    "words", ["กรุณาตอบเป็นภาษาไทย", "请用简体中文回答", "日本語で答えてください"]
)
def test_instructions_need_no_spaces(host, path, words):
    reply = host.json(path, **asking(path, words * 400, vllm_xargs=replay(ANSWER)))
    assert reply["harmony_guard"] == {"mode": "guard", "faults": []}


@each_route
@pytest.mark.parametrize("depth", [60, 300, 990])
@pytest.mark.parametrize("field", ["tools", "vllm_xargs"])
def test_no_depth_is_a_failure_of_the_server(host, path, depth, field):
    tool = {"name": "f", "input_schema" if path == MESSAGES else "parameters": "DEEP"}
    tool = {
        CHAT: {"type": "function", "function": tool},
        RESPONSES: {"type": "function", **tool},
    }.get(path, tool)
    body = asking(path, **{field: [tool] if field == "tools" else {"a": "DEEP"}})
    deep = '{"type":"object","properties":{"a":' * (depth // 2) + "{}" + "}}" * (depth // 2)
    content = json.dumps({"model": MODEL_NAME, **body}).replace('"DEEP"', deep)
    response = host.http.post(path, content=content, headers={"Content-Type": "application/json"})
    assert response.status_code in (200, 400), response.text
