"""The parser's time per token, fed one token at a time as a stream feeds it."""

import time

from vllm.parser.harmony import HarmonyParser

from benchmarks.common import BUILTINS, recorded_turns, table
from harmony_guard import StreamParser, TurnSpec
from tests.judge import ids

SPEC = TurnSpec(builtin_tools=BUILTINS)
PARSERS = {
    "harmony-guard": lambda: StreamParser(SPEC).feed,
    "vLLM": lambda: HarmonyParser(None).process_chunk,
}


def microseconds(make, turns):
    """Each turn is the tokens that are fed untimed, and those that are timed."""
    total = 0
    for lead, tokens in turns:
        feed = make()
        feed(lead)
        start = time.perf_counter()
        for token in tokens:
            feed([token])
        total += time.perf_counter() - start
    return total / sum(len(tokens) for _, tokens in turns) * 1e6


def answer_after(count):
    thought = ids("<|channel|>analysis<|message|>") + (ids(" Count the jars.") * count)[:count]
    lead = thought + ids("<|end|><|start|>assistant<|channel|>final<|message|>")
    return [(lead, ids(" There are nine jars." * 200 + "<|return|>"))]


if __name__ == "__main__":
    workloads = {
        "recorded turns under 200 tokens": [
            ([], turn.tokens) for turn in recorded_turns() if len(turn.tokens) < 200
        ],
        **{
            f"an answer after {n}k tokens of reasoning": answer_after(n * 1000)
            for n in (1, 32, 100)
        },
    }
    results = [
        [name, *(min(microseconds(make, turns) for _ in range(3)) for make in PARSERS.values())]
        for name, turns in workloads.items()
    ]
    table("Parser, µs a token", ["Tokens", *PARSERS], results)
