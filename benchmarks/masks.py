"""What a mask costs: per token, before the first token, and over a long turn."""

import ctypes
import json
import multiprocessing
import statistics
import time
from itertools import cycle, islice

import numpy as np

from benchmarks.common import BUILTINS, load, recorded_turns, spread, table
from benchmarks.peers import PEERS
from harmony_guard.protocol import rows
from tests import judge

ROW = rows.blank()
ROUNDS = 5


def step_times(matcher, tokens):
    """Microseconds for each mask and accept, up to the first token that is refused."""
    fill_mask, accept, clock, times = matcher.fill_mask, matcher.accept, time.perf_counter_ns, []
    for token in tokens:
        start = clock()
        fill_mask(ROW)
        accepted = accept(token)
        times.append((clock() - start) / 1000)
        if not accepted:
            break
    return times


class RowCopy:
    """The floor: any mask must at least be written."""

    row = rows.blank()

    def fill_mask(self, row):
        row[...] = self.row

    def accept(self, token):
        return True


def one_round():
    """The mean, p50 and p99 of each masker on each kind of turn."""
    turns = [turn.tokens for turn in recorded_turns() if turn.well_formed]
    schemas = [tool for tool in load("tool_schemas") if tool.get("valid_arguments")]
    functions = list({tool["name"]: tool for tool in schemas}.values())[:100]
    workloads = {
        "long reasoning": ([], BUILTINS, [t for t in turns if len(t) >= 1000]),
        "short tool calls": (
            [],
            BUILTINS,
            [t for t in turns if len(t) < 200 and t[-1] == judge.CALL],
        ),
        "bare function calls": (as_tools(functions), [], list(map(bare_call, functions))),
    }
    results = {}
    for workload, (tools, builtins, chosen) in workloads.items():
        makers = {name: peer(tools, builtins) for name, peer in PEERS.items()}
        for name, make in {**makers, "row copy": RowCopy}.items():
            for tokens in chosen[::2]:  # Half of the turns warm the caches, and half are timed.
                step_times(make(), tokens)
            times = [t for tokens in chosen[1::2] for t in step_times(make(), tokens)]
            results[workload, name] = [statistics.fmean(times), *np.percentile(times, [50, 99])]
    return results


def per_token():
    """Each round has a new process, so that none finds the caches filled by the one before."""
    recorded_turns()  # Without the data, stop here.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rounds = [pool.apply(one_round) for _ in range(ROUNDS)]
    results = []
    for workload, name in rounds[0]:
        means, *quantiles = zip(*(each[workload, name] for each in rounds), strict=True)
        ratios = [each[workload, name][0] / each[workload, "harmony-guard"][0] for each in rounds]
        medians = map(statistics.median, quantiles)
        results.append([workload, name, spread(means), *medians, spread(ratios)])
    header = ["Turns", "Masker", "Mean", "p50", "p99", "Mean over ours"]
    table("Mask + accept, µs a token: median of the rounds (quartiles)", header, results)


def as_tools(schemas, suffix=""):
    return [
        {
            "type": "function",
            "function": {"name": t["name"] + suffix, "parameters": t["parameters"]},
        }
        for t in schemas
    ]


def bare_call(tool):
    header = f"<|channel|>commentary to=functions.{tool['name']} <|constrain|>json<|message|>"
    return [*judge.ids(header), *judge.plain(json.dumps(tool["valid_arguments"][0])), judge.CALL]


def first_mask():
    schemas = list({tool["name"]: tool for tool in load("tool_schemas")}.values())

    def milliseconds(start_turn):
        start = time.perf_counter()
        start_turn().fill_mask(ROW)
        return (time.perf_counter() - start) * 1000

    results = []
    for name, peer in PEERS.items():
        new, seen = [], []
        for index in range(7):
            tools = as_tools(schemas[index * 50 : index * 50 + 100], suffix=str(index))
            new.append(milliseconds(lambda peer=peer, tools=tools: peer(tools, [])()))
            seen.append(milliseconds(peer(tools, [])))
        results.append([name, statistics.median(new), statistics.median(seen)])
    table("Time to first mask with 100 tools, ms", ["Masker", "New", "Seen before"], results)


class _MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]


def heap_bytes():
    """What glibc's allocator has handed out, to C++, Rust and Python's larger objects."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return info.field4 + info.field7  # mapped blocks, and those in use in the heap


def long_turn():
    longest = max((turn.tokens for turn in recorded_turns()), key=len)
    prose = [token for token in longest[3:1000] if token < 199998 and judge.raw([token]).isascii()]
    tokens = longest[:3] + list(islice(cycle(prose), 100_000))
    results = []
    for name, peer in PEERS.items():
        make = peer([], BUILTINS)
        times = step_times(make(), tokens)
        before, matcher = heap_bytes(), make()
        for token in tokens:
            matcher.fill_mask(ROW)
            assert matcher.accept(token)
        megabytes = (heap_bytes() - before) / 1e6
        del matcher
        windows = [statistics.median(times[end - 500 : end]) for end in (1000, 10_000, 100_000)]
        results.append([name, *windows, megabytes])
    header = ["Masker", "µs at 1k", "µs at 10k", "µs at 100k", "MB after 100k"]
    table("One turn of 100,000 tokens of reasoning", header, results)


if __name__ == "__main__":
    per_token()
    first_mask()
    long_turn()
