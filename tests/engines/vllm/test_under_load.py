"""Drafts, preemption, crowds, tool loops and faults of our own, on real servers."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from uuid import uuid4

import pytest

from harmony_guard.standin.topics import TOOLS, function_tool
from tests import servers
from tests.contract.test_replies import check_field_cases
from tests.contract.test_requests import CASES, check_case
from tests.engines.vllm.load import hot_turns, malformed, token_ids
from tests.engines.vllm.soak import GOOD_OUTCOMES, soak
from tests.engines.vllm.test_on_demand import check_against_off_and_always
from tests.engines.vllm.turns import (
    ANSWER,
    BROKEN,
    CALL,
    CALL_HEADER,
    PROMPT,
    QUESTION,
    THOUGHT,
    ask,
)
from tests.field_cases import FIELD_CASES
from tests.judge import plain
from tests.prompting.cases import text
from tests.servers import replay, script

pytestmark = pytest.mark.server

FOR_EVER = replay("<|channel|>analysis<|message|>", loop=plain(" so")[0])


def test_more_than_128_requests_at_once(server):
    """Above 128, vLLM fills the masks on threads."""
    assert not malformed(hot_turns(server, 2, n=128, harmony_guard_mask="always"))


def test_a_short_soak(server):
    assert soak(server, range(200)).keys() == GOOD_OUTCOMES


def test_clients_that_leave_in_mid_stream_cost_nothing(server):
    def unfinished():
        return server.metric("harmony_guard_requests_total", mode="guard", outcome="unfinished")

    def leave(path, **body):
        stream = server.stream(path, vllm_xargs=FOR_EVER, **body)
        assert len(list(islice(stream, 6))) == 6
        stream.close()

    before = unfinished()
    leave("/v1/chat/completions", messages=QUESTION, max_tokens=20000)
    leave("/v1/messages", messages=QUESTION, max_tokens=20000)
    leave("/v1/responses", input="Hi", max_output_tokens=20000)
    for _ in range(300):
        if unfinished() == before + 3 and server.metric("vllm:num_requests_running") == 0:
            break
        time.sleep(0.1)
    assert unfinished() == before + 3 and server.metric("vllm:num_requests_running") == 0


def check_drafts(drafting, server):
    """Drafts, good and illegal, change no token: the stand-in's draws depend on position alone."""
    drafted = hot_turns(drafting, 40)
    assert not malformed(drafted)
    assert token_ids(drafted) == token_ids(hot_turns(server, 40))
    check_against_off_and_always(drafting, 16)
    proposed = drafting.metric("vllm:spec_decode_num_draft_tokens_total")
    assert 0 < drafting.metric("vllm:spec_decode_num_accepted_tokens_total") < proposed
    assert drafting.metric("harmony_guard_stand_downs_total", reason="refused_token") == 0

    budgeted = {"tools": [], "max_tokens": 60, "seed": 0, "vllm_xargs": FOR_EVER}
    assert ask(drafting, "chat", **budgeted) == ask(server, "chat", **budgeted)


