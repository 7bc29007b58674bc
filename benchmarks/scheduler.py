"""The time that vLLM's scheduler takes for a step of 256 requests, nearly all in free text."""

import statistics
import time

from benchmarks.common import table
from harmony_guard.standin import activate

REQUESTS = 256
STAGES = ("schedule", "get_grammar_bitmask", "update_from_output")


def time_stages(scheduler, stages):
    """Returns a list that gets each call's stage and seconds, while all the requests run."""
    calls = []

    def timed(stage, method):
        def run(*args, **kwargs):
            start = time.perf_counter()
            result = method(*args, **kwargs)
            if len(scheduler.running) == REQUESTS:
                calls.append((stage, time.perf_counter() - start))
            return result

        return run

    for stage in stages:
        setattr(scheduler, stage, timed(stage, getattr(scheduler, stage)))
    return calls


def main():
    activate()
    from benchmarks import device

    engine = device.Engine()
    engine.start(REQUESTS, step_ms=0, in_process=True)
    scheduler = engine.llm.llm_engine.engine_core.engine_core.scheduler
    # The first guarded request wraps the method, so this times vLLM's own and the next one ours.
    inner = time_stages(scheduler, ["update_from_output"])
    engine.generate("on demand", 1)
    calls = time_stages(scheduler, STAGES)
    times, added = {arm: {stage: [] for stage in STAGES} for arm in device.ARMS}, []
    for arm in [*device.ARMS] * 3:
        calls.clear(), inner.clear()
        engine.generate(arm, REQUESTS, stray_every=0)
        for stage, seconds in calls:
            times[arm][stage].append(seconds * 1000)
        if arm == "on demand":
            outer = [seconds for stage, seconds in calls if stage == STAGES[-1]]
            added += [whole - own for whole, (_, own) in zip(outer, inner, strict=True)]
    medians = {arm: [statistics.median(times[arm][stage]) for stage in STAGES] for arm in times}
    results = [[arm, *each, sum(each)] for arm, each in medians.items()]
    table("Scheduler, median ms a step", ["Arm", *STAGES, "Total"], results)
    print(f"\nChecking a token of free text: {statistics.median(added) / REQUESTS * 1e6:.2f} µs")


if __name__ == "__main__":
    main()
