"""The model is shown what was sent, and the client gets what it asked for, on both hosts."""

import json
from pathlib import Path

import pytest

from harmony_guard.standin import MODEL_NAME
from tests.contract.test_prompts import CHAT, LIMITS, MESSAGES, RESPONSES
from tests.contract.test_replies import PREAMBLE, both_ways, each_route
from tests.engines.vllm.turns import ANSWER, CALL, CALL_HEADER, QUESTION, THOUGHT, ask
from tests.prompting.cases import check_expectation, shown, text
from tests.servers import replay, script

CASES = list(map(json.loads, (Path(__file__).parents[1] / "request_cases.jsonl").open("rb")))
FUNCTION = {"name": "get_weather", "parameters": {"type": "object"}}
BODIES = {
    CHAT: {"messages": QUESTION, "tools": [{"type": "function", "function": FUNCTION}]},
    RESPONSES: {"input": QUESTION, "tools": [{"type": "function", **FUNCTION}]},
    MESSAGES: {
        "messages": QUESTION,
        "tools": [{"name": "get_weather", "input_schema": {"type": "object"}}],
    },
}
each_path = pytest.mark.parametrize("path", BODIES)


def post(host, path, body):
    """In ASCII, as a lone surrogate must be sent."""
    content = json.dumps({"model": MODEL_NAME, LIMITS[path]: 200} | body)
    return host.http.post(path, content=content, headers={"Content-Type": "application/json"})


def check_case(host, case, folder, **more):
    expect, record = case["expect"], folder / "prompt"
    xargs = replay(*case.get("turns", [ANSWER]), record_prompt=str(record))
    xargs |= case["body"].get("vllm_xargs", {})
    xargs |= {"record_turn": 1} if "later_prompts_lack" in expect else {}
    body = case["body"] | more | {"vllm_xargs": xargs}
    body |= {"max_completion_tokens": None} if "max_tokens" in body else {}
    response = post(host, case["path"], body)
    assert response.status_code == expect["status"], response.text
    assert all(part in response.text for part in expect.get("reply_has", ())), response.text
    assert not any(part in response.text for part in expect.get("reply_lacks", ()))
    prompt = json.loads(record.read_text())
    check_expectation(prompt, {"prompt_lacks": expect.get("later_prompts_lack", ())} | expect)


def test_each_known_case(host, tmp_path, subtests):
    for case in CASES:
        if ("plugin" if host.pid else "gateway") in case["hosts"] and "before" not in case:
            with subtests.test(case["id"]):
                (folder := tmp_path / case["id"]).mkdir()
                check_case(host, case, folder)


def test_mode_off_delivers_calls_with_no_flag_for_tools(server, plain_server):
    for each in (server, plain_server):
        assert "enable_auto_tool_choice" not in each.log()
        for api in ("chat", "responses", "messages"):
            for stream in (False, True):
                reply = ask(each, api, stream, vllm_xargs=replay(CALL, harmony_guard="off"))
                [(name, arguments)] = reply.calls
                assert (name, json.loads(arguments)) == ("get_weather", {"city": "Oslo"})
                assert reply.report is None


def final(host, path, stream, **body):
    """The reply, or of a stream what tells how it ended."""
    body = BODIES[path] | {LIMITS[path]: 200} | body
    if not stream:
        return host.json(path, **body)
    if path == CHAT:
        *_, last, usage = host.stream(path, stream_options={"include_usage": True}, **body)
        return last | {"usage": usage["usage"]}
    *_, change, last = host.stream(path, **body)
    return last["response"] if path == RESPONSES else change["delta"] | change


def ending(reply):
    usage, (choice, *_) = reply["usage"], reply.get("choices", [reply])
    details = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    return (
        choice.get("finish_reason") or reply.get("stop_reason") or reply["status"],
        reply.get("incomplete_details"),
        usage.get("prompt_tokens") or usage["input_tokens"],
        usage.get("completion_tokens") or usage["output_tokens"],
        details.get("reasoning_tokens"),
    )


