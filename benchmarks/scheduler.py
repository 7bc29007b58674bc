"""The time that vLLM's scheduler takes for a step of 256 requests, all in free text."""

import os
import statistics
import time

from benchmarks.common import table
from harmony_guard.standin import activate
from tests.judge import ids
from tests.servers import replay

REQUESTS, STEPS = 256, 80
STAGES = ("schedule", "get_grammar_bitmask", "update_from_output")


def allow_everything(backend):
    class AllowEverything(backend.Grammar):
        def fill_bitmask(self, bitmask, batch_index):
            bitmask.numpy()[batch_index] = -1

        def accept_tokens(self, request_id, tokens):
            return True

        def is_terminated(self):
            return False

    return AllowEverything


def time_stages(scheduler):
    """Returns a list that gets each call's stage, seconds and number of running requests."""
    calls = []

    def timed(stage, method):
        def run(*args, **kwargs):
            start = time.perf_counter()
            result = method(*args, **kwargs)
            calls.append((stage, time.perf_counter() - start, len(scheduler.running)))
            return result

        return run

    for stage in STAGES:
        setattr(scheduler, stage, timed(stage, getattr(scheduler, stage)))
    return calls


def main():
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
    folder = activate()
    from vllm import LLM, SamplingParams

    from harmony_guard.engines.vllm import backend

    worker = "tests.worker.ScriptedWorker"
    llm = LLM(str(folder), enforce_eager=True, worker_cls=worker, max_num_seqs=REQUESTS)
    calls = time_stages(llm.llm_engine.engine_core.engine_core.scheduler)
    prompts = [{"prompt_token_ids": ids("<|start|>user<|message|>Hi<|end|><|start|>assistant")}]
    script = replay("<|channel|>final<|message|>", loop=ids(" so")[0])
    arms = {
        "no grammar": ("off", backend.Grammar),
        "a grammar that allows everything": ("guard", allow_everything(backend)),
        "harmony-guard": ("guard", backend.Grammar),
    }
    times = {name: {stage: [] for stage in STAGES} for name in arms}
    for _ in range(3):
        for name, (mode, grammar) in arms.items():
            backend.Grammar = grammar
            calls.clear()
            params = SamplingParams(max_tokens=STEPS, extra_args=script | {"harmony_guard": mode})
            llm.generate(prompts * REQUESTS, params, use_tqdm=False)
            for stage, seconds, running in calls:
                if running == REQUESTS:
                    times[name][stage].append(seconds * 1000)
    results = []
    for name, by_stage in times.items():
        medians = [statistics.median(by_stage[stage]) for stage in STAGES]
        results.append([name, *medians, sum(medians)])
    table("Scheduler, median ms a step", ["Requests have", *STAGES, "Total"], results)


if __name__ == "__main__":
    main()
