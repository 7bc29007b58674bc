"""Raw prompts, on a real server."""

import json

import pytest

from harmony_guard.standin.topics import TOOLS
from tests import judge
from tests.engines.vllm.turns import ANSWER, BROKEN, CALL, PROMPT, THOUGHT
from tests.servers import replay, script


def complete(server, prompt, **body):
    body = {"prompt": script(prompt), "max_tokens": 200, "return_token_ids": True, **body}
    reply = server.json("/v1/completions", **body)
    return reply["choices"][0], reply["harmony_guard"]


def test_a_prompt_is_guarded_from_wherever_it_stops(server):
    prompt, turn = script(PROMPT), script(ANSWER)
    for cut in range(len(prompt) - 2, len(prompt + turn) - 1):
        start, rest = (prompt + turn)[:cut], (prompt + turn)[cut:]
        choice, report = complete(server, start, vllm_xargs=replay(rest))
        assert choice["token_ids"] == rest and report == {"mode": "guard", "faults": []}
        choice, report = complete(server, start, vllm_xargs=replay([judge.END_OF_TEXT]))
        assert judge.END_OF_TEXT not in choice["token_ids"] and report["mode"] == "guard"


def test_each_choice_of_each_prompt_goes_on_from_its_own_open_message(server):
    prompts = [f"{PROMPT}<|channel|>{channel}<|message|>Hi" for channel in ("analysis", "final")]
    body = {"n": 3, "max_tokens": 40, "return_token_ids": True}
    reply = server.json("/v1/completions", prompt=prompts, vllm_xargs=replay("!<|call|>"), **body)
    closers = [choice["token_ids"][1] for choice in reply["choices"]]
    assert closers == script("<|end|>" * 3 + "<|return|>" * 3)


def test_a_prompt_that_is_not_harmony_is_left_alone(server, plain_server):
    body = {"seed": 3, "temperature": 1.5, "max_tokens": 30, "stop": " the"}
    choice, report = complete(server, "Once upon a time", **body)
    assert choice == plain_server.complete("Once upon a time", **body)
    assert report == {"mode": "off", "faults": [], "stood_down": "not_harmony"}


def test_beams_from_a_prompt_that_is_not_harmony_are_not_graded(server):
    _, report = complete(server, "Once upon a time", use_beam_search=True, n=2, max_tokens=4)
    assert report == {"mode": "off", "faults": [], "stood_down": "not_harmony"}


def test_in_a_mixed_batch_only_harmony_is_clamped_and_the_report_says_so(server):
    def sampled(**body):
        body |= {"prompt": [PROMPT, "Once"], "seed": 1, "max_tokens": 40, "return_token_ids": True}
        reply = server.json("/v1/completions", **body)
        return [choice["token_ids"] for choice in reply["choices"]], reply.get("harmony_guard")

    (turn, story), report = sampled(temperature=1.9)
    assert report["sampling"] == {"temperature": {"was": 1.9, "now": 1.0}}
    assert turn == sampled(temperature=1.0)[0][0]
    assert story == sampled(temperature=1.9, vllm_xargs={"harmony_guard": "off"})[0][1]


def test_a_request_for_scores_gets_the_models_own(server):
    body = {"max_tokens": 1, "logprobs": 3, "temperature": 0}
    choice, report = complete(server, PROMPT, **body)
    assert choice == server.complete(PROMPT, vllm_xargs={"harmony_guard": "off"}, **body)
    assert report == {"mode": "off", "faults": [], "stood_down": "scoring"}

    labels = judge.plain("Yes") + judge.plain("No")
    reply = server.json("/generative_scoring", query=PROMPT, items=[""], label_token_ids=labels)
    assert 0 < reply["data"][0]["score"] < 1


def test_one_scored_token_still_holds_the_clients_constraint(server):
    prompt, choices = PROMPT + "<|channel|>final<|message|>", {"choice": ["Q", "Z"]}
    choice, report = complete(server, prompt, max_tokens=1, logprobs=2, structured_outputs=choices)
    assert choice["text"] in choices["choice"] and report["mode"] == "guard"


