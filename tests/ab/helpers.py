"""Running the command, and outcomes made by hand."""

import json

from harmony_guard.ab.outcome import Outcome
from harmony_guard.ab.workload import ask
from harmony_guard.cli import main
from harmony_guard.protocol.vocabulary import encode
from harmony_guard.standin.topics import TOOLS

THINK = "<|channel|>analysis<|message|>A private line of thought.<|end|><|start|>assistant"
ANSWER = THINK + "<|channel|>final<|message|>Hello there.<|return|>"
CALL = (
    THINK + "<|channel|>commentary to=functions.get_weather <|constrain|>json"
    '<|message|>{"city":"Paris"}<|call|>'
)
BAD_CHANNEL = THINK + "<|channel|>comment<|message|>Hello there.<|return|>"
WEATHER = ask("What is the weather in Paris?", tools=list(TOOLS), max_tokens=64)


def outcome(turn, content="", **fields):
    ids = encode(turn) if isinstance(turn, str) else turn
    defaults = {"finish_reason": "stop", "output_tokens": len(ids), "seconds": 0.5}
    return Outcome(token_ids=ids, content=content, **defaults | fields)


def ab(out, *flags, workload=None):
    """The exit status of `harmony-guard ab`. `workload` is a list of requests."""
    if workload:
        path = out.with_suffix(".jsonl")
        path.write_text("".join(json.dumps(request) + "\n" for request in workload))
        flags += ("--workload", path)
    return main(["ab", "--out", str(out), *map(str, flags)])


def results(out):
    return json.loads((out / "results.json").read_text())


def stored(out, arm):
    """An arm's stored outcomes, by trial."""
    records = map(json.loads, (out / "outcomes.jsonl").read_text().splitlines())
    return {record["trial"]: record for record in records if record["arm"] == arm}


def words(text):
    """Terminal output without its line wrapping."""
    return " ".join(text.split())
