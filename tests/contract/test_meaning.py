"""What the model meant reaches the client. `tests/serving` has each rule, with no server."""

import json
from pathlib import Path

import pytest

from harmony_guard.standin import MODEL_NAME
from harmony_guard.standin.topics import TOOLS
from tests.contract.test_replies import both_ways, each_route
from tests.engines.vllm.turns import CALL, CALL_HEADER, QUESTION, THOUGHT, ask
from tests.prompting.cases import shown, text
from tests.servers import replay, script

CASES = list(map(json.loads, (Path(__file__).parents[1] / "default_cases.jsonl").open("rb")))
NEXT = "<|end|><|start|>assistant"
BODIES = [f'{{"city":"{city}"}}' for city in ("Oslo", "Rome", "Bern")]
SAID = "<|channel|>final<|message|>Let me check."
SEVERAL = THOUGHT + SAID + "".join(NEXT + CALL_HEADER + body for body in BODIES) + "<|call|>"


def marked(case):
    is_long = len(case["turns"][0]) > 1000
    return pytest.param(case, id=case["id"], marks=[pytest.mark.slow] * is_long)


@pytest.mark.parametrize("case", list(map(marked, CASES)))
def test_default_case(host, case):
    expect, is_chat = case["expect"], "messages" in case["body"]
    body = {"max_tokens": 200, "return_token_ids": True} if is_chat else {"max_output_tokens": 200}
    response = host.post(case["path"], **body | case["body"], vllm_xargs=replay(*case["turns"]))
    assert response.status_code == expect["status"]
    reply = response.json()
    assert reply["harmony_guard"]["faults"] == []
    assert all(part in response.text for part in expect.get("reply_has", ()))
    assert all(part in text(reply["prompt_token_ids"]) for part in expect.get("prompt_has", ()))
    if "calls" in expect:
        made = [call["function"] for call in reply["choices"][0]["message"]["tool_calls"]]
        assert [[each["name"], json.loads(each["arguments"])] for each in made] == expect["calls"]


@both_ways
@each_route
def test_an_answer_and_several_calls_all_arrive(host, api, stream):
    reply = ask(host, api, stream, vllm_xargs=replay(SEVERAL))
    calls = [("get_weather", body) for body in BODIES]
    assert reply == ("Think first.", "Let me check.", calls, False, {"mode": "guard", "faults": []})


@each_route
def test_without_parallel_calls_the_turn_ends_at_the_first(host, api):
    one = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    one = one if api == "messages" else {"parallel_tool_calls": False}
    reply = ask(host, api, vllm_xargs=replay(SEVERAL), **one)
    assert (reply.content, reply.calls) == ("Let me check.", [("get_weather", BODIES[0])])
    assert [each["kind"] for each in reply.report["interventions"]] == ["wrong_closer"]


@both_ways
@each_route
@pytest.mark.parametrize("room", [2, 99], ids=["at the limit", "with room"])
def test_an_invented_result_ends_the_turn_at_its_call(host, api, stream, room):
    result = "<|end|><|start|>functions.get_weather to=assistant<|channel|>commentary<|message|>Hot"
    xargs = replay(CALL.replace("<|call|>", result), harmony_guard_reserve="off")
    reply = ask(host, api, stream, max_tokens=len(script(CALL)) + room, vllm_xargs=xargs)
    found = [{"kind": "wrong_closer", "position": len(script(CALL)) - 1}]
    report = {"mode": "guard", "faults": [], "interventions": found}
    assert reply == ("Think first.", "", [("get_weather", BODIES[0])], False, report)


@both_ways
@each_route
def test_an_answer_on_commentary_is_the_answer(host, api, stream):
    reply = ask(
        host, api, stream, vllm_xargs=replay("<|channel|>commentary<|message|>Hi<|return|>")
    )
    assert reply == ("", "Hi", [], False, {"mode": "guard", "faults": []})


@both_ways
@each_route
def test_a_stop_string_ends_such_an_answer_and_spares_a_preamble(host, api, stream):
    said = "<|channel|>commentary<|message|>One, two. Three."
    stop = {"stop_sequences" if api == "messages" else "stop": ["wo. T"]}
    reply = ask(host, api, stream, vllm_xargs=replay(said + "<|return|>"), **stop)
    assert reply == ("", "One, t", [], False, {"mode": "guard", "faults": []})
    turn = said + NEXT + CALL_HEADER + BODIES[0] + "<|call|>"
    reply = ask(host, api, stream, vllm_xargs=replay(turn), **stop)
    assert (reply.content, len(reply.calls)) == ("One, two. Three.", 1)


