"""Redraws on the real llama-server, with its four slots and gpt-oss's window of 128."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harmony_guard.cli import main
from harmony_guard.gateway import shared_cache
from harmony_guard.gateway.adapters.base import Draw
from harmony_guard.gateway.startup import connect, describe
from harmony_guard.gateway.upstream import Upstream
from harmony_guard.serving.settings import GuardSettings, Mode
from harmony_guard.standin.topics import TOOLS
from tests import judge
from tests.engines.vllm.turns import FUNCTIONS, QUESTION
from tests.gateway import engines, hosting

WINDOW = ("--override-kv", "gpt-oss.attention.sliding_window=int:128", "--metrics")
RECIPE = ("--ctx-size", "65536", "--parallel", "4")
HOT = {"temperature": 1.5, "top_p": 1, "top_k": 0, "min_p": 0, "max_tokens": 32}
MOST_AGAIN = 128
"""llama.cpp may go back to a checkpoint near the prompt's end, and compute the output again."""


@contextmanager
def started(*flags):
    with (
        engines.llama_cpp(*WINDOW, *flags) as server,
        hosting.client(server.url) as engine,
        hosting.gateway(server.url) as gateway,
    ):
        yield engine, gateway


@pytest.fixture(scope="module")
def default():
    with started() as pair:
        yield pair


def instructions(seed, words):
    text = " ".join(random.Random(seed).choices(["sun", "rain", "wind", "snow"], k=words))
    return [{"role": "system", "content": text}]


def hot_turns(pair, prompts, clients):
    """Returns the tokens of each prompt, and how many the engine has computed for them all."""
    engine, gateway = pair

    def turn(seed, prompt):
        # Nearly each turn strays: the stand-in does not know this word, and reasons for longer.
        must_stray = {"structured_outputs": {"choice": ["Zanzibar"]}, "thinking_token_budget": 4}
        body = HOT | {"vllm_xargs": {"harmony_guard_sampling": "off"}, "tools": TOOLS}
        return gateway.chat(messages=[*prompt, *QUESTION], seed=seed, **body, **must_stray)

    before = engine.metric("llamacpp:prompt_tokens_total")
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(turn, range(len(prompts)), prompts))
    strayed = sum("interventions" in reply["harmony_guard"] for reply in replies)
    assert strayed >= len(replies) / 2  # A turn that opens with its call does not.
    for reply in replies:
        if (choice := reply["choices"][0])["finish_reason"] != "length":
            assert not judge.served_verdict(choice["token_ids"], reply["harmony_guard"], FUNCTIONS)
    lengths = [reply["usage"]["prompt_tokens"] for reply in replies]
    return lengths, engine.metric("llamacpp:prompt_tokens_total") - before


def test_a_prompt_that_fills_most_of_the_context_is_computed_once(default):
    lengths, computed = hot_turns(default, [instructions(0, 6300)] * 3, clients=1)
    assert 6300 < computed < lengths[0] + 3 * MOST_AGAIN


def test_one_client_that_alternates_between_two_prompts_computes_each_once(default):
    lengths, computed = hot_turns(default, [instructions(n, 900) for n in "ababab"], clients=1)
    assert computed < 2 * lengths[0] + 6 * MOST_AGAIN


@pytest.mark.parametrize("patience", [0.02, 600], ids=["side by side", "one at a time"])
def test_four_clients_do_not_abort_the_server(default, monkeypatch, patience):
    """llama-server alone does abort here: it restores a checkpoint beside a busy slot."""
    monkeypatch.setattr(shared_cache, "_PATIENCE", patience)
    prompt = instructions(patience, 600)
    hot_turns(default, [prompt], clients=1)
    _, computed = hot_turns(default, [prompt] * 4, clients=4)
    assert (computed < 4 * MOST_AGAIN) == (patience > 1)


def test_nor_do_they_in_mode_off(default):
    def cached(city):
        asked = [*instructions(4, 1200), {"role": "user", "content": f"Weather in {city}?"}]
        body = {"messages": asked, "tools": TOOLS, "max_tokens": 6, "temperature": 0}
        usage = gateway.chat(**body, vllm_xargs={"harmony_guard": "off"})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    _, gateway = default
    with ThreadPoolExecutor(4) as pool:
        assert sum(map(bool, pool.map(cached, ["Paris", "Oslo", "Rome", "Tokyo"] * 2))) <= 1
    cached("Oslo")  # Those may have overwritten each other's windows.
    assert cached("Oslo") > 1000


