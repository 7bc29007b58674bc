"""python -m benchmarks.stalls [WORD]: how long one request holds up another's stream.

A neighbour streams through the gateway at 200 tokens a second, from the scripted upstream of
`benchmarks.gateway`. Each body is sent on all three APIs. WORD chooses bodies by their names.
"""

import asyncio
import itertools
import json
import statistics
import sys
import time

import aiohttp
import psutil

from benchmarks.common import table
from benchmarks.gateway import CHAT, gateway_to_script

PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
MOST = 7_500_000
"""Nearly the largest body, in bytes."""
THAI, CJK = "กรุณาตอบเป็นภาษาไทย", "请用简体中文回答所有问题"


def request(path, system="Be brief.", turns=("Hello!",), tools=(), **more):
    """`tools` holds each one's description, schema and strictness."""
    roles = itertools.cycle(("user", "assistant"))
    messages = [{"role": role, "content": text} for text, role in zip(turns, roles, strict=False)]
    key = "input_schema" if path == PATHS[2] else "parameters"
    tools = [
        {"name": f"f{at}", "description": about, key: schema, "strict": strict}
        for at, (about, schema, strict) in enumerate(tools)
    ]
    if path == PATHS[0]:
        body = {"messages": [{"role": "system", "content": system}, *messages]}
        tools = [{"type": "function", "function": tool} for tool in tools]
    elif path == PATHS[1]:
        body = {"instructions": system, "input": messages}
        tools = [{"type": "function", **tool} for tool in tools]
    else:
        body = {"system": system, "messages": messages, "max_tokens": 100}
    return json.dumps({**body, "tools": tools, **more}, ensure_ascii=False).encode()


def keys(count, schema, stem="key"):
    return {"type": "object", "properties": {f"{stem}{at}": schema for at in range(count)}}


def nested(depth, last):
    return {"type": "object", "properties": {"a": nested(depth - 1, last)}} if depth else last


