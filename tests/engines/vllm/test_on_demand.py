"""The mask on demand, on a real server with its prefix cache on."""

import pytest

from harmony_guard.serving.checker import MAX_REDRAWS
from harmony_guard.standin.topics import TOOLS
from tests import judge
from tests.engines.vllm.load import hot_turns, malformed
from tests.engines.vllm.turns import ANSWER, BROKEN, CALL, PROMPT, QUESTION, THOUGHT, ask
from tests.judge import plain
from tests.servers import replay, script

ALWAYS = {"harmony_guard_mask": "always"}
FOR_EVER = replay("<|channel|>analysis<|message|>", loop=plain(" so")[0])


def kinds(report):
    return [each["kind"] for each in report.get("interventions", ())]


IN_ARGUMENTS = ("invalid_arguments", "stray_token", "invalid_utf8")


def check_against_off_and_always(server, count):
    """Up to its first intervention a turn is the unguarded one, and in a header the masked."""
    arms = [{}, {"harmony_guard": "off"}, ALWAYS]
    guarded, off, always = (
        hot_turns(server, count, harmony_guard_unoffered="steer", **xargs) for xargs in arms
    )
    assert not malformed(guarded)
    untouched = 0
    for turn, alone, masked in zip(guarded, off, always, strict=True):
        tokens, found = turn["token_ids"], turn["report"].get("interventions", [])
        if not found:
            untouched += 1
            assert tokens == alone["token_ids"]
        else:
            first = found[0]["position"]
            assert tokens[:first] == alone["token_ids"][:first]
            assert tokens[first] != alone["token_ids"][first]
        closers = [each["position"] for each in found if each["kind"].endswith("_closer")]
        # After an intervention, only a mask on demand knows to hold a body to its schema.
        bodies = [at for at, t in enumerate(tokens) if t == judge.MESSAGE and found and at > first]
        in_body = [each["position"] for each in found if each["kind"] in IN_ARGUMENTS]
        end = min([*closers, *bodies, *in_body], default=len(tokens) - 1)
        assert tokens[:end] == masked["token_ids"][:end]
    assert 0 < untouched < count


def test_a_turn_is_the_unguarded_one_until_the_guard_steps_in(server):
    check_against_off_and_always(server, 60)
    assert server.metric("vllm:prefix_cache_hits_total") > 0


@pytest.mark.parametrize(
    "constraint",
    [
        {"structured_outputs": {"choice": ["Paris", "Rome", "The"]}},
        {"structured_outputs": {"regex": "Paris|Rome|The"}},
    ],
)
def test_a_constrained_answer_is_scored_as_stock_scores_it(server, constraint):
    def scored(mode):
        xargs = replay(THOUGHT + "<|channel|>final<|message|>The<|return|>", harmony_guard=mode)
        reply = server.chat(logprobs=True, top_logprobs=3, vllm_xargs=xargs, **constraint)
        label = reply["choices"][0]["logprobs"]["content"][-2]
        return {top["token"]: top["logprob"] for top in label["top_logprobs"]}, reply

    (ours, reply), (stock, _) = scored("guard"), scored("off")
    assert ours == pytest.approx(stock) and ours.keys() == {"Paris", "Rome", "The"}
    assert reply["harmony_guard"]["mask_reason"] == "logprobs"


def test_a_turn_with_no_intervention_has_the_models_own_logprobs(server):
    def choice(**xargs):
        body = {"logprobs": 5, "vllm_xargs": replay(ANSWER, **xargs)}
        return server.complete(PROMPT, **body)

    assert choice() == choice(harmony_guard="off") != choice(**ALWAYS)


def test_a_token_that_is_drawn_again_has_its_own_logprob_and_is_counted_once(server):
    body = {"prompt": script(PROMPT), "max_tokens": 99, "logprobs": 1, "return_token_ids": True}
    turn = ANSWER.replace("<|return|>", "<|end|>")
    reply = server.json("/v1/completions", vllm_xargs=replay(turn), **body)
    scores = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert reply["choices"][0]["token_ids"] == script(ANSWER)
    assert len(scores) == reply["usage"]["completion_tokens"] == len(script(ANSWER))
    assert scores[-1] == 0


@pytest.mark.parametrize("stray", ["<|start|>", "<|channel|>", "<|return|>"])
def test_reasoning_is_closed_where_the_model_meant_to_leave_it(server, stray):
    opening = "<|channel|>analysis<|message|>Think first."
    choice = server.chat(seed=0, vllm_xargs=replay(opening + stray))["choices"][0]
    assert choice["token_ids"][: len(script(opening)) + 1] == script(opening + "<|end|>")
    assert choice["message"]["content"]


