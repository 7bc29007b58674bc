"""What `test_rewind.py` runs in the engine's process. Each returns plain figures."""

from collections import Counter

from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from tests.kv_cache.engine import Engine

PROMPT, STRAYS = 2500, (0, 100, 187, 188, 189, 300)
"""Among them the first token, and three around the end of a block."""


def cost(neighbours=0, blocks=2000, **options):
    """Of a turn's redraws, while so many others come and go and turn the cache over."""
    engine = Engine(blocks, **options)
    prompt, peak = engine.prompt(PROMPT), 0
    request = engine.add(prompt, 320, STRAYS)
    name, worker = request.request_id, engine.worker

    def crowd():
        nonlocal peak
        peak = max(peak, engine.scheduler.kv_cache_manager.usage)
        while len(engine.unwritten) <= neighbours:
            engine.add(engine.prompt(900), engine.dice.randint(10, 60), mode="off")

    engine.step_until(request.is_finished, crowd)
    # The next turn reads the blocks that the redraws wrote to, if the prefix cache has them.
    next_turn = engine.add([*prompt, *engine.turns[name][:-1], *engine.prompt(20)], 5)
    engine.drain()
    return {
        "redraws": request.num_preemptions,
        "recomputed": worker.recomputed[name],
        "missed_steps": worker.missed_steps[name],
        "peak_usage": peak,
        "reused": worker.cache_hits[next_turn.request_id] - PROMPT,
    }


def interruptions(**options):
    """Each thing that can befall a request, straight after its rewind and in the next steps."""
    engine = Engine(200, max_model_len=512, **options)

    def pause_and_clear(_):
        engine.core.pause_scheduler("keep", clear_cache=True)
        engine.step()
        engine.core.resume_scheduler()

    events = {
        "abort": engine.abort,
        "reset": lambda _: engine.core.reset_prefix_cache(reset_running_requests=True),
        "refused reset": lambda _: engine.core.reset_prefix_cache(),
        "pause": pause_and_clear,
    }
    results = {}
    for event, befall in events.items():
        for delay in range(3):
            engine.add(engine.prompt(50), 80)
            request = engine.add(engine.prompt(300), 60, strays=[30])
            engine.step_until(lambda request=request: request.num_preemptions)
            for _ in range(delay):
                engine.step()
            returned = befall(request.request_id)
            engine.drain()
            results.setdefault(event, set()).add((returned, request.status.name))
    return results


def pressure(**options):
    """Far more turns than the pool can hold, with illegal tokens, aborts and resets at random.

    Returns how often a rewind and a lack of memory met, in each way that they can.
    """
    engine = Engine(60, max_model_len=320, max_num_batched_tokens=64, **options)
    dice, scheduler, met = engine.dice, engine.scheduler, Counter()
    prompts = [engine.prompt(dice.randint(10, 150)) for _ in range(12)]
    stock, rewound = scheduler._preempt_request, set()

    def preempt(request, timestamp, drop_stale_output=False):
        if request in scheduler.running:
            rewound.add(request)
            met["full pool"] += not scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        elif not drop_stale_output:
            met["preempted after its rewind"] += request in rewound
        stock(request, timestamp, drop_stale_output)

    scheduler._preempt_request = preempt
    for _ in range(2000):
        while len(engine.unwritten) < 8:
            strays, fields = dice.sample(range(3, 120), 7), {"priority": dice.randrange(3)}
            engine.add(dice.choice(prompts), 120, strays, **fields)
        if dice.random() < 0.01:
            engine.abort(dice.choice(list(engine.unwritten)))
        if dice.random() < 0.005:
            assert engine.core.reset_prefix_cache(reset_running_requests=True)
        earlier = set(rewound)
        engine.step()
        rewound -= earlier
    engine.drain()
    return dict(met)


def resumed(**options):
    """As the gateway draws again: the tokens that a new request computes after an aborted one."""
    engine, costs = Engine(1000, **options), []
    for written in (600, 737, 874):
        request = engine.add(engine.prompt(1000), 1000, mode="off")
        engine.step_until(lambda: request.num_output_tokens > written)  # noqa: B023
        so_far = request.all_token_ids[: 1000 + written]
        engine.abort(request.request_id)
        engine.drain()
        again = engine.add(so_far, 1, mode="off")
        costs.append(len(so_far) - engine.scheduler.kv_cache_manager.get_computed_blocks(again)[1])
        engine.drain()
    return costs


class OwnScheduler(AsyncScheduler):
    pass


def mask_reason(**options):
    """Why a new request is never to be rewound."""
    engine = Engine(2000, **options)
    structured = engine.add(engine.prompt(20), 5).structured_output_request
    return structured.grammar.checker.status().mask_reason
