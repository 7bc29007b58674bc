"""The `--logits-processors` class in real servers: alone, and beside the backend."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harmony_guard.cli import main
from harmony_guard.protocol.vocabulary import Marker
from harmony_guard.standin import topics
from tests import servers
from tests.judge import ids, raw, verdict

pytestmark = pytest.mark.server

PROCESSOR = (
    "--logits-processors",
    "harmony_guard.engines.vllm.logits_processor:HarmonyLogitsProcessor",
)
SMALL_CACHE = (
    "--block-size=64",
    "--num-gpu-blocks-override=10",
    "--max-model-len=512",
    "--max-num-seqs=8",
)
PROMPT = "<|start|>user<|message|>Hello!<|end|><|start|>assistant"
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
ANSWER = THOUGHT + "<|channel|>final<|message|>Hello 🫙!<|return|>"
MALFORMED = THOUGHT + "assistant<|channel|>final<|message|>Hello!<|return|>"
NAMES = [tool["function"]["name"] for tool in topics.TOOLS]
REJECT = {"harmony_guard_unenforceable": "reject"}
STOOD_DOWN = "the logits processor leaves a request unmasked: "


def call(name, arguments="{}"):
    return f"{THOUGHT}<|channel|>commentary to=functions.{name}<|message|>{arguments}<|call|>"


def spec(**arguments):
    return {"harmony_guard_spec": json.dumps(arguments)}


def strict(name, **properties):
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    return {"name": name, "strict": True, "parameters": {"type": "object", **schema}}


def written(server, turn, prompt=PROMPT, xargs=None, **body):
    """The tokens that come out when the model tries to write `turn`."""
    xargs = servers.replay(turn, **(xargs or {}))
    return server.complete(prompt, vllm_xargs=xargs, seed=0, **body)["token_ids"]


def together(function, inputs):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, inputs))


class TestAlone:
    """No patches, bad drafts in every other step, few slots, and a cache that runs out."""

    @pytest.fixture(scope="class")
    @classmethod
    def alone(cls):
        flags = (*PROCESSOR, *servers.SPECULATE, *SMALL_CACHE)
        with servers.start(*flags, env={"HARMONY_GUARD_BACKEND": "off"}) as client:
            yield client
            assert client.is_healthy()
            assert "in the logits processor hook" not in client.log()

    def test_a_well_formed_turn_passes_untouched(self, alone):
        assert written(alone, ANSWER) == ids(ANSWER)

    def test_a_malformed_turn_is_steered(self, alone):
        tokens = written(alone, MALFORMED)
        assert tokens[: len(ids(THOUGHT))] == ids(THOUGHT)
        assert verdict(tokens) is None

    @pytest.mark.needs_vllm(0, 35, why="logit_bias beside speculative decoding")
    def test_a_model_that_prefers_the_wrong_closer_simply_stops(self, alone):
        prompt, bias = PROMPT + "<|channel|>final<|message|>Hello", {Marker.END.value: 100}
        assert alone.complete(prompt, logit_bias=bias)["token_ids"] == [Marker.RETURN]

    @pytest.mark.parametrize("mode", ["off", "repair", False])
    def test_a_request_can_opt_out(self, alone, mode):
        assert written(alone, MALFORMED, xargs={"harmony_guard": mode}) == ids(MALFORMED)

    def test_hot_chat_is_well_formed_only_under_the_mask(self, alone):
        def malformed(mode):
            body = {"tools": topics.TOOLS, "temperature": 1.6, "max_tokens": 80, "n": 16, "seed": 0}
            question = topics.FUNCTION_QUESTIONS[0].text
            choices = alone.chat(question, vllm_xargs={"harmony_guard": mode}, **body)["choices"]
            ended = [each["token_ids"] for each in choices if each["finish_reason"] != "length"]
            assert len(ended) >= 8
            return sum(verdict(tokens, None) is not None for tokens in ended)

        assert malformed("guard") == 0 < malformed("off")

    def test_a_call_to_a_missing_tool_passes_as_written(self, alone):
        xargs = spec(tools=[{"name": "delete_user"}], tool_choice="required")
        assert written(alone, call("get_user"), xargs=xargs) == ids(call("get_user"))

    def test_recycled_slots_and_reordered_rows_keep_their_own_specs(self, alone):
        def run(number):
            name, kind = f"tool{number}", number % 3
            turn = call(name if kind == 0 else "tool99")
            xargs = spec(tools=[{"name": name}], tool_choice={"type": "function", "name": name})
            xargs["harmony_guard"] = "off" if kind == 2 else "guard"
            tokens = written(
                alone, turn, xargs=xargs | {"harmony_guard_reserve": "off"}, max_tokens=24
            )
            return re.search(rb"to=functions\.tool(\d+)", raw(tokens))[1]

        expected = [99 if number % 3 == 2 else number for number in range(18)]
        assert list(map(int, together(run, range(18)))) == expected

    def test_drafts_and_preemption_leave_the_mask_and_the_budget_exact(self, alone):
        word = ids(" on")[0]

        def run(_):
            opening = "<|channel|>analysis<|message|>"
            return written(alone, opening, xargs={"loop": word}, max_tokens=240, temperature=0)

        counters = ("vllm:num_preemptions_total", "vllm:spec_decode_num_accepted_tokens_total")
        undisturbed = run(None)
        before = [alone.metric(name) for name in counters]
        assert together(run, range(4)) == [undisturbed] * 4
        for name, count in zip(counters, before, strict=True):
            assert alone.metric(name) > count, name
        assert undisturbed.count(word) > 150
        # Whether the stand-in ends its answer in time depends on the CPU that trained it.
        was_cut = len(undisturbed) == 240 and undisturbed[-1] != Marker.RETURN
        assert verdict(undisturbed + [Marker.RETURN] * was_cut) is None

    def test_it_continues_a_prefilled_message(self, alone):
        prefill = "<|channel|>final<|message|>Hello"
        tokens = written(alone, " there<|end|>", PROMPT + prefill)
        assert tokens[0] == ids(" there")[0]
        assert verdict(ids(prefill) + tokens) is None

    def test_a_strict_tool_is_enforced(self, alone):
        xargs = spec(tools=[strict("f", n={"enum": [7]})], tool_choice="required")
        good, bad = call("f", '{"n":7}'), call("f", '{"n":8}')
        assert written(alone, good, xargs=xargs) == ids(good)
        assert written(alone, bad, xargs=xargs)[: len(ids(bad)) - 2] == ids(good)[:-2]

    @pytest.mark.parametrize(
        ("xargs", "cause"),
        [
            ({"harmony_guard": "maybe"}, "vllm_xargs.harmony_guard is 'maybe'"),
            ({"harmony_guard_spec": "{"}, "not valid JSON"),
            (spec(tools=[{"name": "two words"}]) | REJECT, "cannot hold the tool name"),
            (spec(tools=[strict("f", n={"$ref": "#/nowhere"})]) | REJECT, "tool 'f'"),
            (spec(tools=[strict(f"f{n}", n={"const": n}) for n in range(33)]), "up to 32 schemas"),
        ],
    )
    def test_bad_arguments_get_a_400(self, alone, xargs, cause):
        response = alone.post("/v1/completions", prompt=ids(PROMPT), vllm_xargs=xargs)
        assert response.status_code == 400
        assert cause in response.json()["error"]["message"]

    def test_a_keyword_that_cannot_be_enforced_is_logged(self, alone):
        alone.complete(PROMPT, vllm_xargs=spec(tools=[strict("listy", n={"contains": {}})]))
        assert "not enforced in full: ('listy',)" in alone.log()

    def test_a_clients_own_constraint_rules(self, alone):
        choice = alone.complete(PROMPT, structured_outputs={"regex": "[0-9]{6}"}, seed=0)
        assert len(choice["text"]) == 6 and choice["text"].isdecimal()
        assert STOOD_DOWN + "it brings its own structured_outputs" in alone.log()

    @pytest.mark.parametrize(
        ("prompt", "xargs", "body", "reason"),
        [
            ("Once upon a time", {}, {}, "not_harmony"),
            (PROMPT, {}, {"ignore_eos": True, "max_tokens": len(ids(MALFORMED))}, "ignore_eos"),
            (PROMPT + "<|channel|>gossip", {}, {}, "the prompt ends in a message"),
            (PROMPT, {"force": True}, {}, "a forbidden token was sampled"),
        ],
    )
    def test_it_stands_down_for_one_request_and_says_so(self, alone, prompt, xargs, body, reason):
        odd, usual = together(
            lambda arguments: written(alone, MALFORMED, **arguments),
            [{"prompt": prompt, "xargs": xargs, **body}, {}],
        )
        assert odd == ids(MALFORMED)
        assert verdict(usual) is None
        assert STOOD_DOWN + reason in alone.log()

    def test_with_no_legal_token_left_the_model_chooses(self, alone):
        xargs = spec(response_format={"type": "choice", "choice": ["yes"]})
        turn = "<|channel|>final<|message|>yes indeed"
        limits = {"min_tokens": 5, "max_tokens": 40}
        assert written(alone, turn, xargs=xargs)[4] == Marker.RETURN
        assert written(alone, turn, xargs=xargs, **limits)[:5] == ids(turn)

    def test_doctor_sees_that_it_is_alone(self, alone, capsys):
        assert main(["doctor", alone.url]) == 0
        assert "only the logits processor is loaded" in capsys.readouterr().out


@pytest.mark.slow
class TestBesideTheBackend:
    @pytest.fixture(scope="class")
    @classmethod
    def both(cls):
        with servers.start(*PROCESSOR, *servers.GUARD) as client:
            yield client

    def test_the_backend_guards_and_the_processor_keeps_out(self, both):
        # Past the processor's limit, so a second guard would refuse the request or log it.
        tools = [strict(f"f{n}", n={"const": n}) for n in range(33)]
        tools = [{"type": "function", "function": tool} for tool in tools]
        turn = call("f3", '{"n":3}')
        reply = both.chat(tools=tools, vllm_xargs=servers.replay(turn), max_tokens=200)
        assert reply["choices"][0]["token_ids"] == ids(turn)
        assert reply["harmony_guard"]["mode"] == "guard"
        assert verdict(written(both, MALFORMED)) is None
        assert STOOD_DOWN not in both.log()

    @pytest.mark.parametrize("mode", ["off", "repair"])
    def test_neither_masks_in_the_other_modes(self, both, mode):
        assert written(both, MALFORMED, xargs={"harmony_guard": mode}) == ids(MALFORMED)