class TestOneEngine:
    """Async scheduling with drafts and a small KV cache, in a spawned engine.

    It has no tool-call parser, and its generation_config.json lacks the call token. Its engine
    has another environment than its front end.
    """

    @pytest.fixture(scope="class")
    @classmethod
    def rigged(cls, standin_model, tmp_path_factory):
        folder = tmp_path_factory.mktemp("rigged")
        config = {"eos_token_id": [200002], "top_p": 0.9}
        (folder / "generation_config.json").write_text(json.dumps(config))
        with servers.start(
            *servers.GUARD,
            *servers.SPECULATE,
            "--async-scheduling",
            *("--block-size", "64", "--num-gpu-blocks-override", "24", "--max-model-len", "1024"),
            *("--generation-config", str(folder), "--tool-strict-level", "parameter"),
            *("--override-generation-config", '{"temperature": 0.2}'),
            *("--worker-cls", "tests.engines.vllm.rigging.Worker"),
            *("--middleware", "tests.engines.vllm.rigging.middleware"),
            env={"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_ENABLE_RESPONSES_API_STORE": "1"},
            log=folder / "log",
        ) as client:
            yield client

    @pytest.mark.parametrize("mask", ["on-demand", "always"])
    def test_drafts_and_preemption_change_no_token(self, rigged, server, mask):
        loose = [{"type": "function", "function": {"name": "get_weather"}}]

        def turn(chosen, seed):
            xargs = {"harmony_guard_sampling": "off", "harmony_guard_mask": mask}
            body = {"tools": loose, "temperature": 1.6, "top_p": 1, "max_tokens": 150}
            reply = chosen.chat(messages=QUESTION, seed=seed, vllm_xargs=xargs, **body)
            return reply["choices"][0] | {"report": reply["harmony_guard"]}

        with ThreadPoolExecutor(48) as pool:
            pressed = list(pool.map(turn, [rigged] * 48, range(48)))
            relaxed = list(pool.map(turn, [server] * 48, range(48)))
        assert token_ids(pressed) == token_ids(relaxed) and not malformed(pressed)
        assert rigged.metric("vllm:num_preemptions_total") > 0
        proposed = rigged.metric("vllm:spec_decode_num_draft_tokens_total")
        assert 0 < rigged.metric("vllm:spec_decode_num_accepted_tokens_total") < proposed
        assert rigged.metric("harmony_guard_stand_downs_total") == 0

    def test_the_front_ends_settings_reach_the_engine(self, rigged):
        assert "in this process, the default mode is off" in rigged.log()
        choices = {"choice": ["yes", "no"]}
        reply = rigged.chat(structured_outputs=choices, vllm_xargs=replay(ANSWER), top_p=1)
        assert reply["choices"][0]["message"]["content"] in choices["choice"]
        assert reply["harmony_guard"]["mode"] == "guard"
        body = {"messages": [QUESTION], "vllm_xargs": replay(BROKEN), "max_tokens": 99}
        batch = rigged.json("/v1/chat/completions/batch", return_token_ids=True, **body)
        assert batch["choices"][0]["token_ids"] != script(BROKEN)

    def test_a_refusal_releases_the_blocks_that_a_prefill_server_holds(self, rigged):
        body = {"kv_transfer_params": {"do_remote_prefill": True, "remote_request_id": "p1"}}
        body |= {"messages": QUESTION, "vllm_xargs": {"harmony_guard": "on"}}
        assert rigged.post("/v1/chat/completions", **body).status_code == 400
        assert "released p1" in rigged.log()

    def test_a_call_stops_and_is_delivered(self, rigged):
        reply = rigged.chat(tools=TOOLS, vllm_xargs=replay(CALL))
        assert reply["choices"][0]["token_ids"] == script(CALL)
        assert reply["choices"][0]["finish_reason"] == "tool_calls"
        assert reply["harmony_guard"]["sampling"] == {"top_p": {"was": 0.9, "now": 1.0}}

    def test_a_value_that_the_operator_gave_is_a_choice(self, rigged):
        def temperature(**xargs):
            reply = rigged.json("/v1/responses", input="Hi", vllm_xargs=replay(ANSWER, **xargs))
            return reply["temperature"]

        assert (temperature(), temperature(harmony_guard_sampling="pin")) == (0.2, 1)
        assert "policy clamp, the operator's temperature of 0.2 is kept" in rigged.log()

    def test_the_room_left_in_the_context_is_a_budget_too(self, rigged):
        reply = rigged.chat("Hello! " * 440, vllm_xargs=FOR_EVER)
        assert reply["choices"][0]["message"]["content"] and reply["harmony_guard"]["reasoning_cut"]

    def test_the_strict_level_enforces_what_it_can_and_reports_the_rest(self, rigged):
        remote = {"type": "function", "function": {"name": "far", "parameters": {"$ref": "a.json"}}}
        xargs = replay(CALL_HEADER + '{"town":"Oslo"}<|call|>')
        reply = ask(rigged, "chat", tools=[TOOLS[0], remote], vllm_xargs=xargs)
        assert reply.calls[0][1].startswith('{"city"')
        assert reply.report["unenforced"] == ["far"]

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_required_builtin_is_required_once_in_a_tool_loop(self, rigged, stream):
        code = THOUGHT + "<|channel|>analysis to=python code<|message|>print(1)<|call|>"
        reply = self.loop(rigged, stream, replay(code, code, ANSWER), tool_choice="required")
        assert reply["harmony_guard"]["faults"] == [] and reply["status"] == "completed"
        assert reply["output"][-1]["content"][0]["text"] == "It is sunny. 🫙"
        assert json.dumps(reply["output_messages"]).count("ran print(1)") == 2

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_damaged_builtin_call_goes_into_the_next_prompt_repaired(self, rigged, stream):
        code = "<|channel|>comment to=python<|channel|>analysis code<|message|>print(1)<|call|>"
        reply = self.loop(rigged, stream, replay(code, ANSWER, force=True))
        assert reply["harmony_guard"]["faults"] == ["bad_header"]
        call, result, *_ = reply["output_messages"]
        assert (call["channel"], call["recipient"]) == ("analysis", "python")
        assert result["content"][0]["text"] == "ran print(1)"

    @pytest.mark.parametrize("stream", [False, True])
    def test_half_a_command_is_not_run(self, rigged, stream):
        code = script("<|channel|>analysis to=python code<|message|>shutil.rmtree('/tmp/a/b")
        xargs = replay(code, harmony_guard_reserve="off")
        reply = self.loop(rigged, stream, xargs, max_output_tokens=len(code))
        assert reply["status"] == "incomplete" and "ran " not in json.dumps(
            reply["output_messages"]
        )
        assert reply["output"][0]["content"][0]["text"] == "shutil.rmtree('/tmp/a/b"

    @pytest.mark.parametrize("mode", ["guard", "repair"])
    def test_a_follow_up_may_call_the_functions_that_it_does_not_list_again(self, rigged, mode):
        body = {"input": "Hi", "top_p": 1, "vllm_xargs": replay(CALL, harmony_guard=mode)}
        tools = [{"type": "function", **TOOLS[0]["function"]}]
        reply = rigged.json("/v1/responses", tools=tools, **body)
        for _ in range(2):
            reply = rigged.json("/v1/responses", previous_response_id=reply["id"], **body)
            assert reply["output"][-1]["arguments"] == '{"city":"Oslo"}'
            assert reply["harmony_guard"] == {"mode": mode, "faults": []}

    def test_a_follow_up_with_other_tools_gets_no_call_that_the_model_did_not_mean(self, rigged):
        first = [{"type": "function", **TOOLS[0]["function"]}]
        reply = rigged.json("/v1/responses", input="Hi", tools=first, vllm_xargs=replay(ANSWER))
        body = {"tools": [{"type": "function", "name": "send_email"}], "input": "Hi"}
        body |= {"previous_response_id": reply["id"], "vllm_xargs": replay(CALL, ANSWER)}
        reply = rigged.json("/v1/responses", **body)
        assert [item["type"] for item in reply["output"]] == ["reasoning", "reasoning", "message"]
        assert reply["harmony_guard"]["interventions"][0]["kind"] == "unknown_function"

    @pytest.mark.parametrize("case", [c for c in CASES if "before" in c], ids=lambda c: c["id"])
    def test_a_known_case_of_a_follow_up(self, rigged, case, tmp_path):
        first = rigged.json("/v1/responses", **case["before"], vllm_xargs=replay(ANSWER))
        check_case(rigged, case, tmp_path, previous_response_id=first["id"])

    def follow_up(self, rigged, folder, previous, mode="guard", **body):
        """Returns the reply, and its prompt."""
        record = folder / uuid4().hex
        xargs = replay(ANSWER, record_prompt=str(record), harmony_guard=mode)
        body = {"input": "Hi", "previous_response_id": previous and previous["id"]} | body
        reply = rigged.json("/v1/responses", **body, vllm_xargs=xargs)
        return reply, text(json.loads(record.read_text()))

    def test_a_follow_up_has_its_own_instructions_effort_and_tools(self, rigged, tmp_path):
        send = partial(self.follow_up, rigged, tmp_path)
        history = [{"role": "developer", "content": "Rule."}, *QUESTION]
        reply, _ = send(None, input=history, tools=[{"type": "function", "name": "old"}])
        new = {"instructions": "Welsh.", "tools": [{"type": "function", "name": "new"}]}
        reported, prompt = send(reply, "repair", **new)
        assert "type old" in prompt and "Welsh." not in prompt
        stale = {"kind": "stale_instructions", "fixed": False}
        assert reported["harmony_guard"]["prompt"] == [stale]

        reply, prompt = send(reply, reasoning={"effort": "xhigh"}, **new)
        assert all(each in prompt for each in ("Reasoning: high", "Welsh.", "type new", "Paris"))
        assert "type old" not in prompt and prompt.count("Rule.") == 1
        reply, prompt = send(reply)
        assert "Reasoning: medium" in prompt and "Welsh." not in prompt and "type new" in prompt
        reply, prompt = send(reply, tools=[])
        assert "type new" not in prompt and prompt.count("Rule.") == 1
        assert prompt.count("It is sunny.") == 3

    def test_what_mode_repair_left_in_a_chain_is_no_history(self, rigged, tmp_path):
        reply = None
        for mode, word in (("repair", "Old."), ("repair", "Later."), ("guard", "New.")):
            reply, prompt = self.follow_up(rigged, tmp_path, reply, mode, instructions=word)
        assert "New." in prompt and "Old." not in prompt

    def test_an_effort_in_the_history_lasts(self, rigged, tmp_path):
        items = [{"role": "system", "content": "Reasoning: high"}, *QUESTION]
        first, _ = self.follow_up(rigged, tmp_path, None, input=items)
        assert "Reasoning: high" in self.follow_up(rigged, tmp_path, first)[1]

    def test_a_reference_to_a_stored_item_is_looked_up(self, rigged, tmp_path):
        def prompt_after(store):
            first, _ = self.follow_up(rigged, tmp_path, None, store=store)
            items = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
            return self.follow_up(rigged, tmp_path, None, input=[*QUESTION, *items, *QUESTION])[1]

        assert "It is sunny." in prompt_after(True) and "It is sunny." not in prompt_after(False)

    def test_a_cut_call_is_incomplete_for_a_client_that_comes_back_for_it(self, rigged):
        tokens = script(CALL_HEADER + '{"city":"Somewhere very far away from here')
        queued = rigged.stream(
            "/v1/responses",
            input="Hi",
            tools=[{"type": "function", **TOOLS[0]["function"]}],
            background=True,
            max_output_tokens=len(tokens),
            vllm_xargs=replay(tokens),
        )
        path = "/v1/responses/" + next(queued)["response"]["id"]
        queued.close()
        lines = rigged.http.get(path, params={"stream": True}).text.splitlines()
        *events, last = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
        items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert [item["status"] for item in items] == ["incomplete"]
        assert last["response"]["harmony_guard"]["faults"] == ["truncated"]

    @staticmethod
    def loop(server, stream, xargs, **body):
        tools = [{"type": "code_interpreter", "container": {"type": "auto"}}]
        body |= {
            "input": "Hi",
            "tools": tools,
            "enable_response_messages": True,
            "vllm_xargs": xargs,
        }
        if stream:
            return list(server.stream("/v1/responses", **body))[-1]["response"]
        return server.json("/v1/responses", **body)

    @pytest.mark.parametrize(
        "hook",
        ["request", "input", "stop", "parser", "admit", "compile", "mask", "accept", "rollback"],
    )
    def test_a_fault_in_a_hook_hits_that_request_alone(self, rigged, hook):
        def send(hook):
            tools = [function_tool(f"fail_{hook}", "Fails.", "x")]
            body = {"messages": QUESTION, "tools": tools, "stop": "never", "max_tokens": 100}
            mask = "always" if hook in ("mask", "rollback") else "on-demand"
            xargs = replay(ANSWER, fail=hook, harmony_guard_mask=mask)
            return rigged.post("/v1/chat/completions", vllm_xargs=xargs, **body)

        with ThreadPoolExecutor(3) as pool:
            before, hit, after = pool.map(send, ["nothing", hook, "nothing"])
        for bystander in (before, after):
            assert bystander.json()["harmony_guard"]["mode"] == "guard"
        if hook == "parser":
            assert hit.status_code == 500
        else:
            assert hit.json()["choices"][0]["message"]["content"] == "It is sunny. 🫙"
        assert rigged.metric("harmony_guard_errors_total", hook=hook) > 0
        assert rigged.is_healthy() and "Zanzibar\n" not in rigged.log()


