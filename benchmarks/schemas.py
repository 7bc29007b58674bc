"""Our translation of JSON Schema beside llguidance's own, on the same engine, and its cost."""

import json
import time

import numpy as np
from llguidance import LLMatcher

from benchmarks.common import load, recorded_turns, table
from harmony_guard import SpecError
from harmony_guard.constraints.guidance import _tokenizer
from harmony_guard.protocol import rows
from harmony_guard.protocol.constraint import ConstraintKind
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, encode_text, token_bytes
from tests.constraints.helpers import accepts, compile_schema, reverse_keys

STRINGS = [
    ({}, 10**6),
    ({"maxLength": 10**6}, 10**6),
    ({"minLength": 20_000}, 10**6),
    ({"maxLength": 100}, 100),
    ({"pattern": r"\S", "maxLength": 2000}, 2000),
    ({"pattern": r"^[^\x00]*$", "maxLength": 2000}, 2000),
    ({"pattern": r"^[^\x00]{1,150}$"}, 150),
]


def ours(schema):
    try:
        compiled = compile_schema(schema)
    except SpecError:
        return None
    return lambda text: accepts(compiled, text)


def guidance(schema):
    try:
        start = LLMatcher(_tokenizer(), LLMatcher.grammar_from_json_schema(schema), log_level=0)
    except ValueError:
        return None

    def takes(text):
        matcher, tokens = start.deep_copy(), encode_text(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return None if start.is_error() else takes


def tally(compiler, cases):
    compiled = [(takes, tests) for schema, tests in cases if (takes := compiler(schema))]
    verdicts = [
        (valid, takes(json.dumps(value, ensure_ascii=False)))
        for takes, tests in compiled
        for value, valid in tests
    ]
    taken = f"{len(compiled)} of {len(cases)}"
    return [taken, *map(verdicts.count, [(True, True), (True, False), (False, True)])]


def steps(compiled, value):
    """Microseconds to mask and accept each token of `value`."""
    matcher, row, times = compiled.matcher(), rows.blank(), []
    for token in encode_text(json.dumps(value, ensure_ascii=False)):
        started = time.thread_time()
        matcher.fill(row)
        accepted = matcher.accept(token)
        times.append(1e6 * (time.thread_time() - started))
        assert accepted, value
    return times


def summary(times):
    return [float(np.mean(times)), *map(float, np.percentile(times, [50, 99]))]


def real_costs(tools):
    compiles, starts, tokens = [], [], []
    for schema, calls in tools:
        started = time.thread_time()
        try:
            compiled = compile_schema(schema, ConstraintKind.ARGUMENTS)
        except SpecError:
            continue
        compiles.append(1e6 * (time.thread_time() - started))
        started = time.thread_time()
        compiled.matcher()
        starts.append(1e6 * (time.thread_time() - started))
        tokens += (each for value, _ in calls for each in steps(compiled, value))
    costs = {"Compiling a real tool": compiles, "Its lexer": starts, "A token of a call": tokens}
    return [[name, *summary(times)] for name, times in costs.items()]


def string_costs():
    tokens = (token for turn in recorded_turns() for token in turn.tokens if token < FIRST_SPECIAL)
    text = b"".join(map(token_bytes, tokens)).decode(errors="ignore")
    text *= 10**6 // len(text) + 1
    for keywords, length in STRINGS:
        times = steps(compile_schema({"type": "string", **keywords}), text[:length])
        tenths = [float(np.mean(each)) for each in np.array_split(times, 10)]
        yield [f"`{json.dumps(keywords)}`", length, *summary(times), tenths[0], tenths[-1]]


if __name__ == "__main__":
    sets = {
        "real tools": [
            (tool["parameters"], [(value, True) for value in tool.get("valid_arguments", ())])
            for tool in load("tool_schemas")
        ],
        "JSON Schema suite": [
            (case["schema"], [(test["data"], test["valid"]) for test in case["tests"]])
            for case in load("json_schema_suite")
        ],
    }
    sets["real tools, keys reversed"] = [
        (schema, [(reverse_keys(value), True) for value, _ in calls])
        for schema, calls in sets["real tools"]
    ]
    compilers = {"harmony-guard": ours, "llguidance": guidance}
    table(
        "Schemas taken, and their instances",
        ["Schemas", "Compiler", "Taken", "Valid, passed", "Valid, refused", "Invalid, passed"],
        [[name, by, *tally(compilers[by], sets[name])] for name in sets for by in compilers],
    )
    table("CPU time, in µs", ["", "Mean", "p50", "p99"], real_costs(sets["real tools"]))
    table(
        "Mask and accept in a string of recorded text, in µs a token",
        ["Keywords", "Characters", "Mean", "p50", "p99", "First tenth", "Last tenth"],
        string_costs(),
    )
