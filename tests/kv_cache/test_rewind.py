"""A redraw keeps its KV blocks. The worker checks each one that attention would read."""

import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from harmony_guard import standin
from tests import forked

pytestmark = pytest.mark.server

SCHEDULERS = {
    "async": {},
    "sync with drafts": {"async_scheduling": False, "drafts": "ngram"},
    "async with Eagle": {"drafts": "eagle"},
}


def _start():
    os.environ |= {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    standin.activate()


def _run(name, options):
    from tests.kv_cache import scenarios

    return getattr(scenarios, name)(**options)


@pytest.fixture(scope="module")
def run():
    """vLLM chooses its platform once in a process, so the engines have one of their own."""
    with ProcessPoolExecutor(1, forked.CONTEXT, _start) as pool:
        yield lambda name, **options: pool.submit(_run, name, options).result()


def check_cost(cost):
    assert (cost["redraws"], cost["recomputed"], cost["missed_steps"]) == (6, 6, 0)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_redraw_computes_one_token_and_leaves_the_prefix_cache_right(run, scheduler):
    cost = run("cost", prefix_cache_retention_interval=16, **SCHEDULERS[scheduler])
    check_cost(cost)
    assert cost["reused"] > 300


def test_it_needs_no_prefix_cache(run):
    check_cost(run("cost", enable_prefix_caching=False))


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_it_waits_for_neither_memory_nor_other_prompts(run, scheduler):
    cost = run("cost", neighbours=12, blocks=600, **SCHEDULERS[scheduler])
    check_cost(cost)
    assert cost["peak_usage"] > 0.9


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_an_abort_a_reset_or_a_pause_finds_a_rewound_request(run, scheduler):
    assert run("interruptions", **SCHEDULERS[scheduler]) == {
        "abort": {(None, "FINISHED_ABORTED")},
        "reset": {(True, "FINISHED_STOPPED")},
        "refused reset": {(False, "FINISHED_STOPPED")},
        "pause": {(None, "FINISHED_STOPPED")},
    }


@pytest.mark.parametrize(
    "options",
    [*SCHEDULERS.values(), {"scheduling_policy": "priority"}],
    ids=[*SCHEDULERS, "priority"],
)
def test_a_full_pool_leaves_no_block_stale_or_leaked_and_no_request_stuck(run, options):
    met = run("pressure", **options)
    assert met["full pool"] > 0 and met["preempted after its rewind"] > 0


def test_a_gateways_redraw_computes_the_output_again_unless_the_window_is_retained(run):
    assert min(run("resumed")) >= 600
    assert max(run("resumed", prefix_cache_retention_interval=128)) <= 16


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"enable_return_routed_experts": True}, "routed_experts"),
        ({"scheduler_cls": "tests.kv_cache.scenarios.OwnScheduler"}, "custom_scheduler"),
    ],
)
def test_the_mask_stays_on_where_a_preemption_means_more(run, options, reason):
    assert run("mask_reason", **options) == reason