@both_ways
@each_route
def test_a_call_on_final_is_that_call(host, api, stream):
    more = {"logprobs": True, "top_logprobs": 2} if host.pid and api == "chat" else {}
    turn = CALL.replace("commentary", "final <|constrain|>commentary")
    reply = ask(host, api, stream, vllm_xargs=replay(turn), **more)
    found = [{"kind": "bad_header", "position": len(script(THOUGHT)) + 2}]
    report = {"mode": "guard", "faults": [], "interventions": found}
    assert reply == ("Think first.", "", [("get_weather", BODIES[0])], False, report)


@both_ways
@pytest.mark.parametrize("stop", [[], ["never"]])
def test_logprobs_stay_with_their_tokens_after_a_mended_header(server, stream, stop):
    turn = CALL.replace("commentary", "final <|constrain|>commentary")
    body = {"messages": QUESTION, "tools": TOOLS, "logprobs": True, "top_logprobs": 0, "stop": stop}
    body |= {"vllm_xargs": replay(turn), "return_tokens_as_token_ids": True}
    path = "/v1/chat/completions"
    chunks = list(server.stream(path, **body)) if stream else [server.json(path, **body)]
    scored = [(c["logprobs"] or {"content": []})["content"] for k in chunks for c in k["choices"]]
    tokens = [f"token_id:{token}" for token in script(BODIES[0] + "<|call|>")]
    entries = [each for part in scored for each in part]
    assert [each["token"] for each in entries[-len(tokens) :]] == tokens
    assert all(-999 < each["logprob"] <= 0 for each in entries)
    assert sum(each["logprob"] == 0 for each in entries[-len(tokens) :]) < 2


def test_after_a_prefill_a_missing_tool_is_called_as_written(host):
    turn = " Now." + NEXT + CALL_HEADER.replace("get_weather", "get_user") + "{}<|call|>"
    tools = [{"type": "function", "function": {"name": "delete_user"}}]
    body = {"continue_final_message": True, "add_generation_prompt": False, "tools": tools}
    messages = [*QUESTION, {"role": "assistant", "content": "Let me check."}]
    reply = host.chat(messages=messages, vllm_xargs=replay(turn), **body)
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "get_user"
    assert reply["harmony_guard"]["faults"] == ["unknown_function"]


@both_ways
@each_route
def test_a_fraction_in_a_strict_integer_is_not_scaled(host, api, stream):
    schema = {"properties": {"n": {"enum": [7, 750]}}, "additionalProperties": False}
    tools = [{"function": {"name": "get_weather", "parameters": schema, "strict": True}}]
    xargs = replay(CALL_HEADER + '{"n":7.5}<|call|>', replay_resumes=1)
    more = {"logprobs": True} if host.pid and api == "chat" else {}
    reply = ask(host, api, stream, tools, vllm_xargs=xargs, **more)
    assert json.loads(reply.calls[0][1]) == {"n": 7} and reply.report["faults"] == []


def test_an_answer_before_a_call_goes_back_into_the_prompt_with_its_reasoning(host):
    tools = [{"type": "function", "name": "get_weather"}]
    body = {"input": "Hi", "tools": tools, "vllm_xargs": replay(SEVERAL)}
    *events, last = host.stream("/v1/responses", **body)
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    for items in (host.json("/v1/responses", **body)["output"], last["response"]["output"], done):
        prompt = text(shown("/v1/responses", {"input": items}).tokens)
        assert "Think first." in prompt and "commentary<|message|>Let me check." in prompt


def test_a_long_integer_comes_back_with_its_digits(host):
    schema = {"type": "object", "properties": {"wei": {"const": 10**20 + 1}}}
    tools = [{"type": "function", "name": "pay", "parameters": schema}]
    body = {"model": MODEL_NAME, "input": "Pay.", "tools": tools, "max_output_tokens": 1}
    assert host.json("/v1/responses", **body)["tools"][0]["parameters"] == schema