ENDINGS = {
    "an answer": {"vllm_xargs": replay(ANSWER)},
    "a preamble and a call": {"vllm_xargs": replay(PREAMBLE + CALL_HEADER + '{"a":1}<|call|>')},
    "a withheld call": {"vllm_xargs": replay(CALL.replace("weather", "user"), ANSWER)},
    "no item": {
        "vllm_xargs": replay("<|channel|>final<|message|><|return|>", harmony_guard="repair")
    },
    "an empty call": {"vllm_xargs": replay(CALL_HEADER + "<|call|>", harmony_guard="repair")},
    "a cut call": {
        "vllm_xargs": replay(CALL, harmony_guard_reserve="off"),
        "limit": len(script(CALL)) - 3,
    },
}


@both_ways
@each_path
def test_usage_and_finish_reasons_are_equal(server, gateway_to_vllm, path, stream):
    for name, body in ENDINGS.items():
        body = {"vllm_xargs": body["vllm_xargs"], LIMITS[path]: body.get("limit", 200)}
        ours, theirs = (ending(final(h, path, stream, **body)) for h in (server, gateway_to_vllm))
        assert ours == theirs, name
        assert (ours[0] in ("length", "incomplete", "max_tokens")) == (name == "a cut call")


def test_a_stream_announces_a_call_with_an_empty_body(host):
    xargs = replay(CALL_HEADER + "<|call|>", harmony_guard="repair")
    events = host.stream(RESPONSES, **BODIES[RESPONSES], vllm_xargs=xargs)
    items = [(each["type"], each["item"]["name"]) for each in events if "item" in each]
    assert items == [
        (f"response.output_item.{stage}", "get_weather") for stage in ("added", "done")
    ]


def test_messages_keeps_each_block_in_its_place_and_each_number_as_written(host):
    turn = PREAMBLE + THOUGHT + CALL_HEADER + '{"n":1e999,"m":0.10000000000000000001}<|call|>'
    response = post(host, MESSAGES, BODIES[MESSAGES] | {"vllm_xargs": replay(turn)})
    assert response.headers["Content-Type"] == "application/json"
    assert '{"n":1e999,"m":0.10000000000000000001}' in response.text
    kinds = [block["type"] for block in response.json()["content"]]
    assert kinds == ["thinking", "text", "thinking", "tool_use"]


def test_a_streamed_thinking_block_is_signed_before_it_stops(host):
    events = host.stream(MESSAGES, messages=QUESTION, max_tokens=99, vllm_xargs=replay(ANSWER))
    *_, signed, stop = (each for each in events if each.get("index") == 0)
    assert signed["delta"]["signature"] and stop["type"] == "content_block_stop"


@both_ways
@each_route
def test_reasoning_that_is_not_wanted_is_not_sent(host, api, stream):
    reply = ask(host, api, stream, include_reasoning=False, vllm_xargs=replay(ANSWER))
    assert (reply.reasoning, reply.content) == ("", "It is sunny. 🫙")


def test_a_stream_without_its_reasoning_has_no_gaps(host):
    body = {"include_reasoning": False, "vllm_xargs": replay(PREAMBLE + CALL)}
    events = list(host.stream(RESPONSES, **BODIES[RESPONSES], **body))
    assert "Think" not in json.dumps(events)
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    done = [each for each in events if each["type"] == "response.output_item.done"]
    output = events[-1]["response"]["output"]
    assert [(e["output_index"], e["item"]["id"]) for e in done] == [
        (at, item["id"]) for at, item in enumerate(output)
    ]


