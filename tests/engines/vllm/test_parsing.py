"""The tolerant parser and the report, where the plugin has more than the gateway."""

import json

import openai
import pytest

from harmony_guard import TurnSpec, parse
from harmony_guard.standin import MODEL_NAME
from harmony_guard.standin.topics import TOOLS
from tests.engines.vllm.turns import ANSWER, BROKEN, CALL, QUESTION, THOUGHT, ask
from tests.servers import replay, script


@pytest.mark.needs_vllm(0, 35, why="logprobs in Responses")
@pytest.mark.parametrize("turn", [ANSWER, CALL])
def test_usage_and_logprobs_equal_stock(server, turn):
    def figures(mode):
        xargs = replay(turn, harmony_guard=mode)
        chat = server.chat(tools=TOOLS, logprobs=True, vllm_xargs=xargs)
        *_, last = server.stream(
            "/v1/chat/completions",
            messages=QUESTION,
            tools=TOOLS,
            stream_options={"include_usage": True},
            vllm_xargs=xargs,
        )
        response = server.json(
            "/v1/responses",
            input="Hi",
            tools=[{"type": "function", **tool["function"]} for tool in TOOLS],
            include=["message.output_text.logprobs"],
            vllm_xargs=xargs,
        )
        messages = [item for item in response["output"] if item["type"] == "message"]
        return (
            [chat["usage"], last["usage"], response["usage"]],
            [entry["token"] for entry in chat["choices"][0]["logprobs"]["content"]],
            [entry["bytes"] for item in messages for entry in item["content"][0]["logprobs"]],
        )

    assert figures("guard") == figures("repair") == figures("off")


def test_each_choice_has_its_own_faults(server):
    xargs = {"harmony_guard": "repair"}
    body = {"n": 12, "seed": 0, "temperature": 1.6, "max_tokens": 60, "vllm_xargs": xargs}
    reply = server.chat(messages=QUESTION, **body)
    expected = [
        list(dict.fromkeys(fault.kind for fault in parse(choice["token_ids"], TurnSpec()).faults))
        for choice in reply["choices"]
    ]
    assert reply["harmony_guard"]["faults_by_choice"] == expected and any(expected)
    *_, last = server.stream("/v1/chat/completions", messages=QUESTION, **body)
    assert last["harmony_guard"]["faults_by_choice"] == expected


def test_the_openai_client_reads_the_responses_and_the_report(server):
    client = openai.OpenAI(base_url=server.url + "/v1", api_key="unused")
    extra = {
        "model": MODEL_NAME,
        "extra_body": {"vllm_xargs": replay(BROKEN, harmony_guard="repair")},
    }
    report = {"mode": "repair", "faults": ["bad_header"]}

    completion = client.chat.completions.create(messages=QUESTION, **extra)
    assert completion.harmony_guard == report
    with client.chat.completions.stream(messages=QUESTION, **extra) as stream:
        streamed = stream.get_final_completion()
    response = client.responses.create(input="Hi", **extra)
    assert response.harmony_guard == report
    with client.responses.stream(input="Hi", **extra) as stream:
        streamed_response = stream.get_final_response()
    assert {
        completion.choices[0].message.content,
        streamed.choices[0].message.content,
        response.output_text,
        streamed_response.output_text,
    } == {"It is sunny. 🫙"}


@pytest.mark.parametrize(
    ("turn", "outcome", "kind"),
    [
        (BROKEN, "repaired", "bad_header"),
        ("<|channel|>analysis<|message|>Zanzibar<|return|>", "unusable", "no_answer"),
        (THOUGHT + "<|channel|>final<|message|>Zanzibar", "truncated", "truncated"),
    ],
)
def test_counters_follow_the_report_and_no_text_leaks(server, turn, outcome, kind):
    def counts():
        return (
            server.metric("harmony_guard_requests_total", mode="repair", outcome=outcome),
            server.metric("harmony_guard_faults_total", mode="repair", kind=kind),
        )

    requests, faults = counts()
    for _ in range(3):
        xargs = replay(turn, harmony_guard="repair")
        report = ask(server, "chat", max_tokens=len(script(turn)), vllm_xargs=xargs).report
    assert counts() == (requests + 3, faults + 3)
    assert "Zanzibar" not in json.dumps(report) + server.log() + server.http.get("/metrics").text
