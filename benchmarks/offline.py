"""A job through our `chat`, beside stock `LLM.chat` and the Harmony library's parser."""

import gc
import re
from contextlib import suppress
from functools import partial
from operator import methodcaller
from pathlib import Path

import psutil
from openai_harmony import HarmonyError, Role

from benchmarks.common import spread, table
from benchmarks.on_demand import REQUESTS, STEP_MS, compare, new_engine
from benchmarks.slices import Program, clock, take_turns
from harmony_guard.protocol.vocabulary import encoding
from harmony_guard.standin.topics import TOOLS

JOB, ROUNDS = 2000, 6
STRAYS = {"stray_every": 100}


def through_stock(llm, conversations):
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=4096, extra_args=STRAYS | {"harmony_guard": "off"})
    parse, turns = encoding().parse_messages_from_completion_tokens, []
    for output in llm.chat(conversations, params, tools=TOOLS, use_tqdm=False):
        with suppress(HarmonyError):
            turns.append(parse(output.outputs[0].token_ids, Role.ASSISTANT))
    return turns


def through_ours(llm, conversations):
    from harmony_guard.engines.vllm import chat

    replies = chat(llm, conversations, TOOLS, use_tqdm=False, extra_args=STRAYS)
    assert all(each.finish_reason == "tool_calls" and not each.turn.faults for each in replies)
    assert sum(bool(each.interventions) for each in replies) == len(replies) // 100
    return replies


def run(way, count, engine):
    """Seconds, and the MB by which the peak of both processes lies above where they began."""
    questions = (f"What is the weather in town {n}?" for n in range(count))
    conversations = [[{"role": "user", "content": each}] for each in questions]
    processes = [psutil.Process(), *psutil.Process().children()]
    gc.collect()
    gc.freeze()
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # It resets the peak.
    before, began = _peak(processes), clock()
    way(engine.llm, conversations)
    return clock() - began, _peak(processes) - before


def _peak(processes):
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in processes)
    return sum(int(re.search(r"VmHWM:\s*(\d+)", each)[1]) for each in statuses) / 1000


def main():
    def jobs(count):
        return [partial(run, way, count) for way in (through_stock, through_ours)]

    def alone(count):
        return [count, *take_turns([one], jobs(count)[1:])[0]]

    with Program(new_engine) as one, Program(new_engine) as other:
        take_turns([one, other], [methodcaller("start", REQUESTS, STEP_MS)] * 2)
        take_turns([one, other], jobs(300))
        header = ["Conversations", "Seconds", "MB"]
        table("Simulated device: `chat` as its job grows", header, map(alone, (JOB, 10 * JOB)))
        rounds = compare([one, other], jobs(JOB), ROUNDS)
    ratios = [ours[0] / stock[0] for stock, ours in rounds]
    print(f"\nFor {JOB:,} conversations, our time over stock's is {spread(ratios)}")


if __name__ == "__main__":
    main()
