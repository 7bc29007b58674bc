"""The budget, the sampling policy, and the settings that conflict with the mask."""

from collections import Counter

import pytest

from harmony_guard.standin.topics import TOOLS
from tests import judge
from tests.engines.vllm.turns import ANSWER, APIS, BROKEN, CALL, FUNCTIONS, QUESTION, THOUGHT, ask
from tests.judge import plain
from tests.servers import replay, script

(SO,) = plain(" so")
FOR_EVER = replay("<|channel|>analysis<|message|>", loop=SO)


@pytest.mark.parametrize("max_tokens", [8, 9, 16, 24, 64])
@pytest.mark.parametrize("api", APIS)
def test_endless_reasoning_reaches_an_answer(server, api, max_tokens):
    reply = ask(server, api, tools=[], max_tokens=max_tokens, vllm_xargs=FOR_EVER)
    assert reply.content and reply.report["reasoning_cut"]
    assert reply.report["faults"] == (["truncated"] if reply.cut else [])


def test_the_reserve_can_be_set_or_turned_off(server):
    def reply(reserve):
        xargs = FOR_EVER | {"harmony_guard_reserve": reserve}
        return ask(server, "chat", tools=[], max_tokens=100, vllm_xargs=xargs)

    assert reply(60).reasoning == " so" * 28
    unbudgeted = reply("off")
    assert (unbudgeted.reasoning, unbudgeted.content) == (" so" * 97, "")
    assert "reasoning_cut" not in unbudgeted.report


@pytest.mark.parametrize(
    "api",
    ["chat", pytest.param("responses", marks=pytest.mark.needs_vllm(0, 34, why="that field"))],
)
def test_thinking_token_budget(server, api):
    reply = ask(server, api, tools=[], thinking_token_budget=5, vllm_xargs=FOR_EVER)
    assert reply.reasoning == " so" * 5 and reply.content and reply.report["reasoning_cut"]


def test_clamp_samples_a_hot_request_at_the_recommended_temperature(server):
    def sampled(**body):
        reply = server.chat(n=6, seed=1, max_tokens=60, **body)
        return [choice["token_ids"] for choice in reply["choices"]], reply["harmony_guard"]

    before = server.metric("harmony_guard_sampling_changes_total", parameter="temperature")
    hot, report = sampled(temperature=1.9)
    assert report["sampling"] == {"temperature": {"was": 1.9, "now": 1.0}}
    after = server.metric("harmony_guard_sampling_changes_total", parameter="temperature")
    assert after == before + 1
    assert hot == sampled(temperature=1.0)[0]
    assert hot != sampled(temperature=1.9, vllm_xargs={"harmony_guard_sampling": "off"})[0]
    assert "sampling" not in sampled(temperature=0.2, top_p=0.5, top_k=3)[1]

    pin = {"harmony_guard_sampling": "pin"}
    pinned, report = sampled(temperature=0.2, top_k=1, frequency_penalty=1, vllm_xargs=pin)
    assert pinned == hot and report["sampling"].keys() == {
        "temperature",
        "top_k",
        "frequency_penalty",
    }


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"ignore_eos": True}, "ignore_eos"),
        ({"allowed_token_ids": [SO]}, "allowed_token_ids"),
        ({"bad_words": ["<|channel|>"]}, "bad_words"),
        ({"bad_words": ["final"]}, "bad_words"),
        ({"bad_words": ["}"]}, "bad_words"),
        ({"use_beam_search": True, "n": 2}, "beam_search"),
    ],
)
def test_a_setting_that_a_mask_cannot_honour_runs_as_repair(server, body, reason):
    report = server.chat(max_tokens=30, **body)["harmony_guard"]
    assert (report["mode"], report["stood_down"]) == ("repair", reason)