def test_an_illegal_stop_token_or_stop_string_ends_nothing(server):
    turn = CALL.replace('"Oslo"}<|call|>', "<|return|>")
    assert (
        kinds(ask(server, "chat", seed=0, vllm_xargs=replay(turn)).report)[0] == "invalid_arguments"
    )
    turn = THOUGHT + "<|channel|>final<|message|>stop"
    body = {"stop": "stop", "stop_token_ids": plain("stop"), "vllm_xargs": replay(turn)}
    assert ask(server, "chat", structured_outputs={"choice": ["go"]}, **body).content == "go"


def test_an_intervention_before_a_stop_string_is_reported(server):
    body = {"structured_outputs": {"choice": ["a b c d e f"]}, "stop": " d"}
    reply = ask(server, "chat", tools=[], vllm_xargs=replay(ANSWER), **body)
    assert reply.content == "a b c" and kinds(reply.report)[0] == "schema_mismatch"


def test_each_choice_has_its_own_interventions_and_all_are_counted(server):
    def counts():
        return (
            server.metric("harmony_guard_interventions_total", kind="wrong_closer"),
            server.metric("harmony_guard_prevented_total"),
        )

    before, turn = counts(), CALL.replace("<|call|>", "<|end|><|start|>user")
    report = server.chat(tools=TOOLS, n=3, vllm_xargs=replay(turn))["harmony_guard"]
    entry = {"kind": "wrong_closer", "position": len(script(CALL)) - 1}
    assert report["interventions"] == [entry | {"choice": choice} for choice in range(3)]
    assert counts() == (before[0] + 3, before[1] + 3)


@pytest.mark.parametrize("mask", ["on-demand", "always"])
def test_the_budgets_close_is_an_intervention_that_prevents_no_fault(server, mask):
    before = server.metric("harmony_guard_prevented_total")
    xargs = FOR_EVER | {"harmony_guard_mask": mask, "harmony_guard_reserve": 60}
    reply = ask(server, "chat", tools=[], max_tokens=100, temperature=0, vllm_xargs=xargs)
    assert reply.report["interventions"][0] == {"kind": "budget", "position": 31}
    assert "mask" not in reply.report
    assert server.metric("harmony_guard_prevented_total") == before


def test_a_sampler_that_always_strays_is_preempted_a_bounded_number_of_times(server):
    before = server.metric("vllm:num_preemptions_total")
    reply = server.chat(max_tokens=150, seed=0, logit_bias={200013: 100})
    report = reply["harmony_guard"]
    assert kinds(report)[:MAX_REDRAWS] == ["stray_token"] * MAX_REDRAWS
    assert (report["mask"], report["mask_reason"]) == ("always", "redraw_limit")
    assert 200013 not in reply["choices"][0]["token_ids"]
    assert server.metric("vllm:num_preemptions_total") - before <= MAX_REDRAWS


def test_mask_always_preempts_nothing_and_reports_as_before(server):
    before = server.metric("vllm:num_preemptions_total")
    reply = ask(server, "chat", seed=0, vllm_xargs=replay(BROKEN, **ALWAYS))
    assert reply.report == {"mode": "guard", "faults": []}
    assert server.metric("vllm:num_preemptions_total") == before


def test_the_log_names_the_request_and_keeps_its_id_on_one_line(plain_server):
    turn = THOUGHT + "<|channel|>final<|message|><|return|>"
    body = {"messages": QUESTION, "request_id": "mine\nERROR", "guided_decoding": True}
    plain_server.json("/v1/chat/completions", vllm_xargs=replay(turn), max_tokens=40, **body)
    (line,) = (each for each in plain_server.log().splitlines() if "(no_answer)" in each)
    assert "request 'chatcmpl-mine\\nERROR" in line


def test_an_intervention_inside_a_withheld_call_is_reported_too(server):
    turn = CALL.replace("get_weather", "get_rich").replace("<|call|>", "<|end|>")
    report = ask(server, "chat", seed=0, vllm_xargs=replay(turn)).report
    inside, withheld, *_ = report["interventions"]
    assert (inside["kind"], withheld["kind"]) == ("wrong_closer", "unknown_function")
    assert inside["position"] == withheld["position"] <= len(script(THOUGHT))