def bodies(stem):
    """`stem` makes schemas that no cache holds."""
    text, pattern = {"type": "string"}, {"type": "string", "pattern": f"^{stem}[a-f]{{2,40}}$"}
    described = text | {"description": CJK * 40}
    raw_turn = "<|channel|>analysis<|message|>" + "so " * 300_000 + "<|end|>"
    listed = {"type": "string", "enum": [f"{stem} {at}" for at in range(99_000)]}
    return {
        "a plain request": {},
        "100,000 newlines": {"system": "\n" * 100_000},
        "3,700,000 newlines": {"system": "\n" * (MOST // 2)},
        "16,000 Thai characters": {"system": (THAI * 1000)[:16_000]},
        "4 runs of 16,000 CJK characters": {"system": " ".join([(CJK * 2000)[:16_000]] * 4)},
        "7.5 MB of CJK": {"turns": [CJK * (MOST // 36)]},
        "7.5 MB of one letter": {"turns": ["a" * MOST]},
        "7.5 MB of words": {"turns": ["so and " * (MOST // 7)]},
        "7.5 MB of escapes": {"turns": ['"\\' * (MOST // 4)]},
        "125,000 tokens, which fit": {"turns": [" so" * 125_000]},
        "5,000 messages": {"turns": ["Hello!"] * 5001},
        "33,000 messages": {"turns": ["Hello!"] * 33_001},
        "8 raw Harmony turns of 900 kB": {"turns": ["Hello!", raw_turn] * 8 + ["Hello!"]},
        "an answer of 100,000 tokens to continue": {
            "turns": ["Hello!", " so" * 100_000],
            "continue_final_message": True,
        },
        "7.5 MB of metadata as empty lists": {"metadata": {"a": [[]] * (MOST // 4)}},
        "99,000 values of metadata": {"metadata": {"a": [[]] * 49_500}},
        "99,000 unknown fields": {f"field{at}": 1 for at in range(99_000)},
        "99,000 stop strings": {"stop": [f"stop{at}" for at in range(99_000)]},
        "a schema 50 deep": {"tools": [("", nested(50, {}), True)]},
        "a schema 300 deep": {"tools": [("", nested(300, {}), False)]},
        "a description of 7.5 MB": {"tools": [("so\n" * (MOST // 4), {}, False)]},
        "a schema with 4,000 keys": {"tools": [("", keys(4000, text, stem), False)]},
        "a schema with 49,000 keys": {"tools": [("", keys(49_000, text, stem), False)]},
        "a strict enum of 99,000": {"tools": [("", keys(1, listed), True)]},
        "a default of 1 MB, in mode repair": {
            "tools": [("", keys(1, {"const": 1, "default": ["-" * 500] * 2000}, stem), False)],
            "vllm_xargs": {"harmony_guard": "repair"},
        },
        "a default of 7 kB": {"tools": [("", keys(1, {"default": ["-" * 500] * 14}, stem), False)]},
        "a default of 25,000 lists": {
            "tools": [("", keys(1, {"default": [[]] * 25_000}, stem), False)]
        },
        "40 tools, each described in 28 kB of CJK": {
            "tools": [("", keys(20, described, f"{stem}{n}_"), False) for n in range(40)]
        },
        "1,500 descriptions in CJK": {
            "tools": [("", keys(1500, described | {"const": 1}, stem), False)]
        },
        "40,000 keys, 50 deep": {"tools": [("", nested(50, keys(40_000, {}, stem)), False)]},
        "7 MB of JSON in a string": {"structured_outputs": {"json": json.dumps([[]] * 1_800_000)}},
        "1,000 tools": {
            "tools": [("A tool.", keys(8, text, f"{stem}{n}_"), True) for n in range(1000)]
        },
        "100 strict tools with patterns": {
            "tools": [("", keys(3, pattern, f"k{n}_"), True) for n in range(100)]
        },
    }


class Neighbour:
    def __init__(self, http, url):
        self._http, self._url, self._longest = http, url, 0.0

    async def run(self):
        body = CHAT | {"stream": True, "vllm_xargs": {"turn": "long"}}
        last = time.perf_counter()
        while True:
            async with self._http.post(self._url, json=body, raise_for_status=True) as response:
                async for _ in response.content.iter_any():
                    self._longest = max(self._longest, -last + (last := time.perf_counter()))

    async def longest_pause(self):
        """In ms, since it was last asked."""
        await asyncio.sleep(0.3)
        longest, self._longest = self._longest, 0.0
        return 1e3 * longest


async def send(http, url, body):
    async def chunks():
        for start in range(0, len(body), 1 << 16):
            yield body[start : start + (1 << 16)]

    async with http.post(url, data=chunks()) as response:
        await response.read()
        return response.status


async def pauses(http, server, neighbour, word):
    rows = []
    for name in filter(lambda name: word in name, bodies("")):
        statuses, longest, seconds = set(), [], []
        for number, path in enumerate((*PATHS, f"{PATHS[2]}/count_tokens")):
            body = request(PATHS[min(number, 2)], **bodies(f"k{number}x")[name])
            await neighbour.longest_pause()  # Making the body held it up.
            start = time.perf_counter()
            statuses.add(await send(http, server.url + path, body))
            seconds.append(time.perf_counter() - start)
            longest.append(await neighbour.longest_pause())
        shown = ", ".join(map(str, sorted(statuses)))
        rows.append([name, shown, max(seconds), statistics.median(longest), max(longest)])
    header = ["Body", "Status", "Slowest reply, s", "Pause, median ms", "Pause, worst ms"]
    table("The longest pause in a neighbour's stream, over the four routes", header, rows)


async def leaving(http, server, clients=6):
    process, url = psutil.Process(server.pid), server.url + PATHS[0]
    body = request(PATHS[0], turns=["Hello!"] * 5001)
    sent = [asyncio.create_task(send(http, url, body)) for _ in range(clients)]
    await asyncio.sleep(0.1)
    for each in sent:
        each.cancel()
    start = sum(process.cpu_times()[:2])
    await asyncio.sleep(3)
    spent = sum(process.cpu_times()[:2]) - start
    print(f"\nCPU time after {clients} clients of 5,000 messages have left: {spent:.2f} s")


async def measure(server, word):
    async with aiohttp.ClientSession() as http:
        neighbour = Neighbour(http, server.url + PATHS[0])
        async with asyncio.TaskGroup() as tasks:
            streaming = tasks.create_task(neighbour.run())
            await pauses(http, server, neighbour, word)
            streaming.cancel()
        await leaving(http, server)


if __name__ == "__main__":
    with gateway_to_script() as (_, server):
        asyncio.run(measure(server, "".join(sys.argv[1:])))