@pytest.mark.parametrize(
    "body",
    [
        {"bad_words": ["sunny", "Paris"]},
        {"min_tokens": 60},
        {"min_tokens": 150, "tool_choice": "required"},
        {"logit_bias": {judge.START: 100, judge.END_OF_TEXT: 100}},
        {"logit_bias": {judge.CHANNEL: -100, judge.MESSAGE: -100}},
    ],
)
def test_other_settings_keep_the_mask(server, body):
    reply = server.chat(messages=QUESTION, tools=TOOLS, max_tokens=150, n=4, seed=0, **body)
    assert reply["harmony_guard"]["mode"] == "guard"
    assert set(reply["harmony_guard"]["faults"]) <= {"truncated", "schema_mismatch"}
    for choice in reply["choices"]:
        if choice["finish_reason"] != "length":
            tokens, report = choice["token_ids"], reply["harmony_guard"]
            assert judge.served_verdict(tokens, report, FUNCTIONS, choice=choice["index"]) is None


@pytest.mark.parametrize("stream", [False, True])
def test_a_clients_stop_token_cuts_the_turn_and_half_a_call_is_not_a_call(server, stream):
    reply = ask(server, "chat", stream, stop_token_ids=plain("Os"), vllm_xargs=replay(CALL))
    assert reply.cut and reply.report == {"mode": "guard", "faults": ["truncated"]}


STORY = THOUGHT + "<|channel|>final<|message|>One, two. Think twice, three.<|return|>"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("stop", "content"),
    [
        ("Think", "One, two. "),
        ("wo. Th", "One, t"),
        ("first", "One, two. Think twice, three."),
        ("three. And", "One, two. Think twice, three."),
        ("final", "One, two. Think twice, three."),
    ],
)
def test_stop_strings_apply_to_the_answer_only(server, api, stream, stop, content):
    field = "stop_sequences" if api == "messages" else "stop"
    reply = ask(server, api, stream, vllm_xargs=replay(STORY), **{field: [stop]})
    assert reply == ("Think first.", content, [], False, {"mode": "guard", "faults": []})


def test_a_stop_string_ends_generation_and_spares_arguments(server):
    reply = server.chat(stop="two", include_stop_str_in_output=True, vllm_xargs=replay(STORY))
    choice = reply["choices"][0]
    assert (choice["message"]["content"], choice["stop_reason"]) == ("One, two", "two")
    assert choice["token_ids"] == script(STORY[: STORY.index(". Think twice")])
    assert (
        ask(server, "chat", stop="Oslo", vllm_xargs=replay(CALL)).calls[0][1] == '{"city":"Oslo"}'
    )
    assert (
        ask(server, "chat", stop="Think", vllm_xargs=replay(ANSWER, harmony_guard="off")).content
        == ""
    )


def counts(server):
    names = ("faults", "reasoning_cuts")
    outcomes = ("clean", "repaired", "truncated", "unread")
    return Counter(
        {name: server.metric(f"harmony_guard_{name}_total") for name in names}
        | {each: server.metric("harmony_guard_requests_total", outcome=each) for each in outcomes}
    )


def test_the_prefill_half_of_a_disaggregated_request_is_no_cut_turn(server):
    before = counts(server)
    reply = server.chat(max_tokens=1, kv_transfer_params={"do_remote_decode": True})
    assert reply["harmony_guard"] == {"mode": "guard", "faults": []}
    assert counts(server) - before == {"unread": 1}
    assert server.chat(max_tokens=1)["harmony_guard"]["faults"] == ["truncated"]


def test_output_that_ignore_eos_asked_for_is_not_counted_as_a_fault(server):
    before = counts(server)
    reply = ask(server, "chat", max_tokens=60, ignore_eos=True, vllm_xargs=replay(ANSWER))
    assert (reply.content, reply.report["faults"]) == ("It is sunny. 🫙", ["trailing_output"])
    assert counts(server) - before == {"clean": 1}
    ask(server, "chat", max_tokens=60, ignore_eos=True, vllm_xargs=replay(BROKEN))
    assert counts(server) - before == {"clean": 1, "repaired": 1, "faults": 1}
