"""python -m benchmarks.gateway [SOAK_REQUESTS]: the gateway's own cost, beside going direct.

The upstream is a script in vLLM's API that takes no time to think, and sends each token in a
chunk of its own. Going direct asks it for the same tokens, with no rendering or parsing.
"""

import asyncio
import json
import statistics
import sys
import time
from contextlib import contextmanager

import aiohttp
import psutil
from aiohttp import web

from benchmarks.common import table
from harmony_guard.standin.server import launch
from harmony_guard.standin.topics import TOOLS
from tests.judge import CONSTRAIN, ids

STREAMS, TOKENS_A_SECOND = 64, 200
"""The pace is that of each stream, so that 12,800 tokens a second are on offer."""
ENDING = "<|end|><|start|>assistant<|channel|>final<|message|>It is sunny. 🫙<|return|>"
CHAT = {"messages": [{"role": "user", "content": "What is the weather?"}], "tools": TOOLS}


def turn(sentences):
    thoughts = "".join(f"Step {n} is to check the sky. " for n in range(sentences))
    return ids("<|channel|>analysis<|message|>" + thoughts + ENDING)


def event(tokens, reason=None):
    choice = {"index": 0, "text": " word", "finish_reason": reason, "token_ids": tokens}
    return {"id": "cmpl-0", "object": "text_completion", "model": "script", "choices": [choice]}


def serve_upstream(port):
    turns = {"short": turn(1), "long": turn(100), "stray": [*turn(1)[:6], CONSTRAIN]}
    turns["rest"] = turn(1)[6:]
    lines = {
        name: [f"data: {json.dumps(event([token]))}\n\n".encode() for token in tokens]
        for name, tokens in turns.items()
    }

    async def complete(request):
        body = await request.json()
        if not body["stream"]:
            liked = [int(token) for token, bias in body["logit_bias"].items() if bias > 0]
            return web.json_response(event(liked[:1] or ids(" so"), "length"))
        name = (body["vllm_xargs"] or {}).get("turn", "short")
        name = "rest" if body["prompt"][-1:] == ids(" so") else name
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        start = time.monotonic()
        for count, line in enumerate(lines[name], 1):
            await response.write(line)
            if name == "long" or count == 1:  # No engine has the rest ready with its first.
                await asyncio.sleep(start + count / TOKENS_A_SECOND - time.monotonic())
        await response.write_eof(f"data: {json.dumps(event([], 'stop'))}\n\n".encode())
        return response

    async def tokenize(request):
        return web.json_response({"tokens": ids((await request.json())["prompt"])})

    async def models(request):
        card = {"id": "script", "owned_by": "vllm", "max_model_len": 131072}
        return web.json_response({"data": [card]})

    app = web.Application(client_max_size=1 << 23)
    app.add_routes([web.post("/v1/completions", complete), web.post("/tokenize", tokenize)])
    app.add_routes([web.get("/v1/models", models), web.get("/health", models)])
    web.run_app(app, host="127.0.0.1", port=port, handler_cancellation=True)


class Target:
    def __init__(self, http, url, pid, body):
        self._http, self._url, self._body, self.process = http, url, body, psutil.Process(pid)

    async def ask(self, name, leave=False, **fields):
        """Returns the seconds to the first token."""
        body = self._body | {"stream": True, "vllm_xargs": {"turn": name}} | fields
        start = time.perf_counter()
        async with self._http.post(self._url, json=body, raise_for_status=True) as response:
            first = await response.content.readany()
            waited = time.perf_counter() - start
            if not leave:
                text = first + await response.content.read()
                assert b'"stop"' in text and b"stood_down" not in text, text[-500:]
        return waited

    def cpu(self):
        return sum(self.process.cpu_times()[:2])


async def first_token(direct, gateway, requests=300):
    start = gateway.cpu()
    waits = [[await each.ask("short") for each in (direct, gateway)] for _ in range(requests)]
    cpu = (gateway.cpu() - start) / requests
    rows = [
        [name, 1e3 * statistics.median(times), 1e3 * statistics.quantiles(times, n=20)[-1]]
        for name, times in zip(("direct", "gateway"), zip(*waits, strict=True), strict=True)
    ]
    table("Scripted upstream, ms to the first token", ["Route", "Median", "p95"], rows)
    print(f"\nThe gateway's CPU time for a whole turn of {len(turn(1))} tokens: {1e3 * cpu:.1f} ms")


async def throughput(direct, gateway):
    rows, tokens = [], STREAMS * len(turn(100))
    for name, target in (("direct", direct), ("gateway", gateway)):
        start, cpu = time.perf_counter(), gateway.cpu()
        await asyncio.gather(*(target.ask("long") for _ in range(STREAMS)))
        per_cpu = tokens / (gateway.cpu() - cpu) if target is gateway else ""
        rows.append([name, tokens / (time.perf_counter() - start), per_cpu])
    header = ["Route", "Tokens a second", "Tokens a second of the gateway's CPU time"]
    table(f"Scripted upstream, {STREAMS} streams", header, rows)


async def soak(gateway, requests, parts=5):
    async def work(numbers):
        for number in numbers:
            match number % 4:
                case 0:
                    await gateway.ask("short")
                case 1:
                    await gateway.ask("short", stream=False)
                case 2:
                    await gateway.ask("stray")
                case 3:
                    await gateway.ask("long", leave=True)

    rows = []
    for part in range(1, parts + 1):
        numbers = iter(range(requests // parts))
        await asyncio.gather(*(work(numbers) for _ in range(STREAMS)))
        memory, files = gateway.process.memory_info().rss / 1e6, gateway.process.num_fds()
        rows.append([part * (requests // parts), memory, files])
    title = "The gateway in a soak: a quarter of the turns stray, and a quarter lose their client"
    table(title, ["Requests", "Memory, MB", "Open files"], rows)


async def measure(upstream, server, soak_requests):
    async with aiohttp.ClientSession() as http:
        direct = Target(http, f"{upstream.url}/v1/completions", upstream.pid, {"prompt": [0]})
        gateway = Target(http, f"{server.url}/v1/chat/completions", server.pid, CHAT)
        await gateway.ask("stray")
        await first_token(direct, gateway)
        await throughput(direct, gateway)
        await soak(gateway, soak_requests)


@contextmanager
def gateway_to_script():
    command = [sys.executable, "-m", "harmony_guard", "gateway", "--upstream"]
    with (
        launch([sys.executable, "-m", "benchmarks.gateway"]) as upstream,
        launch([*command, upstream.url]) as server,
    ):
        yield upstream, server


if __name__ == "__main__" and "--port" in sys.argv:
    serve_upstream(int(sys.argv[-1]))
elif __name__ == "__main__":
    with gateway_to_script() as (upstream, server):
        asyncio.run(measure(upstream, server, int(sys.argv[1]) if sys.argv[1:] else 5000))
