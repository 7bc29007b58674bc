"""An offline `LLM`: our `chat`, and its own methods."""

import json
from pathlib import Path

import pytest

from harmony_guard import SpecError, TurnSpec, parse, render
from harmony_guard.cli import main
from harmony_guard.parsing.tokens import spell
from harmony_guard.standin.topics import TOOLS
from tests import judge
from tests.engines.vllm import offline
from tests.engines.vllm.offline import chat, stock
from tests.engines.vllm.turns import (
    ANSWER,
    BROKEN,
    CALL,
    FUNCTIONS,
    PROMPT,
    QUESTION,
    THOUGHT,
    get_weather,
)
from tests.prompting.cases import HELLO
from tests.servers import SPECULATE, replay, script

pytestmark = pytest.mark.server

ORDER = json.loads((Path(__file__).parents[3] / "examples/order.json").read_text())
MISSING = CALL.replace("get_weather", "get_user")
CUT = {"truncate_prompt_tokens": 20}
RUNS_ON = CALL.replace("<|call|>", "<|end|><|start|>user")
PAY = {"name": "pay", "strict": True, "parameters": {"properties": {"n": {"type": "integer"}}}}
FRACTION = '<|channel|>commentary to=functions.pay<|message|>{"n":7.5}<|return|>'


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    return tmp_path_factory.mktemp("captures")


@pytest.fixture(scope="module")
def call(standin_model, captures):
    """The engine runs in the caller's process."""
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "HARMONY_GUARD_CAPTURE": str(captures)}
    with offline.started(env, structured_outputs_config={"backend": "harmony_guard"}) as call:
        yield call


def check_against_the_worker(call, *args, n=1, rewritten=(), **arguments):
    """Every token, flag and logprob is what the worker had after that very context."""
    replies = call(chat, *args, n=n, seed=0, logprobs=2, max_tokens=120, **arguments)
    draws = call(offline.draws)
    for index, reply in enumerate(replies):
        drawn = set()
        for prompt, tokens, masked, logprobs, _ in reply.generations:
            truth = [draws[index % n, *prompt, *tokens[:at]] for at in range(len(tokens))]
            assert [*zip(tokens, masked, strict=True)] == [tuple(each[:2]) for each in truth]
            assert logprobs == pytest.approx([each[2] for each in truth], abs=1e-4)
            drawn |= {*zip(tokens, masked, logprobs, strict=True)}
        *turn, last = zip(reply.token_ids, reply.masked, reply.logprobs, strict=True)
        drawn |= {(token, True, 0) for token in rewritten}
        assert drawn.issuperset(turn) and (last in drawn or last[1:] == (True, 0))
        tops = zip(reply.top_logprobs, reply.token_ids, strict=True)
        assert [top[token] for top, token in tops] == reply.logprobs
    return replies


def check_hot_rollouts(call):
    hot = {"temperature": 1.6, "sampling": "off"}
    replies = check_against_the_worker(call, [QUESTION, [HELLO]], TOOLS[:1], n=8, **hot)
    assert {any(reply.masked) for reply in replies} == {True, False}
    assert any(
        reply.masked[at] and not reply.masked[-1]
        for reply in replies
        for _, at in reply.interventions
    )
    assert not any(reply.turn.faults for reply in replies if reply.finish_reason == "stop")


