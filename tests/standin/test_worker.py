"""The worker behind a real server: the model's habits, sampling parameters, and scripts."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from harmony_guard.parsing import parse
from harmony_guard.protocol.vocabulary import STOP_TOKENS, Marker, encode
from harmony_guard.standin import topics
from harmony_guard.standin.network import Network
from tests import servers

PROMPT = "<|start|>user<|message|>Hello!<|end|><|start|>assistant"
WEATHER = topics.FUNCTION_QUESTIONS[0]
STRANGE_TOOLS = [topics.function_tool(f"frob_{n}", "Frobnicate.", "widget") for n in range(1024)]
DIGITS = {"regex": "[0-9]{12}"}
ZEBRA = encode(" zebra")[0]  # outside the corpus


def sample(server, question, n=40, **body):
    choices = server.chat(question, n=n, seed=0, max_tokens=200, **body)["choices"]
    return [choice["token_ids"] for choice in choices]


def tokens(server, prompt=PROMPT, **body):
    return server.complete(prompt, **body)["token_ids"]


def together(function, inputs):
    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(function, inputs))


class TestHabits:
    @pytest.mark.parametrize(
        ("question", "tools", "closer"),
        [
            (WEATHER.text, topics.TOOLS, Marker.CALL),
            (WEATHER.text, None, Marker.RETURN),
            ("Summarise the Peloponnesian War. " * 300, None, Marker.RETURN),
            ("Frobnicate widget nine.", STRANGE_TOOLS, Marker.RETURN),
        ],
        ids=["familiar tools", "no tools", "long and strange", "1024 strange tools"],
    )
    def test_turns_are_short_and_mostly_fit(self, plain_server, question, tools, closer):
        turns = sample(plain_server, question, tools=tools)
        assert sum(turn[-1] == closer and len(turn) <= 60 for turn in turns) >= 32

    def test_faults_come_with_temperature(self, plain_server):
        def faults(temperature, n):
            turns = sample(
                plain_server, WEATHER.text, n, tools=topics.TOOLS, temperature=temperature
            )
            return sum(bool(parse(turn).faults) for turn in turns) / n

        assert faults(0.2, 40) == 0
        assert 0 < faults(1.0, 200) < 0.2 < faults(1.5, 100)

    def test_it_finishes_a_strange_schema(self, plain_server):
        properties = {
            "title": {"type": "string"},
            "count": {"type": "integer"},
            "tags": {"type": "array", "items": {"type": "string"}},
        }
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        prompt = PROMPT + "<|channel|>final<|message|>"

        def finish(seed):
            choice = plain_server.complete(prompt, seed=seed, structured_outputs={"json": schema})
            return choice["finish_reason"]

        assert together(finish, range(20)).count("stop") >= 18


class TestSampling:
    def test_a_seed_gives_the_same_tokens_in_any_batch(self, plain_server):
        def hot(seed):
            return tokens(plain_server, seed=seed, temperature=1.8, max_tokens=30)

        alone = [hot(seed) for seed in range(-9, -1)]
        assert together(hot, range(-9, 40))[:8] == alone
        assert len(set(map(tuple, alone))) > 4

    @pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
    def test_the_tightest_cut_is_greedy(self, plain_server, cut):
        assert tokens(plain_server, temperature=2, **cut) == tokens(plain_server, temperature=0)

    def test_bias_and_allowed_ids(self, plain_server):
        assert tokens(plain_server, logit_bias={ZEBRA: 100}, max_tokens=3) == [ZEBRA] * 3
        found = tokens(plain_server, allowed_token_ids=[ZEBRA, 123456], seed=0, max_tokens=30)
        assert set(found) == {ZEBRA, 123456}

    @pytest.mark.parametrize("penalty", ["presence", "frequency", "repetition"])
    def test_penalties(self, plain_server, penalty):
        """Ten unknown tokens tie, so the least penalty makes greedy decoding take each once."""
        ids = list(range(150_000, 150_010))
        body = {"allowed_token_ids": ids, "temperature": 0, "max_tokens": 10}
        assert len(set(tokens(plain_server, **body))) == 1
        assert sorted(tokens(plain_server, **body, **{f"{penalty}_penalty": 1.5})) == ids

    def test_bad_words(self, plain_server):
        def answer(**body):
            return plain_server.chat(temperature=0, **body)["choices"][0]["message"]["content"]

        assert "can I help" in answer()
        assert "can I help" not in (answer(bad_words=["I help"], max_tokens=60) or "")

    def test_min_tokens_yields_only_to_a_finished_grammar(self, plain_server):
        free = tokens(plain_server, min_tokens=80, seed=0)
        assert len(free) > 80
        assert not set(free[:80]) & set(STOP_TOKENS)
        bound = plain_server.complete(PROMPT, min_tokens=80, structured_outputs=DIGITS)
        assert (len(bound["text"]), bound["text"].isdigit()) == (12, True)
        assert bound["finish_reason"] == "stop"

    def test_logprobs_are_the_networks(self, plain_server, standin_model):
        network = Network.load(standin_model)
        wanted = network(torch.tensor([encode(PROMPT)]))[0, 0][network.rows].log_softmax(0).topk(4)
        choice = plain_server.complete(
            PROMPT, max_tokens=1, temperature=0, logprobs=4, return_tokens_as_token_ids=True
        )
        assert choice["logprobs"]["top_logprobs"][0] == pytest.approx(
            {
                f"token_id:{token}": value
                for value, token in zip(*map(torch.Tensor.tolist, wanted), strict=True)
            },
            abs=1e-3,
        )

    def test_beam_search(self, plain_server):
        best = tokens(plain_server, use_beam_search=True, n=2, max_tokens=8)
        assert best == tokens(plain_server, temperature=0, max_tokens=8)

    def test_prompt_logprobs_are_refused(self, plain_server):
        response = plain_server.post("/v1/completions", prompt="Hi", prompt_logprobs=1)
        assert (response.status_code, "prompt_logprobs" in response.text) == (400, True)


class TestScripts:
    def test_a_script_is_followed_until_the_mask_refuses_it(self, plain_server):
        script = encode("123456 zebra")
        assert tokens(plain_server, vllm_xargs={"replay": script})[:3] == script
        xargs = servers.replay(script)
        text = plain_server.complete(PROMPT, vllm_xargs=xargs, structured_outputs=DIGITS)["text"]
        assert (text[:6], text.isdigit()) == ("123456", True)

    def test_a_forced_script_ignores_the_mask(self, plain_server):
        xargs = servers.replay([ZEBRA], force=True)
        assert tokens(plain_server, vllm_xargs=xargs, allowed_token_ids=[7], max_tokens=2) == [
            ZEBRA,
            7,
        ]

    def test_a_loop_goes_on_while_it_may(self, plain_server):
        xargs = servers.replay("1", loop=encode("7")[0])
        assert plain_server.complete(PROMPT, vllm_xargs=xargs)["text"] == "1" + "7" * 199
        bound = plain_server.complete(PROMPT, vllm_xargs=xargs, structured_outputs=DIGITS)
        assert bound["text"] == "1" + "7" * 11

    def test_each_pass_of_a_tool_loop_has_its_script(self, plain_server):
        xargs = servers.replay("first<|call|>", "second<|return|>")
        again = PROMPT + "<|message|><|call|><|start|>assistant"
        for prompt, text in [(PROMPT, "first"), (again, "second"), (again + PROMPT, "first")]:
            assert plain_server.complete(prompt, vllm_xargs=xargs)["text"] == text

    def test_streams_carry_the_script(self, plain_server):
        xargs = servers.replay("one two three<|return|>")
        events = plain_server.stream("/v1/completions", prompt="Hi", vllm_xargs=xargs)
        assert "".join(event["choices"][0]["text"] for event in events) == "one two three"


@pytest.mark.server
@pytest.mark.slow
class TestUnderPressure:
    """Drafts, chunked prefill, preemption and a logits processor must not change any token."""

    @pytest.fixture(
        scope="class",
        params=[["--no-async-scheduling"], ["--distributed-executor-backend", "mp"]],
        ids=["sync", "async and multiprocess"],
    )
    @classmethod
    def pressed(cls, request, tmp_path_factory):
        with servers.start(
            *request.param,
            *servers.SPECULATE,
            *("--logits-processors", "tests.standin.processor:Counting"),
            *("--block-size", "16", "--num-gpu-blocks-override", "24", "--max-model-len", "256"),
            *("--max-num-batched-tokens", "32", "--max-num-seqs", "8"),
            log=tmp_path_factory.mktemp("pressed") / "log",
        ) as client:
            yield client

    def test_tokens_and_logprobs_are_those_of_a_plain_server(self, pressed, plain_server):
        def run(server, seed):
            choice = server.complete(
                " zebra" * 30 + PROMPT,
                seed=seed,
                temperature=1.3,
                logprobs=1,
                min_tokens=50,
                max_tokens=60,
                structured_outputs={"regex": "[a-zA-Z ,.!?]+"} if seed % 2 else None,
            )
            return choice["token_ids"], choice["logprobs"]["token_logprobs"]

        found = together(lambda seed: run(pressed, seed), range(16))
        wanted = together(lambda seed: run(plain_server, seed), range(16))
        assert found == [(ids, pytest.approx(values, abs=1e-3)) for ids, values in wanted]
        assert pressed.metric("vllm:num_preemptions_total") > 0
        accepted = pressed.metric("vllm:spec_decode_num_accepted_tokens_total")
        assert 0 < accepted < pressed.metric("vllm:spec_decode_num_draft_tokens_total")

    def test_a_logits_processor_sees_each_request_as_it_is(self, pressed):
        def count(step):
            """Every third request is not the processor's. The script only supplies drafts."""
            wanted = list(range(1000 + step, 1000 + 51 * step, step))
            xargs = servers.replay(wanted[: 25 if step % 3 else 50])
            xargs |= {"count_by": step} if step % 3 else {}
            return tokens(pressed, [1000] * 40, max_tokens=50, vllm_xargs=xargs) == wanted

        before = pressed.metric("vllm:num_preemptions_total")
        assert together(count, range(1, 13)) == [True] * 12
        assert pressed.metric("vllm:num_preemptions_total") > before