@pytest.mark.parametrize("begun", ["", "<|channel|>final<|message|>"])
def test_a_choice_is_scored_as_stock_scores_it(server, begun):
    body = {"max_tokens": 1, "logprobs": 3, "temperature": 0}
    body["structured_outputs"] = {"choice": ["Paris", "Rome", "The"]}
    ours, _ = complete(server, PROMPT + begun, **body)
    stock = server.complete(PROMPT + begun, vllm_xargs={"harmony_guard": "off"}, **body)
    assert ours["logprobs"] == stock["logprobs"]


def test_only_the_final_channel_ends_the_assistants_turn(server):
    closed = PROMPT + "<|channel|>{}<|message|>Hi<|end|>"
    assert complete(server, closed.format("final"))[1]["mode"] == "off"
    assert complete(server, closed.format("commentary to=functions.finalize"))[1]["mode"] == "guard"


def test_a_prefill_that_the_grammar_does_not_allow_runs_as_repair(server):
    prompt = PROMPT + "<|channel|>final json<|message|>"
    choice, report = complete(server, prompt, vllm_xargs=replay("{}<|return|>"))
    assert choice["text"] == "{}"
    assert report == {"mode": "repair", "faults": [], "stood_down": "bad_prefill"}


@pytest.mark.parametrize(
    ("prefill", "text", "stood_down"),
    [
        ("final<|message|>w", "et", None),
        ("final<|message|>Verdict: ", "wet", "bad_prefill"),
        ("final json<|message|>", "wet", "bad_prefill"),
    ],
)
def test_a_constraint_holds_after_any_prefill(server, prefill, text, stood_down):
    prompt = f"{PROMPT}<|channel|>{prefill}"
    choice, report = complete(server, prompt, structured_outputs={"choice": ["wet"]})
    assert (choice["text"], report.get("stood_down")) == (text, stood_down)


def test_the_tools_come_from_the_prompt_or_from_the_spec(server):
    with_tools = server.chat(tools=TOOLS, max_tokens=1)["prompt_token_ids"]
    invented = CALL.replace("get_weather", "get_rich")
    spec = {"harmony_guard_spec": json.dumps({"tools": [{"name": "get_rich"}]})}
    for prompt, turn, xargs, faults in [
        (with_tools, CALL, {}, []),
        (with_tools, invented, {}, ["unknown_function"]),
        (PROMPT, invented, spec, []),
    ]:
        choice, report = complete(server, prompt, vllm_xargs=replay(turn) | xargs)
        assert (choice["token_ids"], report["faults"]) == (script(turn), faults)


@pytest.mark.parametrize("spec", ["{", "[]", '{"tool": []}', '{"tools": [{}]}', 7])
def test_a_bad_spec_gets_a_400(server, spec):
    xargs = {"harmony_guard_spec": spec}
    response = server.post("/v1/completions", prompt=PROMPT, stream=True, vllm_xargs=xargs)
    assert response.status_code == 400


def test_a_constraint_applies_to_the_answer(server):
    choices = {"choice": ["wet", "dry"]}
    choice, _ = complete(server, PROMPT, structured_outputs=choices, vllm_xargs=replay(ANSWER))
    assert judge.raw(choice["token_ids"]).decode() in [
        f"{THOUGHT}<|channel|>final<|message|>{word}<|return|>" for word in choices["choice"]
    ]


def test_a_stream_of_several_prompts_ends_with_the_report(server):
    xargs = replay(BROKEN, harmony_guard="repair")
    *chunks, last = server.stream(
        "/v1/completions", prompt=[PROMPT, PROMPT], n=2, max_tokens=50, vllm_xargs=xargs
    )
    assert last["harmony_guard"]["faults_by_choice"] == [["bad_header"]] * 4
    assert not any("harmony_guard" in chunk for chunk in chunks)


@pytest.mark.parametrize(
    ("stop", "end"),
    [("i", "<|channel|>final<|message|>It "), ("<|end|>", "analysis<|message|>Think first.")],
)
def test_stop_strings_apply_to_the_answer_unless_they_name_a_marker(server, stop, end):
    body = {"stop": stop, "skip_special_tokens": False, "vllm_xargs": replay(ANSWER)}
    assert complete(server, PROMPT, **body)[0]["text"].endswith(end)
    chunks = server.stream("/v1/completions", prompt=PROMPT, max_tokens=99, **body)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks).endswith(end)