class TestRollouts:
    def test_hot_ones_stay_aligned(self, call):
        check_hot_rollouts(call)

    @pytest.mark.slow
    def test_also_with_drafts_in_an_engine_of_its_own(self, standin_model):
        drafter = json.loads(SPECULATE[1])
        with offline.started({}, speculative_config=drafter, async_scheduling=True) as call:
            check_hot_rollouts(call)

    def test_the_mask_comes_on_at_the_redraw(self, call):
        [reply] = check_against_the_worker(call, QUESTION, extra_args=replay(BROKEN))
        first = reply.generations[0].masked.index(True)
        assert first == reply.interventions[0].position == len(script(THOUGHT))

    def test_a_retry_leaves_the_withheld_call_to_the_generations(self, call):
        turns = replay(MISSING, ANSWER)
        [reply] = check_against_the_worker(call, QUESTION, TOOLS, extra_args=turns)
        first, second = reply.generations
        assert (first.token_ids, second.token_ids) == (script(MISSING), script(ANSWER))
        assert "no tool named functions.get_user" in spell(second.prompt_token_ids)
        assert reply.token_ids == script(THOUGHT + ANSWER)
        assert reply.logprobs == first.logprobs[: len(script(THOUGHT))] + second.logprobs
        assert reply.withheld_tokens == len(script(MISSING)) - len(script(THOUGHT))

    def test_a_stop_token_that_the_guard_wrote_counts_as_forced(self, call):
        [reply] = check_against_the_worker(call, QUESTION, TOOLS, extra_args=replay(RUNS_ON))
        assert reply.token_ids == script(CALL) != reply.generations[0].token_ids
        assert (reply.masked.count(True), reply.masked[-1], reply.logprobs[-1]) == (1, True, 0)

    def test_so_does_a_channel_that_it_wrote(self, call):
        turn = CALL.replace("commentary", "final <|constrain|>commentary")
        how = {"extra_args": replay(turn), "rewritten": script("analysis")}
        [reply] = check_against_the_worker(call, QUESTION, TOOLS, **how)
        assert reply.token_ids == script(CALL.replace("commentary", "analysis"))
        at, drawn = len(script(THOUGHT)) + 1, reply.generations[0].logprobs
        assert reply.logprobs == [*drawn[:at], 0, *drawn[at + 5 :]]
        assert (reply.masked.count(True), reply.masked[at], reply.withheld_tokens) == (1, True, 0)

    def test_a_constraint_is_scored_under_the_mask_throughout(self, call):
        [reply] = check_against_the_worker(call, QUESTION, [PAY], extra_args=replay(FRACTION))
        assert len(reply.generations) > 1 and all(reply.masked)
        assert spell(reply.token_ids).startswith(FRACTION.partition(".5")[0])


class TestChat:
    def test_each_conversation_gets_its_fixed_prompt_and_a_parsed_turn(self, call):
        conversations, tools = [QUESTION, ORDER["messages"]], [get_weather, *ORDER["tools"]]
        replies = call(chat, conversations, tools, n=2, extra_args=replay(CALL))
        assert ["Ship it" in spell(each.prompt_token_ids) for each in replies] == [0, 0, 1, 1]
        for reply in replies:
            assert "// The town.\ncity: string," in (shown := spell(reply.prompt_token_ids))
            assert '"overnight" | "surface"' in shown
            assert reply.prompt_faults == [{"kind": "hidden_schema", "fixed": True}]
            assert (reply.token_ids, reply.finish_reason) == (script(CALL), "tool_calls")
            assert (reply.turn.tool_calls[0].name, reply.logprobs) == ("get_weather", None)

    def test_withheld_calls_are_retried_together_under_a_progress_bar(self, call):
        turns = replay(MISSING, MISSING, ANSWER)
        replies, sizes = call(
            offline.batches, [QUESTION] * 3, TOOLS, n=2, extra_args=turns, lora_request=[None] * 3
        )
        assert sizes == [6, 6, 6] and {each.turn.content for each in replies} == {"It is sunny. 🫙"}

    def test_it_samples_as_llm_chat_does(self, call):
        hot = {"n": 8, "seed": 3, "temperature": 1.6}
        replies = call(chat, QUESTION, TOOLS, max_tokens=150, **hot)
        [output] = call(stock, "chat", QUESTION, hot, tools=TOOLS)
        assert {each.sampling_changes["temperature"] for each in replies} == {(1.6, 1)}
        pairs = zip(replies, output.outputs, strict=True)
        clean = [(r.token_ids, list(o.token_ids)) for r, o in pairs if not r.interventions]
        assert len(clean) > 4 and all(ours == theirs for ours, theirs in clean)

    def test_a_stop_string_ends_the_answer_and_not_the_reasoning(self, call):
        [reply] = call(chat, QUESTION, stop=["first", "sunny"], extra_args=replay(ANSWER))
        assert (reply.turn.content, reply.turn.faults, reply.finish_reason) == (
            "It is ",
            [],
            "stop",
        )

    def test_a_begun_answer_is_continued(self, call):
        begun, rest = [HELLO, {"role": "assistant", "content": "It is"}], replay(" wet.<|return|>")
        [reply] = call(chat, begun, continue_final_message=True, extra_args=rest)
        assert (reply.turn.content, reply.turn.faults) == ("It is wet.", [])

    @pytest.mark.parametrize(
        ("arguments", "reason"), [({"guard": False}, None), ({"ignore_eos": True}, "ignore_eos")]
    )
    def test_without_the_mask_the_turn_is_still_parsed(self, call, arguments, reason):
        room = len(script(BROKEN))
        [reply] = call(chat, QUESTION, max_tokens=room, extra_args=replay(BROKEN), **arguments)
        assert (reply.token_ids, reply.stood_down) == (script(BROKEN), reason)
        assert reply.turn.content == "It is sunny. 🫙" and not any(reply.masked)

    @pytest.mark.parametrize(
        ("arguments", "cause"),
        [
            ({"messages": [QUESTION, QUESTION, [{"role": "tool"}, 7]]}, "^conversation 2: "),
            ({"messages": [QUESTION, [{"role": "user", "content": "so " * 140_000}]]}, "1: .*max"),
            ({"tools": [PAY | {"parameters": {"not": {}}}]}, "pay"),
            ({"messages": [[], QUESTION]}, "^conversation 0: "),
            ({"lora_request": [None] * 2}, "2 entries for 1"),
            ({"extra_args": {"harmony_guard": "off"}}, "guard=False"),
            ({"temprature": 1}, "temprature"),
            ({"top_p": 7}, "top_p"),
            ({"sampling_params": 1}, "pass its fields"),
        ],
    )
    def test_a_mistake_is_refused_before_anything_runs(self, call, arguments, cause):
        call(offline.draws)
        with pytest.raises(SpecError, match=cause):
            call(chat, **{"messages": QUESTION, "logprobs": True} | arguments)
        assert call(chat, QUESTION, max_tokens=1) and not call(offline.draws)

    def test_it_leaves_no_request_behind_and_takes_no_one_elses(self, call):
        assert call(offline.interrupted, [QUESTION] * 3) == 0
        refusal, arrived = call(offline.beside_a_queue, [QUESTION] * 3)
        assert "wait_for_completion" in refusal and arrived == 3