@pytest.mark.parametrize("asks", [{"store": False}, {"include": ["reasoning.encrypted_content"]}])
def test_encrypted_content_brings_the_reasoning_back(host, asks):
    body = BODIES[RESPONSES] | {"vllm_xargs": replay(CALL)}
    assert not host.json(RESPONSES, **body)["output"][0].get("encrypted_content")
    events = host.stream(RESPONSES, **body, **asks)
    streamed = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    for thought, call in (streamed, host.json(RESPONSES, **body, **asks)["output"]):
        items = [*QUESTION, thought | {"content": None}, call]
        assert "analysis<|message|>Think first." in text(shown(RESPONSES, {"input": items}).tokens)


def test_a_named_tool_ends_alike(host):
    choice = {"type": "function", "function": {"name": "get_weather"}}
    reply = final(host, CHAT, False, tool_choice=choice, vllm_xargs=replay(CALL))
    assert ending(reply)[0] == "stop" and reply["choices"][0]["message"]["tool_calls"]


THOUGHT_PART = {"type": "reasoning", "reasoning": "So."}
SEARCH = [
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "jars"}},
    {
        "type": "web_search_tool_result",
        "tool_use_id": "s",
        "content": [{"type": "web_search_result", "title": "Nine", "encrypted_content": "AAAA"}],
    },
]
FOREIGN = {
    RESPONSES: {
        "input": [
            *QUESTION,
            {"role": "assistant", "content": [THOUGHT_PART]},
            {"type": "web_search_call", "action": {"query": "jars"}},
            {"type": "mcp_call", "name": "count", "arguments": "{}", "output": "Nine"},
        ]
    },
    MESSAGES: {"messages": [*QUESTION, {"role": "assistant", "content": [THOUGHT_PART, *SEARCH]}]},
}


@pytest.mark.parametrize("mode", ["guard", "repair"])
@pytest.mark.parametrize("path", FOREIGN)
def test_a_history_that_another_server_wrote_goes_on(host, path, mode, tmp_path):
    shows = ["analysis<|message|>So.", "to=functions.web_search", "jars", "Nine"]
    expect = {"status": 200, "prompt_order": shows, "prompt_lacks": ["AAAA", "attachment"]}
    body = FOREIGN[path] | {"vllm_xargs": {"harmony_guard": mode}}
    check_case(host, {"path": path, "body": body, "expect": expect}, tmp_path)


def places(value, path=()):
    """Of each string, but for those that name a kind."""
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(each, (*path, key)) if key not in ("type", "role") else ()
    elif isinstance(value, str):
        yield path


def with_half_a_pair(value, path):
    if not path:
        return value + "\ud83d"
    changed = value.copy()
    changed[path[0]] = with_half_a_pair(value[path[0]], path[1:])
    return changed


SCHEMA = {"type": "object", "properties": {"a": {"anyOf": [{"enum": ["x"]}], "description": "A"}}}
TOOL = {"name": "f", "description": "Does."}
EVERYWHERE = {
    CHAT: {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Go."}]},
            {"role": "assistant", "reasoning": "So.", "content": "Now."},
        ],
        "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
        "user": "u",
        "stop": ["End"],
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            {"type": "function_call", "name": "f", "arguments": "{}", "call_id": "c"},
            {"type": "function_call_output", "call_id": "c", "output": "4"},
        ],
        "tools": [{"type": "function", **TOOL, "parameters": SCHEMA}],
        "metadata": {"key": "value"},
    },
    MESSAGES: {
        "system": "Be brief.",
        "messages": [
            {"role": "user", "content": "Go."},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "t", "name": "f", "input": {"a": "x"}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "t", "content": "4"}],
            },
        ],
        "tools": [TOOL | {"input_schema": SCHEMA}],
    },
}


@each_path
def test_a_lone_surrogate_in_any_text_is_served_with_the_prompts_fixes(host, path, subtests):
    for place in places(EVERYWHERE[path]):
        with subtests.test(str(place)):
            body = with_half_a_pair(EVERYWHERE[path], place) | {LIMITS[path]: 1}
            response = post(host, path, body)
            assert response.status_code == 200, response.text
            assert {"kind": "hidden_schema", "fixed": True} in response.json()["harmony_guard"][
                "prompt"
            ]
