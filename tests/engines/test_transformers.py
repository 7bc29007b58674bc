"""The processor and `chat` in the real `generate`, on the stand-in and on random weights."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from harmony_guard import FaultKind, Guard, SpecError, TurnSpec
from harmony_guard.decoding.constrained import ConstrainedPhase
from harmony_guard.engines.transformers import (
    Effect,
    HarmonyLogitsProcessor,
    chat,
    well_formed_alone,
)
from harmony_guard.protocol.vocabulary import END_OF_TEXT, STOP_TOKENS, Marker
from harmony_guard.standin import topics
from tests.engines.vllm.turns import get_weather
from tests.judge import ids, plain, raw, verdict
from tests.prompting.cases import render
from tests.walks import WIDTH, allowed, mask_of

pytestmark = pytest.mark.filterwarnings("error:harmony-guard")

PROMPT = "<|start|>user<|message|>Hello!<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
HELLO = [{"role": "user", "content": "Hello!"}]
WEATHER = [{"role": "user", "content": topics.FUNCTION_QUESTIONS[0].text}]
NAMES = [tool["function"]["name"] for tool in topics.TOOLS]
GET_TIME = '<|channel|>commentary to=functions.get_time<|message|>{"city":"Oslo"}'
NO_ARGUMENTS = [{"name": "ping", "strict": True}]


@pytest.fixture(scope="module")
def noise(model):
    """The same architecture and vocabulary, with random weights: it knows nothing of Harmony."""
    torch.manual_seed(0)
    noise = AutoModelForCausalLM.from_config(model.config).eval()
    noise.generation_config = model.generation_config
    return noise


@pytest.fixture(autouse=True)
def quick_and_seeded(monkeypatch, one_thread):
    stock = torch.multinomial

    def multinomial(weights, num_samples):
        """The same distribution from one random number a row. torch draws one for each token."""
        if num_samples > 1 or weights.is_cuda:
            return stock(weights, num_samples)
        totals = weights.cumsum(dim=1)
        return torch.searchsorted(totals, (1 - torch.rand(len(totals), 1)) * totals[:, -1:])

    monkeypatch.setattr(torch, "multinomial", multinomial)
    torch.manual_seed(0)


def one_of(*choices, max_tokens=30):
    """A spec whose turns end, whatever the model."""
    return TurnSpec(response_format={"type": "choice", "choice": choices}, max_tokens=max_tokens)


def generate(model, processor, prompts=(PROMPT,), **settings):
    """The new tokens of each row, up to its stop token."""
    prompts = [ids(prompt) for prompt in prompts]
    width = max(map(len, prompts))
    padded = torch.tensor([[END_OF_TEXT] * (width - len(p)) + p for p in prompts]).to(model.device)
    settings = {"max_new_tokens": 40, "attention_mask": padded != END_OF_TEXT, **settings}
    rows = model.generate(padded, logits_processor=[processor], **settings)[:, width:].tolist()
    return [
        row[: next((i + 1 for i, t in enumerate(row) if t in STOP_TOKENS), None)] for row in rows
    ]


def assert_answers(tokens, text):
    assert verdict(tokens) is None
    assert raw(tokens).endswith(f"<|message|>{text}<|return|>".encode())


def legal(processor, *rows):
    """What the processor leaves of each row, given the tokens so far."""
    scores = processor(torch.tensor([ids(row) for row in rows]), torch.zeros(len(rows), WIDTH))
    return [row.isfinite().nonzero().flatten().tolist() for row in scores]


def by_a_fresh_guard(prompt):
    return allowed(mask_of(Guard(prompt=ids(prompt)))).tolist()


def preferring(turn):
    """A logits processor that makes a model want these tokens."""
    wanted = iter(turn)

    def prefer(tokens, scores):
        scores[:, next(wanted, 0)] += 1000
        return scores

    return prefer


class TestProcessor:
    @pytest.mark.parametrize("is_open", [None, False])
    def test_a_call_to_a_missing_tool_passes_as_written(self, model, is_open):
        turn, spec = ids(GET_TIME + "<|call|>"), TurnSpec(NO_ARGUMENTS, tool_choice="required")
        prefer, guard = preferring(turn), HarmonyLogitsProcessor(spec, open_recipient=is_open)
        [written] = generate(model, lambda t, scores: guard(t, prefer(t, scores)), do_sample=False)
        assert (written == turn) == (is_open is None)

    def test_padded_rows_have_their_own_specs_and_end_in_their_own_time(self, noise):
        named = {"type": "function", "name": "ping"}
        must_call = TurnSpec(NO_ARGUMENTS, tool_choice=named, thinking_budget=2)
        specs = [one_of("yes", max_tokens=10), one_of("no"), must_call]
        prompts = [PROMPT, PROMPT.replace("Hello", "Hello there, you"), PROMPT]
        turns = generate(
            noise, HarmonyLogitsProcessor(specs), prompts, num_return_sequences=2, max_new_tokens=80
        )
        for turn, text in zip(turns[:4], ["yes", "yes", "no", "no"], strict=True):
            assert_answers(turn, text)
        assert all(verdict(turn, ["ping"], may_answer=False) is None for turn in turns[4:])
        assert len(set(map(len, turns))) > 2

    def test_it_leaves_a_well_formed_turn_untouched(self, model, tokenizer):
        prompts = tokenizer.apply_chat_template([HELLO], add_generation_prompt=True, tokenize=False)
        [alone] = generate(model, lambda _, scores: scores, prompts, do_sample=False)
        assert verdict(alone) is None
        assert generate(model, HarmonyLogitsProcessor(), prompts, do_sample=False) == [alone]

    @pytest.mark.parametrize("in_place", [True, False])
    def test_it_masks_a_copy_on_request(self, in_place):
        scores = torch.zeros(2, WIDTH)
        masked = HarmonyLogitsProcessor(in_place=in_place)(torch.tensor([ids(PROMPT)] * 2), scores)
        assert masked.isinf().any()
        assert scores.isinf().any() == in_place

    @pytest.mark.parametrize("do_sample", [False, True])
    def test_beam_search(self, noise, do_sample):
        processor = HarmonyLogitsProcessor([one_of("yes"), one_of("no")])
        beams = {"num_beams": 3, "num_return_sequences": 2, "do_sample": do_sample}
        turns = generate(noise, processor, [PROMPT] * 2, **beams)
        for turn, text in zip(turns, ["yes", "yes", "no", "no"], strict=True):
            assert_answers(turn, text)

    @pytest.mark.parametrize("drafter", ["assistant_model", "prompt_lookup_num_tokens"])
    def test_drafts_change_neither_the_turn_nor_its_effect(self, model, noise, drafter):
        history = "<|channel|>analysis<|message|>A cat<|end|><|start|>user<|message|>Hello!<|end|>"
        prompt = torch.tensor([ids(f"{PROMPT}{history}<|start|>assistant")])
        processor = HarmonyLogitsProcessor(one_of("yes", max_tokens=20), measure=True)

        def run(**drafting):
            output = model.generate(
                prompt, logits_processor=[processor], do_sample=False, max_new_tokens=20, **drafting
            )
            return output[0, prompt.shape[1] :].tolist(), processor.effects(output)[0]

        turn, effect = run()
        drafted, drafted_effect = run(**{drafter: noise if drafter == "assistant_model" else 4})
        assert_answers(turn, "yes")
        assert drafted == turn
        assert drafted_effect == pytest.approx(effect, rel=1e-3)

    def test_it_continues_a_prefilled_message(self, noise):
        prefill = "<|channel|>final<|message|>ab"
        [turn] = generate(noise, HarmonyLogitsProcessor(one_of("abc", "xyz")), [PROMPT + prefill])
        assert turn == ids("c<|return|>")

    def test_a_second_call_starts_afresh(self, noise):
        processor = HarmonyLogitsProcessor(one_of("yes"))
        past = f"{PROMPT}<|channel|>final<|message|>yes<|end|>"
        for prompts in ([PROMPT], [PROMPT], [past + PROMPT], [past * 9 + PROMPT], [PROMPT] * 2):
            for turn in generate(noise, processor, prompts):
                assert_answers(turn, "yes")

    def test_rows_may_swap_and_go_back(self):
        processor = HarmonyLogitsProcessor()
        for step in (
            ["", ""],
            ["<|channel|>", "<|channel|>"],
            ["<|channel|>final", "<|channel|>analysis"],
            ["<|channel|>analysis<|message|>", "<|channel|>final<|message|>"],
            ["<|channel|>final<|message|>Hi", "<|channel|>final<|message|>Ho"],
            ["<|channel|>comment", "<|channel|>final"],
        ):
            rows = [PROMPT + row for row in step]
            assert legal(processor, *rows) == [by_a_fresh_guard(row) for row in rows]

    def test_a_forbidden_token_lifts_the_mask_until_it_is_taken_back(self):
        processor = HarmonyLogitsProcessor()
        legal(processor, PROMPT)
        assert len(legal(processor, PROMPT + "<|end|>")[0]) == WIDTH
        good = PROMPT + "<|channel|>"
        assert legal(processor, good) == [by_a_fresh_guard(good)]

    def test_it_stops_where_the_call_token_is_not_a_stop_token(self, model):
        processor = HarmonyLogitsProcessor(TurnSpec(NO_ARGUMENTS, tool_choice="required"))
        prompt = torch.tensor(
            [ids(PROMPT + "<|channel|>commentary to=functions.ping<|message|>{}")]
        )
        settings = {"eos_token_id": Marker.RETURN.value, "max_new_tokens": 80}
        output = model.generate(prompt, logits_processor=[processor], **settings)
        assert output[0, -2:].tolist() == [Marker.CALL, Marker.RETURN]

    def test_it_warns_and_goes_on_when_the_schema_engine_gives_up(self, monkeypatch):
        def give_up(self, token):
            raise RuntimeError("too costly")

        monkeypatch.setattr(ConstrainedPhase, "push", give_up)
        processor, body = HarmonyLogitsProcessor([one_of("a"), TurnSpec()]), PROMPT + FINAL
        legal(processor, body, body)
        with pytest.warns(RuntimeWarning, match="row 0: the schema engine gave up"):
            spent, other = legal(processor, body + "a", body + "a")
        assert (len(spent), other) == (WIDTH, by_a_fresh_guard(body + "a"))

    def test_it_warns_when_the_host_has_left_no_legal_token(self, noise):
        processor, prompt = HarmonyLogitsProcessor(one_of("a")), FINAL
        with pytest.warns(RuntimeWarning, match="row 0: every legal token") as caught:
            [turn] = generate(
                noise, processor, [PROMPT + prompt], min_new_tokens=3, max_new_tokens=3
            )
        assert len(caught) == 1
        assert turn[0] == ids("a")[0] and len(turn) == 3

    @pytest.mark.parametrize("temperature", [0, 0.5, 1])
    @pytest.mark.parametrize(
        ("body", "closer", "strays"),
        [
            (FINAL + "Hi", "<|return|>", "<|end|><|endoftext|>"),
            ("<|channel|>analysis<|message|>Hm", "<|end|>", "<|start|><|call|>"),
        ],
    )
    def test_the_right_closer_gets_the_probability_of_the_wrong_ones(
        self, body, closer, strays, temperature
    ):
        scores, [right], [word] = torch.full((2, WIDTH), -math.inf), ids(closer), plain(" so")
        scores[:, [word, *ids(strays), Marker.MESSAGE]] = torch.tensor([2.0, 3.0, 1.0, 9.0])
        scores[0, right] = 0  # In the other row the host has ruled it out.
        processor = HarmonyLogitsProcessor(temperature=temperature)
        moved, ruled_out = processor(torch.tensor([ids(PROMPT + body)] * 2), scores)
        total = temperature and sum(math.exp(logit / temperature) for logit in (0, 3, 1))
        expected = temperature * math.log(total) if temperature else 3
        assert moved[[word, right]].tolist() == pytest.approx([2, expected])
        assert (moved.isfinite().sum(), ruled_out.isfinite().sum()) == (2, 1)

    def test_it_warns_of_a_prompt_that_is_not_harmony(self):
        with pytest.warns(RuntimeWarning, match="not in the Harmony format"):
            assert legal(HarmonyLogitsProcessor(), "Hello") == [by_a_fresh_guard(PROMPT)]

    def test_mistakes_get_clear_errors(self):
        with pytest.raises(SpecError, match="cannot hold the tool name"):
            HarmonyLogitsProcessor(TurnSpec([{"name": "two words"}]))
        with pytest.raises(SpecError, match="must be a TurnSpec"):
            HarmonyLogitsProcessor(topics.TOOLS)
        with pytest.raises(SpecError, match="2 specs do not fit a batch of 3"):
            legal(HarmonyLogitsProcessor([TurnSpec()] * 2), *[PROMPT] * 3)
        with pytest.raises(SpecError, match="Pad on the left"):
            legal(HarmonyLogitsProcessor(), PROMPT + "<|endoftext|>")

    @pytest.mark.gpu
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
    def test_closers_on_a_gpu(self, gpu, dtype):
        """The wrong closer is as likely as the right one, is NaN, or stands in a header."""
        rows = [FINAL + "Hi", FINAL + "Hi", "<|channel|>final <|constrain|>"]
        prompts = [ids(PROMPT + row) for row in rows]
        padded = [[END_OF_TEXT] * (max(map(len, prompts)) - len(p)) + p for p in prompts]
        scores = torch.full((3, WIDTH), -90.0, dtype=dtype, device=gpu)
        scores[:, ids("<|return|><|end|>")] = 1
        scores[1, Marker.END] = math.nan
        HarmonyLogitsProcessor()(torch.tensor(padded, device=gpu), scores)
        expected = pytest.approx([1 + math.log(2), 1, -math.inf], rel=torch.finfo(dtype).eps)
        assert scores[:, Marker.RETURN].tolist() == expected
        assert scores[:, Marker.END].isneginf().all()

    @pytest.mark.gpu
    @pytest.mark.parametrize(
        "dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.bfloat16]
    )
    def test_generate_on_a_gpu(self, gpu, model, dtype):
        noise = AutoModelForCausalLM.from_config(model.config, dtype=dtype).to(gpu).eval()
        noise.generation_config = model.generation_config
        processor = HarmonyLogitsProcessor(one_of("yes"), measure=True)
        for turn in generate(noise, processor, [PROMPT] * 8):
            assert_answers(turn, "yes")


class TestEffect:
    @pytest.mark.parametrize(("temperature", "kept"), [(1, 1 / 4), (0.5, 1 / 10), (0, 0)])
    def test_by_hand(self, temperature, kept):
        """The model gives a stray <|end|> three times the weight of <|channel|>."""
        processor = HarmonyLogitsProcessor(measure=True, temperature=temperature)
        scores = torch.full((1, WIDTH), -math.inf)
        scores[0, Marker.CHANNEL], scores[0, Marker.END] = 0, math.log(3)
        processor(torch.tensor([ids(PROMPT)]), scores)
        effects = processor.effects(torch.tensor([ids(PROMPT + "<|channel|>")]))
        assert effects == [pytest.approx(Effect(1, 1, 1 - kept, kept), abs=1e-6)]

    @pytest.mark.parametrize(("last", "kept"), [("<|return|>", 1 / 4), (" so", 1)])
    def test_a_moved_probability_is_not_taken_for_the_models_own(self, last, kept):
        """A word, the closer and a wrong closer weigh 4, 1 and 3."""
        processor, prompt = HarmonyLogitsProcessor(measure=True), PROMPT + FINAL + "Hi"
        scores = torch.full((1, WIDTH), -math.inf)
        scores[0, ids(" so<|return|><|end|>")] = torch.tensor([4.0, 1.0, 3.0]).log()
        processor(torch.tensor([ids(prompt)]), scores)
        effects = processor.effects(torch.tensor([ids(prompt + last)]))
        assert effects == [pytest.approx(Effect(1, 0, 3 / 8, kept), abs=1e-6)]

    def test_the_estimate_matches_counted_unguarded_samples(self, model, tokenizer):
        def sample(count, **settings):
            hot = {"temperature": 1.5, "sampling": "off", "max_tokens": 36, "answer_reserve": 0}
            settings |= {"num_return_sequences": count, "top_k": 0, "unoffered": "steer", **hot}
            return chat(model, tokenizer, WEATHER, topics.TOOLS, **settings)

        def stays_inside(reply):
            return all(map(Guard(TurnSpec(topics.TOOLS)).accept, reply.token_ids))

        guarded, count = sample(16, measure=True), 60
        estimate = well_formed_alone(reply.effect for reply in guarded)
        counted = sum(map(stays_inside, sample(count, guard=False))) / count
        error = math.hypot(estimate.standard_error, math.sqrt(counted * (1 - counted) / count))
        assert all(map(stays_inside, guarded))
        assert abs(estimate.value - counted) < 3 * error < min(counted, 1 - counted)

    def test_the_estimate_by_hand(self):
        estimate = well_formed_alone(Effect(1, 0, 1 - kept, kept) for kept in (0.2, 0.6))
        assert estimate == pytest.approx((0.4, 0.2))
        with pytest.raises(ValueError, match="at least one"):
            well_formed_alone([])

    def test_there_is_none_for_beams(self, noise):
        processor = HarmonyLogitsProcessor(one_of("yes", max_tokens=12), measure=True)
        generate(noise, processor, num_beams=2, num_return_sequences=2, do_sample=False)
        with pytest.raises(ValueError, match="no beam search"):
            processor.effects(torch.zeros(2, 20))


class TestChat:
    def test_a_batch_gives_a_parsed_turn_each(self, model, tokenizer):
        call, answer = chat(model, tokenizer, [WEATHER, HELLO], topics.TOOLS, temperature=0)
        [tool_call] = call.turn.tool_calls
        assert (tool_call.name, tool_call.arguments) == ("get_weather", '{"city":"Paris"}')
        assert answer.turn.content == "Hello! How can I help you today?"
        assert (call.finish_reason, answer.finish_reason) == ("tool_calls", "stop")
        for reply in (call, answer):
            assert verdict(reply.token_ids, NAMES) is None
            assert (reply.reasoning_cut, reply.effect, reply.sampling_changes) == (False, None, {})

    def test_it_stops_at_a_call_whatever_the_checkpoint_says(self, model, tokenizer, monkeypatch):
        monkeypatch.setattr(model.generation_config, "eos_token_id", Marker.RETURN.value)
        [reply] = chat(model, tokenizer, WEATHER, topics.TOOLS, guard=False, do_sample=False)
        assert reply.token_ids[-1] == Marker.CALL

    def test_the_budget_reaches_an_answer_and_a_cut_shows(self, noise, tokenizer):
        [guarded] = chat(noise, tokenizer, HELLO, max_tokens=8)
        assert guarded.turn.content and guarded.reasoning_cut
        assert guarded.finish_reason == "length"
        assert [fault.kind for fault in guarded.turn.faults] == [FaultKind.TRUNCATED]
        [alone] = chat(noise, tokenizer, HELLO, max_tokens=8, guard=False)
        assert Marker.MESSAGE not in alone.token_ids and not alone.reasoning_cut

    def test_the_context_limits_the_budget(self, noise, tokenizer, monkeypatch):
        prompt = render(HELLO)
        monkeypatch.setattr(noise.config, "max_position_embeddings", len(prompt) + 10)
        [reply] = chat(noise, tokenizer, HELLO)
        assert len(reply.token_ids) == 10 and reply.turn.content

    def test_a_long_prompt_takes_no_room_from_a_short_one(self, noise, tokenizer, monkeypatch):
        long = [{"role": "user", "content": "Hello!" + " so" * 10}]
        monkeypatch.setattr(noise.config, "max_position_embeddings", len(render(long)) + 10)
        replies = chat(noise, tokenizer, [HELLO, long], num_return_sequences=2)
        assert [len(each.token_ids) + each.withheld_tokens for each in replies] == [20, 20, 10, 10]
        assert [each.prompt_token_ids for each in replies[1:3]] == [render(HELLO), render(long)]
        assert all(each.masked == [True] * len(each.token_ids) for each in replies)

    def test_a_python_function_is_a_tool(self, model, tokenizer):
        [reply] = chat(model, tokenizer, WEATHER, [get_weather], temperature=0)
        assert b"// The town.\ncity: string," in raw(reply.prompt_token_ids)
        assert reply.turn.tool_calls[0].name == "get_weather"

    def test_a_stop_string_ends_only_its_own_row(self, model, tokenizer):
        settings = {"temperature": 0, "stop_strings": ["weather"]}
        cut, whole = chat(model, tokenizer, [WEATHER, HELLO], topics.TOOLS, **settings)
        assert raw(cut.token_ids).endswith(b" weather") and cut.finish_reason == "stop"
        assert verdict(whole.token_ids) is None

    @pytest.mark.parametrize(
        ("arguments", "changes", "temperature", "candidates"),
        [
            ({}, {"top_k": (50, 0)}, 1, WIDTH),
            ({"temperature": 2}, {"temperature": (2, 1), "top_k": (50, 0)}, 1, WIDTH),
            ({"temperature": 0.5, "top_k": 5}, {}, 0.5, 5),
            ({"generation_config": GenerationConfig(do_sample=True, top_k=5)}, {}, 1, 5),
            ({"sampling": "off", "temperature": 2}, {}, 2, 50),
            ({"sampling": "pin", "top_k": 5}, {"top_k": (5, 0)}, 1, WIDTH),
            (
                {"sampling": "pin", "do_sample": False, "top_k": 0},
                {"temperature": (0, 1)},
                1,
                WIDTH,
            ),
        ],
    )
    def test_the_policy_reaches_the_sampler(
        self, noise, tokenizer, monkeypatch, arguments, changes, temperature, candidates
    ):
        seen, multinomial = [], torch.multinomial
        monkeypatch.setattr(
            torch, "multinomial", lambda p, **k: seen.append(p) or multinomial(p, **k)
        )
        spy = [lambda _, scores: seen.append(scores.clone()) or scores]
        settings = {"max_tokens": 1, "guard": False, "logits_processor": spy, **arguments}
        [reply] = chat(noise, tokenizer, HELLO, **settings)
        logits, probabilities = seen
        assert reply.sampling_changes == changes
        expected = (logits[0].topk(candidates).values / temperature).softmax(dim=0)
        torch.testing.assert_close(
            probabilities[0].topk(candidates).values, expected, rtol=1e-3, atol=0
        )

    def test_a_call_to_a_tool_that_is_not_on_offer(self, model, tokenizer):
        wrong = ids("<|channel|>commentary to=functions.get_user<|message|>{}<|call|>")
        right = ids(FINAL + "I cannot.<|return|>")

        def scripted(tokens, scores):
            """Follows `wrong` as far as it may, and `right` once it has had a tool result."""
            for row, so_far in zip(scores, tokens.tolist(), strict=True):
                start = len(so_far) - so_far[::-1].index(Marker.START) + 1
                turn, done = right if Marker.CALL in so_far else wrong, so_far[start:]
                if done == turn[: len(done)] != turn:
                    row[turn[len(done)]] += 100
            return scores

        def replies(**settings):
            tools = [topics.function_tool("delete_user", "Delete.", "name")]
            settings |= {"logits_processor": [scripted], "max_tokens": 60}
            return chat(model, tokenizer, [HELLO, WEATHER], tools, temperature=0, **settings)

        for reply in replies():
            assert (reply.token_ids, reply.withheld_tokens) == (right, len(wrong))
            assert (reply.interventions, reply.finish_reason) == ([("unknown_function", 0)], "stop")
        for policy, name in [("deliver", "get_user"), ("steer", "delete_user")]:
            assert replies(unoffered=policy)[0].turn.tool_calls[0].name == name

    @pytest.mark.parametrize(
        "rest", ["<|start|>user", "<|start|>assistant" + GET_TIME + "<|call|>"]
    )
    def test_only_a_call_may_follow_a_call(self, model, tokenizer, rest):
        turn = ids(GET_TIME + "<|end|>" + rest)

        def reply(**settings):
            settings["logits_processor"] = [preferring(turn)]
            return chat(model, tokenizer, WEATHER, topics.TOOLS, temperature=0, **settings)[0]

        alone = ids(GET_TIME + "<|call|>")
        assert reply().token_ids == (turn if "to=" in rest else alone)
        assert reply(parallel_tool_calls=False).token_ids == alone

    def test_a_fraction_in_a_strict_integer_is_not_scaled(self, model, tokenizer):
        tool = {"name": "pay", "parameters": {"properties": {"n": {"type": "integer"}}}}
        written = '<|channel|>commentary to=functions.pay<|message|>{"n":7.5}<|return|>}<|call|>'
        how = {"temperature": 0, "logits_processor": [preferring(ids(written))]}
        [reply] = chat(model, tokenizer, WEATHER, [tool | {"strict": True}], **how)
        assert json.loads(reply.turn.tool_calls[0].arguments) == {"n": 7}

        written = ids(written.partition("<|return|>")[0] + "<|call|>")
        processor = HarmonyLogitsProcessor(TurnSpec([tool | {"strict": True}]))
        prompt = torch.tensor([reply.prompt_token_ids])
        how = {"do_sample": False, "logits_processor": [preferring(written), processor]}
        output = model.generate(prompt, max_new_tokens=len(written), **how)
        assert output[0, prompt.shape[1] :].tolist() == written

    def test_it_needs_no_chat_template(self, model, tokenizer, monkeypatch):
        monkeypatch.setattr(tokenizer, "chat_template", None)
        messages = [{"role": "user", "content": [{"type": "text", "text": "Hello!"}]}]
        [reply] = chat(model, tokenizer, messages, temperature=0)
        assert reply.turn.content == "Hello! How can I help you today?"

    @pytest.mark.parametrize(
        ("arguments", "cause"),
        [
            ({"messages": "Hello!"}, "list of dicts"),
            ({"messages": []}, "list of dicts"),
            ({"messages": [HELLO, [{"role": "narrator"}]]}, "^conversation 1: .*narrator"),
            ({"tools": [lambda city: 0]}, r"tools\[0\]: .*docstring"),
            ({"tools": [7]}, "must be an object"),
            ({"max_tokens": 0}, "from 1 up"),
            ({"max_new_tokens": 9}, "use max_tokens"),
            ({"unoffered": "drop"}, '"retry", "deliver" or "steer"'),
            ({"sampling": "hot"}, '"clamp", "pin" or "off"'),
            ({"measure": True, "num_beams": 2}, "not beam search"),
        ],
    )
    def test_mistakes_get_clear_errors(self, model, tokenizer, arguments, cause):
        with pytest.raises(SpecError, match=cause):
            chat(model, tokenizer, **{"messages": HELLO, **arguments})