class TestItsOwnMethods:
    def test_chat_has_the_fixed_prompt_in_mode_guard_only(self, call):
        modes = [{"extra_args": {"harmony_guard": mode}} for mode in ("guard", "repair", "off")]
        options = {"tools": ORDER["tools"], "chat_template_kwargs": {"reasoning_effort": "high"}}
        guard, repair, off = call(stock, "chat", [ORDER["messages"]] * 3, modes, **options)
        assert guard.prompt_token_ids == render(ORDER | {"reasoning_effort": "high"}).token_ids
        assert guard.prompt == spell(guard.prompt_token_ids)
        assert guard.harmony_guard["prompt"] == [{"kind": "hidden_schema", "fixed": True}]
        assert repair.prompt == off.prompt and "to: any" in off.prompt
        assert repair.harmony_guard["prompt"] == [{"kind": "hidden_schema", "fixed": False}]
        assert not hasattr(off, "harmony_guard")

    def test_a_prompt_that_is_only_scored_is_fixed_too_and_says_so(self, call):
        scoring = {"max_tokens": 1, "logprobs": 2}
        [output] = call(stock, "chat", ORDER["messages"], scoring, tools=ORDER["tools"])
        assert output.prompt_token_ids == render(ORDER).token_ids
        assert output.harmony_guard["stood_down"] == "scoring" and output.harmony_guard["prompt"]

    @pytest.mark.parametrize(
        ("messages", "options"),
        [
            (QUESTION, {"chat_template": PROMPT + "{# mine #}"}),
            (QUESTION, {"add_generation_prompt": False}),
            ([{"role": "narrator", "content": "Once"}, HELLO], {}),
            ([{"role": "user", "content": "so " * 140_000}], {"tokenization_kwargs": CUT}),
        ],
    )
    def test_what_only_a_template_can_render_is_left_to_it(self, call, messages, options):
        modes = [{}, {"extra_args": {"harmony_guard": "off"}}]
        guard, off = call(stock, "chat", [messages] * 2, modes, **options)
        assert guard.prompt_token_ids == off.prompt_token_ids

    def test_the_mask_knows_the_tools(self, call):
        wrong = FRACTION.replace("7.5}<|return|>", '"seven"}<|call|>')
        tools = [{"type": "function", "function": PAY}]
        [output] = call(stock, "chat", QUESTION, {"extra_args": replay(wrong)}, tools=tools)
        assert "seven" not in output.outputs[0].text
        assert output.harmony_guard["interventions"][0]["kind"] == "schema_mismatch"

    def test_a_constraint_is_shown_and_its_params_can_be_used_again(self, call):
        from vllm.sampling_params import StructuredOutputsParams

        wet = {"structured_outputs": StructuredOutputsParams(json={"enum": ["wet"]})}
        turn = (
            "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
            '<|channel|>final<|message|>"dry"<|return|>'
        )
        spec = TurnSpec(response_format={"type": "json_schema", "schema": {"enum": ["wet"]}})
        for output in call(stock, "chat", [QUESTION] * 2, wet | {"extra_args": replay(turn)}):
            assert '{"enum":["wet"]}' in output.prompt
            read = parse(output.outputs[0].token_ids, spec)
            assert (read.reasoning, json.loads(read.content)) == ("One moment.", "wet")

    def test_the_mask_and_the_sampling_policy_apply(self, call):
        def sample(xargs=None, **settings):
            settings |= {"n": 30, "seed": 0, "extra_args": xargs}
            [output] = call(stock, "chat", QUESTION, settings, tools=TOOLS)
            return [list(each.token_ids) for each in output.outputs]

        def verdicts(turns):
            return {judge.verdict(tokens, None) for tokens in turns if len(tokens) < 150}

        guarded = sample({"harmony_guard_sampling": "off"}, temperature=1.6)
        off = sample({"harmony_guard": "off"}, temperature=1.6)
        assert verdicts(guarded) == {None} != verdicts(off)
        pinned = sample({"harmony_guard_sampling": "pin"}, temperature=0.5)
        assert sample(temperature=1.6) == pinned == sample() != guarded

    def test_a_raw_prompt_is_guarded_if_it_is_harmony(self, call):
        sampling = {"extra_args": replay(BROKEN)}
        guarded, story = call(stock, "generate", [PROMPT, "Once"], sampling)
        assert judge.verdict(list(guarded.outputs[0].token_ids), FUNCTIONS) is None
        assert guarded.harmony_guard["interventions"] and not hasattr(story, "harmony_guard")
        output = call(offline.from_text, PROMPT, max_tokens=99, **sampling)
        assert judge.verdict(list(output.token_ids), None) is None
        output = call(offline.from_text, "Once", stop="first", extra_args=replay(CALL))
        assert output.stop_reason == "first"  # It counts anywhere.

    @pytest.mark.parametrize(
        ("xargs", "cause"),
        [({"harmony_guard": "on"}, '"guard", "repair"'), ({"harmony_guard_spec": "[]"}, "object")],
    )
    def test_a_bad_setting_is_refused(self, call, xargs, cause):
        with pytest.raises(ValueError, match=cause):
            call(stock, "chat", QUESTION, {"extra_args": xargs})


def test_every_faulty_turn_is_captured_as_a_request_that_can_be_shown(call, captures, capsys):
    """More of them end at once than a server would let wait."""
    marked, sampling = [{"role": "user", "content": "Keep this."}], {"extra_args": replay(BROKEN)}
    replies = call(chat, [marked] * 300, ORDER["tools"], guard=False, **sampling)
    [output] = call(stock, "chat", marked, sampling, tools=ORDER["tools"])
    call(stock, "generate", PROMPT.replace("Hello", "Keep"), sampling)
    call(offline.flush_capture)
    turns = [json.loads(line) for path in sorted(captures.glob("*l")) for line in path.open()]
    *ours, own, raw = turns[-302:]
    assert [each["token_ids"] for each in ours] == [each.token_ids for each in replies]
    assert own["report"] == output.harmony_guard and raw["route"] == "/v1/completions"
    for turn in (ours[0], own):
        assert render(turn["request"], turn["route"]).token_ids == output.prompt_token_ids
    assert main(["check", str(captures)]) == 1 and not capsys.readouterr().err