@pytest.mark.parametrize("more", [[], pytest.param([600], marks=pytest.mark.slow)])
def test_prompts_that_do_not_fit_together_take_turns(default, more):
    prompts = [instructions(f"{n} {more}", words) for n, words in enumerate([4500, 4500, *more])]
    hot_turns(default, prompts, clients=3)


@pytest.mark.slow
def test_turns_that_outgrow_the_context_together_all_finish():
    def written(seed):
        endless = dict.fromkeys(("200007", "200002", "200012"), -100)
        asked = [*instructions(seed, 700), *QUESTION]
        body = {"max_tokens": 500, "logit_bias": endless, "temperature": 0}
        reply = gateway.chat(messages=asked, **body, vllm_xargs={"harmony_guard": "repair"})
        return reply["usage"]["completion_tokens"]

    with started("--ctx-size", "2048") as (_, gateway), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(written, range(2))) == [500, 500]


def test_start_up_and_doctor_name_the_cost_and_the_flag(default, capsys):
    engine, gateway = default
    assert main(["doctor", gateway.url]) == 0 and "--parallel 4" in capsys.readouterr().out
    adapter, _ = asyncio.run(connect(Upstream(engine.url, 300), None, Mode.GUARD))
    _, sampling, cache = describe(adapter, GuardSettings(Mode.GUARD))
    assert "top_k 40 with 0" in sampling and "--parallel 4" in cache


def test_a_redraw_finds_its_cache_after_another_turn_came_between(default):
    """Having run alone, its prompt fills the window cache, and needs all of that to come back."""
    engine, _ = default

    async def scenario():
        adapter = (await connect(Upstream(engine.url, 300), None, Mode.GUARD)).adapter

        async def stream(prompt, lease):
            draw = Draw(adapter.model, prompt, 4, {"top_k": 1}, lease=lease)
            assert [tokens async for tokens in adapter.stream(draw)]
            return draw

        prompt = random.Random(0).choices(range(1000, 2000), k=1300)
        async with adapter.upstream, adapter.lease(prompt) as lease:
            draw = await stream(prompt, lease)
            async with adapter.lease([5, 6]) as other:
                await stream([5, 6], other)
            before = engine.metric("llamacpp:prompt_tokens_total")
            await adapter.one(draw)
            return engine.metric("llamacpp:prompt_tokens_total") - before

    assert 0 < asyncio.run(scenario()) < MOST_AGAIN


@pytest.mark.parametrize("flags", [(), ("--parallel", "3")], ids=["shared", "own"])
def test_no_client_finds_the_cache_of_another_salt(flags):
    def reuses(salt, mode="guard"):
        body = {"messages": [*instructions(0, 700), *QUESTION], "max_tokens": 1, "cache_salt": salt}
        before = engine.metric("llamacpp:prompt_tokens_total")
        usage = gateway.chat(**body, vllm_xargs={"harmony_guard": mode})["usage"]
        computed = engine.metric("llamacpp:prompt_tokens_total") - before
        assert (usage["prompt_tokens_details"]["cached_tokens"] > 500) == (computed < 500)
        return computed < 500

    with started(*flags) as (engine, gateway):
        assert [reuses(salt) for salt in ("a", "a", "b", None)] == [False, True, False, False]
        assert reuses("a") == bool(flags)
        assert [reuses(salt, mode="off") for salt in ("c", "d", None)] == [False] * 3
        assert not any(map(reuses, ("a", "b", None)))
        assert reuses(None) == bool(flags)  # It has a slot of its own again.
        off = {"messages": QUESTION, "max_tokens": 1, "vllm_xargs": {"harmony_guard": "off"}}
        assert "cache_salt" in gateway.post("/v1/messages", **off).json()["error"]["message"]


@pytest.mark.slow
def test_the_default_flags_take_200_hot_requests_from_four_clients(default):
    hot_turns(default, [instructions(0, 1200)] * 200, clients=4)


@pytest.mark.slow
def test_the_laptop_recipe_takes_200_hot_requests_from_four_clients():
    with started(*RECIPE) as pair:
        lengths, computed = hot_turns(pair, [instructions(0, 1200)] * 200, clients=4)
    assert computed < 4 * lengths[0] + 200 * MOST_AGAIN / 4
