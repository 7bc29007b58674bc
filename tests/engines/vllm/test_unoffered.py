"""Calls to tools that are not on offer, and loops, on a real server."""

import json

import pytest

from harmony_guard.standin.topics import TOOLS, function_tool
from tests import judge
from tests.engines.vllm.test_on_demand import kinds
from tests.engines.vllm.turns import ANSWER, APIS, CALL, CALL_HEADER, PROMPT, QUESTION, THOUGHT, ask
from tests.judge import plain
from tests.servers import replay, script

DELETE = [function_tool("delete_user", "Delete a user.", "name")]
GET_USER = THOUGHT + '<|channel|>commentary to=functions.get_user<|message|>{"name":"Zed"}<|call|>'
PYTHON = THOUGHT + "<|channel|>analysis to=python code<|message|>print('Zed')<|call|>"
SEARCH = THOUGHT + ' to=browser.search<|channel|>commentary json<|message|>{"query":"Zed"}<|call|>'
AT = len(script(THOUGHT))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("turn", "kind"),
    [(GET_USER, "unknown_function"), (PYTHON, "unoffered_tool"), (SEARCH, "unoffered_tool")],
    ids=["function", "python", "browser"],
)
def test_the_call_is_withheld_and_the_turn_goes_on(server, api, stream, turn, kind):
    reply = ask(server, api, stream, DELETE, vllm_xargs=replay(turn, ANSWER))
    report = {"mode": "guard", "faults": [], "interventions": [{"kind": kind, "position": AT}]}
    assert reply._replace(reasoning="") == ("", "It is sunny. 🫙", [], False, report)
    assert reply.reasoning.replace("\n", "") == "Think first." * 2


@pytest.mark.parametrize("mask", ["on-demand", "always"])
@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_is_one_well_formed_turn_and_usage_counts_what_was_sampled(
    server, stream, mask
):
    body = {
        "messages": QUESTION,
        "tools": TOOLS,
        "n": 3,
        "logprobs": True,
        "return_token_ids": True,
    }
    body["vllm_xargs"] = replay(PYTHON, GET_USER, ANSWER, harmony_guard_mask=mask)
    if stream:
        chunks = list(
            server.stream("/v1/chat/completions", stream_options={"include_usage": True}, **body)
        )
    else:
        chunks = [server.json("/v1/chat/completions", **body)]
    turn = script(THOUGHT * 2 + ANSWER)
    for index in range(3):
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert [token for part in parts for token in part.get("token_ids") or ()] == turn
        scored = [
            each["token"] for p in parts if p["logprobs"] for each in p["logprobs"]["content"]
        ]
        assert len(scored) == len(turn) and scored[-1] == "<|return|>" and " to" not in scored
        assert [part["finish_reason"] for part in parts if part["finish_reason"]] == ["stop"]
    usage = chunks[-1]["usage"]
    assert usage["completion_tokens"] == 3 * len(script(PYTHON + GET_USER + ANSWER))
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
    assert "Zed" not in json.dumps(chunks) and "Error" not in json.dumps(chunks)
    assert [each["position"] for each in chunks[-1]["harmony_guard"]["interventions"]] == [
        AT,
        2 * AT,
    ] * 3


def test_the_other_apis_count_the_withheld_call_too(server):
    body = {"vllm_xargs": replay(PYTHON, ANSWER)}
    usages = [
        server.json("/v1/responses", input="Hi", **body)["usage"],
        list(server.stream("/v1/responses", input="Hi", **body))[-1]["response"]["usage"],
        server.json("/v1/messages", messages=QUESTION, max_tokens=200, **body)["usage"],
        list(server.stream("/v1/messages", messages=QUESTION, max_tokens=200, **body))[-2]["usage"],
    ]
    assert [usage["output_tokens"] for usage in usages] == [len(script(PYTHON + ANSWER))] * 4


@pytest.mark.parametrize("api", APIS)
def test_the_model_may_go_on_to_a_tool_that_is_on_offer(server, api):
    reply = ask(server, api, vllm_xargs=replay(GET_USER, CALL))
    assert reply.calls == [("get_weather", '{"city":"Oslo"}')]


