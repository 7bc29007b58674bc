"""The worst known requests: how long each holds up the others, beside mode `off`.

While one runs, a second client polls `/ping`, which only the API's event loop answers, and a
third reads a stream, which needs the scheduler too. The figures are their longest waits. In `off`
no tool is strict, or vLLM would take seconds over a grammar of its own. The modes take turns, and a
cell has the median of the rounds and the worst.
"""

import itertools
import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx

from benchmarks.common import load, table
from harmony_guard.standin import MODEL_NAME
from tests import servers
from tests.engines.vllm.turns import ANSWER, PROMPT, QUESTION, THOUGHT
from tests.servers import replay, script

ROUNDS = 5
MODES = ("off", "guard")
_fresh = itertools.count()


def tool(parameters, name="f", strict=False):
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def call(arguments):
    header = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
    return f"{THOUGHT}{header}{json.dumps(arguments)}<|call|>"


def chat(turn, **body):
    return "/v1/chat/completions", {"messages": QUESTION, "max_tokens": 400, **body}, turn


def raw(prompt, **body):
    return "/v1/completions", {"prompt": prompt, "max_tokens": 4, **body}, None


def with_field(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def new_tools(count, extra=None):
    """Real schemas that no cache has seen."""
    real = itertools.cycle(row["parameters"] for row in load("tool_schemas"))
    added = {"unseen": extra} if extra else {}
    schemas = (
        {**schema, "properties": {**schema.get("properties", {}), **added}, "title": str(number)}
        for schema, number in zip(itertools.islice(real, count), _fresh, strict=False)
    )
    return [tool(schema, f"f{index}", strict=True) for index, schema in enumerate(schemas)]


DOUBLING = {
    "$ref": "#/$defs/0",
    "$defs": {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    | {"40": {}},
}
NAMESPACES = script("<|start|>developer<|message|>" + "namespace functions {\n" * 5000 + "<|end|>")
REASONING = script(PROMPT + "<|channel|>analysis<|message|>") + script(" one two") * 50_000
ARGUMENTS = script(f'{PROMPT} to=functions.f<|channel|>commentary json<|message|>{{"a":"')
ARGUMENTS += (script("🫙") * 100_000)[:100_000]
CASES = {
    "5,000 lines of `namespace functions {`": lambda: raw(NAMESPACES + script(PROMPT)),
    "A prompt of 50,000 messages": lambda: raw(script("<|start|>assistant") * 50_000),
    "n=16, 100,000 tokens of open reasoning": lambda: raw(REASONING, n=16),
    "n=16, 100,000 tokens of emoji in an open call": lambda: raw(ARGUMENTS, n=16),
    "n=64, a pattern that backtracks": lambda: chat(
        call({"a": "a" * 80 + "b"}), n=64, tools=[tool(with_field({"pattern": "^(a|aa)+$"}))]
    ),
    "n=64, a doubling `$ref`": lambda: chat(call({"a": 1}), n=64, tools=[tool(DOUBLING)]),
    "n=16, a strict pattern with `maxLength`": lambda: chat(
        call({"a": "one two " * 100}),
        n=16,
        tools=[tool(with_field({"pattern": "\\S", "maxLength": 2000}), strict=True)],
    ),
    "1,024 new strict tools": lambda: chat(ANSWER, tools=new_tools(1024)),
    "n=64, 1,024 new strict tools": lambda: chat(ANSWER, n=64, tools=new_tools(1024)),
    "n=4, 256 new strict tools that use `not`": lambda: chat(
        ANSWER, n=4, tools=new_tools(256, {"not": {"enum": [0]}, "contains": {}})
    ),
}


def prepared(case, mode):
    """The JSON is written beforehand, since this process times the neighbours too."""
    path, body, turn = case
    if mode == "off" and "tools" in body:
        functions = (each["function"] for each in body["tools"])
        body = body | {"tools": [tool(each["parameters"], each["name"]) for each in functions]}
    xargs = replay(turn, harmony_guard=mode) if turn else {"harmony_guard": mode}
    content = json.dumps({"model": MODEL_NAME, **body, "vllm_xargs": xargs})
    return {"url": path, "content": content, "headers": {"content-type": "application/json"}}


def longest_wait(events, done):
    last, longest = time.perf_counter(), 0
    for _ in events:
        longest, last = max(longest, (now := time.perf_counter()) - last), now
        if done.is_set():
            break
    return longest * 1000


def pings(server):
    with httpx.Client(base_url=server.url, timeout=300, trust_env=False) as client:
        while True:
            yield client.get("/ping")
            time.sleep(0.005)


def stalls(server, request):
    endless = {"ignore_eos": True, "max_tokens": 100_000, "vllm_xargs": {"harmony_guard": "off"}}
    done, feeds = threading.Event(), [pings(server)]
    feeds.append(server.stream("/v1/completions", prompt=script(PROMPT), **endless))
    with ThreadPoolExecutor(2) as pool, closing(feeds[0]), closing(feeds[1]):
        for feed in feeds:
            next(feed)
        waits = [pool.submit(longest_wait, feed, done) for feed in feeds]
        status = server.http.post(**request).status_code
        done.set()
        return [wait.result() for wait in waits], status


def first_token(server, mode):
    path, body, turn = chat(ANSWER, tools=new_tools(100), stream=True)
    request = prepared((path, body, turn), mode)
    began = time.perf_counter()
    with server.http.stream("POST", **request) as response:
        next(response.raise_for_status().iter_lines())
        return (time.perf_counter() - began) * 1000


def median_and_worst(waits):
    return f"{statistics.median(waits):,.0f} / {max(waits):,.0f}"


def measure(server, make):
    rounds = [[stalls(server, prepared(make(), mode)) for mode in MODES] for _ in range(ROUNDS)]
    cells = []
    for runs in zip(*rounds, strict=True):
        waits, statuses = zip(*runs, strict=True)
        found = list(map(median_and_worst, zip(*waits, strict=True)))
        cells.append(found if set(statuses) == {200} else [f"HTTP {max(statuses)}"] * 2)
    return [cell for pair in zip(*cells, strict=True) for cell in pair]


if __name__ == "__main__":
    with servers.start(*servers.GUARD) as server:
        header = ["Request", "Event loop, off", "guard", "Stream, off", "guard"]
        rows = ([name, *measure(server, make)] for name, make in CASES.items())
        table("Stand-in server: the longest wait of a neighbour, ms, median / worst", header, rows)
        times = [[first_token(server, mode) for mode in MODES] for _ in range(3 * ROUNDS)]
        cells = list(map(median_and_worst, zip(*times, strict=True)))
        table("To the first token with 100 new strict tools, ms, median / worst", MODES, [cells])
