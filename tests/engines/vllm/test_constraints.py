"""Tool choice, strict tools, response formats and a client's own tag, on a real server."""

import json

import jsonschema
import pytest

from harmony_guard import TurnSpec
from harmony_guard.decoding.export import Export
from harmony_guard.standin.topics import TOOLS
from tests import judge
from tests.engines.vllm.turns import ANSWER, APIS, CALL, QUESTION, THOUGHT, ask
from tests.servers import replay, script

SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["C", "F"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
    },
    "required": ["unit", "days"],
    "additionalProperties": False,
}


def tool(name="forecast", parameters=SCHEMA, strict=True):
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, "strict": strict},
    }


@pytest.mark.parametrize("api", APIS)
def test_a_required_strict_call_holds_its_schema(server, api):
    choice = {"type": "any"} if api == "messages" else "required"
    for _ in range(4):
        reply = ask(server, api, tools=[tool()], tool_choice=choice, max_tokens=600)
        ((name, arguments),) = reply.calls
        assert name == "forecast" and reply.report["faults"] == []
        jsonschema.validate(json.loads(arguments), SCHEMA)


def test_a_named_tool_leaves_only_its_call_and_none_leaves_no_call(server):
    named = {"type": "function", "function": {"name": "get_time"}}
    reply = ask(server, "chat", tool_choice=named, vllm_xargs=replay(CALL))
    assert [name for name, _ in reply.calls] == ["get_time"]
    named = {"type": "function", "name": "get_time"}
    reply = ask(server, "responses", tool_choice=named, vllm_xargs=replay(ANSWER))
    assert [name for name, _ in reply.calls] == ["get_time"]
    reply = ask(server, "chat", tool_choice="none", vllm_xargs=replay(CALL))
    assert reply.calls == [] and reply.content


FORMAT = {"type": "json_schema", "name": "weather", "schema": SCHEMA}


@pytest.mark.parametrize(
    ("api", "body", "good"),
    [
        ("chat", {"response_format": {"type": "json_object"}}, '{"any": 1}'),
        (
            "chat",
            {"response_format": {"type": "json_schema", "json_schema": FORMAT}},
            '{"unit": "C", "days": 2}',
        ),
        ("responses", {"text": {"format": FORMAT}}, '{"unit": "C", "days": 2}'),
        ("chat", {"structured_outputs": {"json": json.dumps(SCHEMA)}}, '{"unit":"F","days":7}'),
        ("chat", {"structured_outputs": {"regex": "[0-9]{3}"}}, "123"),
        ("chat", {"structured_outputs": {"choice": ["wet", "dry"]}}, "dry"),
        ("chat", {"structured_outputs": {"grammar": 'root ::= "a" | "b" "c"'}}, "bc"),
    ],
)
def test_a_format_constrains_the_answer_and_leaves_reasoning_and_calls(server, api, body, good):
    turn = f"{THOUGHT}<|channel|>final<|message|>{good}<|return|>"
    reply = ask(server, api, vllm_xargs=replay(turn), **body)
    assert reply[:2] == ("Think first.", good) and reply.on_output == {
        "mode": "guard",
        "faults": [],
    }
    assert not ask(server, api, vllm_xargs=replay(ANSWER), **body).content.startswith("It")
    assert ask(server, api, vllm_xargs=replay(CALL), **body).calls


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat", {"response_format": {"type": "json_schema", "json_schema": FORMAT}}),
        ("responses", {"text": {"format": FORMAT}}),
        ("messages", {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
    ],
)
def test_a_preamble_stays_out_of_content_that_has_a_format(server, api, body, stream):
    good = '{"unit":"C","days":2}'
    preamble = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    xargs = replay(f"{THOUGHT}{preamble}<|channel|>final<|message|>{good}<|return|>")
    reply = ask(server, api, stream, vllm_xargs=xargs, **body)
    assert reply[:2] == ("Think first.\nOne moment.", good)
    assert reply.on_output == {"mode": "guard", "faults": []}
    assert ask(server, api, stream, vllm_xargs=xargs).content == f"One moment.\n{good}"


def test_a_clients_tag_for_the_answer_is_honoured(server):
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": "Only this."}}
    reply = ask(server, "chat", tools=[], response_format=tag, vllm_xargs=replay(ANSWER))
    assert reply.content == "Only this." and reply.report["stood_down"] == "structural_tag"


@pytest.mark.needs_vllm(0, 35, why="its xgrammar to run an export")
def test_a_clients_tag_for_the_whole_turn_is_not_wrapped(server):
    tag = Export(TurnSpec(TOOLS)).structural_tag()
    reply = server.chat(
        tools=TOOLS, structured_outputs={"structural_tag": tag}, vllm_xargs=replay(CALL)
    )
    assert reply["choices"][0]["token_ids"] == script(CALL)
    assert reply["harmony_guard"]["faults"] == []


@pytest.mark.needs_vllm(0, 35, why="its xgrammar to run an export")
def test_the_exported_tag_keeps_a_stock_server_well_formed(plain_server):
    tag = Export(TurnSpec([*TOOLS, tool()], ["python", "browser"])).structural_tag()
    prompt = plain_server.chat(messages=QUESTION, tools=TOOLS, max_tokens=1)["prompt_token_ids"]
    choices = plain_server.json(
        "/v1/completions",
        prompt=prompt,
        n=40,
        seed=0,
        temperature=1.5,
        max_tokens=120,
        return_token_ids=True,
        structured_outputs={"structural_tag": tag},
    )["choices"]
    names = ["get_weather", "get_time", "search_docs", "forecast"]
    finished = [choice["token_ids"] for choice in choices if choice["finish_reason"] == "stop"]
    assert len(finished) > 20
    for tokens in finished:
        verdict = judge.verdict(tokens, names, ["python", "browser"])
        assert verdict is None or "utf-8" in verdict.lower(), judge.raw(tokens)


def nested(depth):
    schema = {"type": "string"}
    for _ in range(depth):
        schema = {"type": "object", "properties": {"a": schema}}
    return schema


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"tools": [tool(f"t{i}", {}, False) for i in range(1025)]}, "the limit is 1024"),
        ({"tools": [tool(parameters=nested(70))]}, "tool 'forecast'"),
        ({"tools": [tool(parameters={"description": "x" * 2**20})]}, "tool 'forecast'"),
        ({"structured_outputs": {"json": "{"}}, "not valid JSON"),
    ],
)
def test_a_request_past_a_limit_gets_a_400_even_as_a_stream(server, body, cause):
    response = server.post("/v1/chat/completions", messages=QUESTION, stream=True, **body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "missing"}])
def test_a_tool_choice_that_no_tool_meets_gets_a_400(server, choice):
    assert server.post("/v1/responses", input="Hi", tool_choice=choice).status_code == 400