@pytest.mark.parametrize("body", [{}, {"tool_choice": "none"}, {"tools": []}])
def test_after_two_tries_only_an_answer_can_follow(server, body):
    for seed in range(3):
        reply = ask(
            server, "chat", seed=seed, vllm_xargs=replay(GET_USER), **{"tools": DELETE, **body}
        )
        assert reply.content and not reply.calls and "Zed" not in reply.content
        assert len(kinds(reply.report)) >= 3 and reply.report["faults"] == []


def test_max_tokens_and_the_budget_cover_the_whole_turn(server):
    endless = script("<|channel|>analysis<|message|>") + plain(" so") * 300
    for limit in (len(script(PYTHON)) - 3, len(script(PYTHON)), 100):
        xargs = replay(PYTHON, endless, harmony_guard_reserve="off" if limit < 100 else 30)
        reply = server.chat(max_tokens=limit, seed=0, vllm_xargs=xargs)
        choice = reply["choices"][0]
        assert reply["usage"]["completion_tokens"] <= limit and "Zed" not in json.dumps(reply)
        if limit < 100:
            assert (choice["finish_reason"], choice["token_ids"]) == ("length", script(THOUGHT))
        else:
            assert choice["message"]["content"] and reply["harmony_guard"]["reasoning_cut"]
    xargs = replay(PYTHON, endless)
    reply = ask(server, "chat", tools=[], thinking_token_budget=8, seed=0, vllm_xargs=xargs)
    assert reply.reasoning == "Think first.\n" + " so" * 5


@pytest.mark.parametrize(("limit", "closed_by"), [(200, "budget"), (2500, "loop")])
def test_a_withheld_call_that_never_ends_leaves_room_for_the_answer(server, limit, closed_by):
    endless = (
        script(THOUGHT + "<|channel|>analysis to=python code<|message|>") + plain(" so") * limit
    )
    reply = ask(
        server, "chat", tools=[], max_tokens=limit, seed=0, vllm_xargs=replay(endless, ANSWER)
    )
    assert reply.content and not reply.cut
    assert kinds(reply.report)[:2] == [closed_by, "unoffered_tool"]


@pytest.mark.parametrize("name", ["delete_user+session", "delete_user#1", "delete_userjson"])
def test_a_name_that_only_starts_as_an_offered_one_is_not_cut_down_to_it(server, name):
    turn = GET_USER.replace("get_user", name)
    assert ask(server, "chat", tools=DELETE, vllm_xargs=replay(turn, ANSWER)).calls == []
    xargs = replay(turn, harmony_guard_unoffered="deliver")
    assert ask(server, "chat", tools=DELETE, vllm_xargs=xargs).calls[0][0] == name


def test_a_call_that_is_cut_in_its_header_is_withheld_too(server):
    reply = server.chat(tools=DELETE, stop_token_ids=plain("_user"), vllm_xargs=replay(GET_USER))
    assert reply["choices"][0]["token_ids"] == script(THOUGHT)
    assert kinds(reply["harmony_guard"]) == ["unknown_function"]


def test_code_that_is_written_after_the_last_try_stays_out_of_content(server):
    code = "<|channel|>commentary<|message|>print('Zed')<|call|>"
    reply = ask(server, "chat", tools=[], seed=0, vllm_xargs=replay(PYTHON, PYTHON, code))
    assert reply.content and "Zed" not in reply.content


def test_the_limit_on_messages_covers_it_too(server):
    xargs = replay(THOUGHT * 9 + PYTHON, THOUGHT * 10 + ANSWER)
    choice = server.chat(max_tokens=999, seed=0, vllm_xargs=xargs)["choices"][0]
    assert choice["token_ids"].count(judge.END) == 16 and judge.verdict(choice["token_ids"]) is None


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_still_ends_the_answer(server, stream):
    reply = ask(server, "chat", stream, stop=["Zed", "sunny"], vllm_xargs=replay(PYTHON, ANSWER))
    assert (reply.content, reply.cut) == ("It is ", False)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("turn", "tools", "call", "fault"),
    [
        (GET_USER, DELETE, ("get_user", '{"name":"Zed"}'), "unknown_function"),
        (GET_USER, [], ("get_user", '{"name":"Zed"}'), "unoffered_tool"),
        (SEARCH, DELETE, ("browser.search", '{"query":"Zed"}'), "unoffered_tool"),
    ],
    ids=["function", "no tools", "browser"],
)
def test_deliver_passes_the_call_on_with_its_fault(server, api, stream, turn, tools, call, fault):
    reply = ask(
        server, api, stream, tools, vllm_xargs=replay(turn, harmony_guard_unoffered="deliver")
    )
    assert (reply.calls, reply.report) == ([call], {"mode": "guard", "faults": [fault]})