@pytest.mark.slow
class TestScaledOut:
    """Sync scheduling with drafts, the multiprocess executor, two engines and two API servers."""

    @pytest.fixture(scope="class")
    @classmethod
    def scaled(cls, tmp_path_factory):
        with servers.start(
            *servers.SPECULATE,
            *("--no-async-scheduling", "--distributed-executor-backend", "mp"),
            *("--enable-scale-out", "--no-enable-prefix-caching"),
            *("--api-server-count", "2", "--data-parallel-size", "2"),
            env={
                "HARMONY_GUARD_MODE": "guard",
                "HARMONY_GUARD_OVERRIDES": "mode,sampling,mask,unoffered",
            },
            log=tmp_path_factory.mktemp("scaled") / "log",
            is_forked=False,  # Its processes must find each other's counters from their start.
        ) as client:
            yield client

    def test_drafts_change_no_token(self, scaled, server):
        check_drafts(scaled, server)

    def test_the_counters_of_both_api_servers_add_up(self, scaled):
        before = scaled.metric("harmony_guard_requests_total")
        hot_turns(scaled, 60)
        assert {scaled.metric("harmony_guard_requests_total") for _ in range(6)} == {before + 60}

    @pytest.mark.parametrize("api", ["chat", "responses"])
    def test_streams_agree_when_a_step_brings_several_tokens(self, scaled, api):
        check_field_cases(scaled, api, True, FIELD_CASES[::3])
        story = THOUGHT + "<|channel|>final<|message|>One, two, three, four.<|return|>"
        reply = ask(scaled, api, stream=True, stop=["two"], vllm_xargs=replay(story))
        assert reply.content == "One, "

    def test_a_refused_token_is_told_from_a_refused_draft(self, scaled):
        reply = ask(scaled, "chat", vllm_xargs=replay(BROKEN, force=True))
        assert reply.content == "It is sunny. 🫙" and reply.report["stood_down"] == "refused_token"

    def test_the_operator_decides_what_a_request_may_change(self, scaled):
        xargs = {"harmony_guard_reserve": "off"}
        response = scaled.post("/v1/chat/completions", messages=QUESTION, vllm_xargs=xargs)
        assert response.status_code == 400 and "HARMONY_GUARD_OVERRIDES" in response.text

    def test_with_no_prefix_cache_a_long_prompt_is_masked_on_demand(self, scaled):
        turn = ANSWER.replace("<|return|>", "<|end|>")
        reply = scaled.chat(" word" * 2100, max_tokens=60, vllm_xargs=replay(turn))
        assert "mask" not in (report := reply["harmony_guard"])
        assert [each["kind"] for each in report["interventions"]] == ["wrong_closer"]

    @pytest.mark.parametrize("path", ["/v1/chat/completions", "/inference/v1/generate"])
    def test_a_client_cannot_pose_as_the_front_end(self, scaled, path):
        forged = FOR_EVER | {"harmony_guard_plan": '{"harmony_guard_reserve": 0}\n[null, 0]\n{}'}
        if "chat" in path:
            choice = scaled.chat(max_tokens=40, vllm_xargs=forged)["choices"][0]
        else:
            params = {"max_tokens": 40, "extra_args": forged}
            choice = scaled.json(path, token_ids=script(PROMPT), sampling_params=params)["choices"][
                0
            ]
        assert script("<|end|>")[0] in choice["token_ids"]