@pytest.mark.parametrize(
    ("body", "xargs"),
    [
        ({}, {"harmony_guard_unoffered": "steer"}),
        ({"tool_choice": {"type": "function", "function": {"name": "delete_user"}}}, {}),
    ],
)
def test_steering_is_reported(server, body, xargs):
    reply = ask(server, "chat", tools=DELETE, seed=0, vllm_xargs=replay(GET_USER, **xargs), **body)
    assert reply.calls[0][0] == "delete_user" and kinds(reply.report)[0] == "unknown_function"


def test_a_raw_prompt_with_no_tool_gets_no_call(server):
    reply = server.json("/v1/completions", prompt=PROMPT, max_tokens=99, vllm_xargs=replay(PYTHON))
    assert kinds(reply["harmony_guard"])[0] == "unoffered_tool"


def test_arguments_stay_out_of_content_where_no_call_is_allowed(server):
    turn = (
        THOUGHT + '<|channel|>commentary<|message|>{"name":"Zed"}<|end|><|start|>assistant' + ANSWER
    )
    for stream in (False, True):
        reply = ask(server, "chat", stream, tool_choice="none", vllm_xargs=replay(turn))
        assert reply.content == "It is sunny. 🫙"


@pytest.mark.parametrize("first", [CALL, ANSWER], ids=["call", "answer"])
@pytest.mark.parametrize("mask", ["on-demand", "always"])
def test_tokens_past_the_turns_end_have_no_logprobs_and_do_not_count(server, first, mask):
    closed = script(first)[:-1] + script("<|end|><|start|>assistant")
    xargs = replay(closed + script(CALL), harmony_guard_mask=mask)
    reply = server.chat(tools=TOOLS, logprobs=True, vllm_xargs=xargs)
    [choice], turn = reply["choices"], script(first)
    assert (choice["token_ids"], reply["usage"]["completion_tokens"]) == (turn, len(turn))
    scored = choice["logprobs"]["content"]
    assert len(scored) == len(turn) and first.endswith(scored[-1]["token"])
    assert scored[-1]["logprob"] == 0
    assert kinds(reply["harmony_guard"]) == ["wrong_closer"]


class TestLoops:
    SO = plain(" so")[0]

    @pytest.mark.parametrize("mask", ["on-demand", "always"])
    def test_reasoning_that_loops_is_closed_and_the_turn_answers(self, server, mask):
        xargs = replay("<|channel|>analysis<|message|>", loop=self.SO, harmony_guard_mask=mask)
        detection = {"max_pattern_size": 4, "min_count": 2500}
        reply = server.chat(
            seed=0, max_tokens=9000, repetition_detection=detection, vllm_xargs=xargs
        )
        assert reply["harmony_guard"]["interventions"][0] == {"kind": "loop", "position": 1923}
        assert reply["choices"][0]["message"]["content"] and reply["harmony_guard"]["reasoning_cut"]

    def test_in_an_answer_it_is_reported_and_vllms_own_detection_ends_it(self, server):
        xargs = replay("<|channel|>final<|message|>", loop=self.SO)
        detection = {"max_pattern_size": 4, "min_count": 1930}
        reply = server.chat(repetition_detection=detection, vllm_xargs=xargs)
        assert reply["choices"][0]["finish_reason"] == "repetition"
        assert reply["harmony_guard"] == {"mode": "guard", "faults": ["loop", "truncated"]}


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_before_its_arguments_is_no_item_of_a_response(server, stream):
    xargs = replay(THOUGHT + CALL_HEADER + "{}<|call|>", harmony_guard_reserve="off")
    limit = len(judge.ids(THOUGHT + CALL_HEADER))
    reply = ask(server, "responses", stream, max_tokens=limit, vllm_xargs=xargs)
    assert reply == ("Think first.", "", [], True, {"mode": "guard", "faults": ["truncated"]})
