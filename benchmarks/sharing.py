"""Four clients with one long system prompt, on the real llama-server: direct, and by the gateway.

The model is the stand-in, with gpt-oss's window. Timed requests are greedy, so that both routes
write the same tokens. A server that is asked directly may abort, and is then started again.
"""

import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx

from benchmarks.common import spread, table
from harmony_guard.standin.server import launch
from harmony_guard.standin.topics import TOOLS
from tests.gateway import engines, hosting
from tests.gateway.test_llama_cpp_cache import RECIPE, WINDOW, instructions

CLIENTS, REQUESTS, HOT_REQUESTS, ROUNDS = 4, 24, 200, 7
SYSTEM = instructions(0, 1200)
CITIES = ("Paris", "Oslo", "Rome", "Tokyo")
SAMPLING = {"top_p": 1, "top_k": 0, "min_p": 0, "vllm_xargs": {"harmony_guard_sampling": "off"}}
ROUTES = ("direct", "gateway")
FLAGS = {"default": (), "--parallel 4": RECIPE}


@contextmanager
def served(flags, is_direct):
    with ExitStack() as stack:
        server = stack.enter_context(engines.llama_cpp(*WINDOW, *flags))
        if not is_direct:
            command = [*engines.COMMAND, "gateway", "--upstream", server.url]
            server = stack.enter_context(launch(command))
        client = stack.enter_context(hosting.client(server.url))
        client.http.headers["Connection"] = "close"  # llama-server drops one after a stream.
        yield client


def ask(client, seed, temperature=0.0):
    """The seconds to the first text, or None after an error."""
    question = f"What is the weather in {random.Random(seed).choice(CITIES)}?"
    body = {"messages": [*SYSTEM, {"role": "user", "content": question}], "tools": TOOLS}
    body |= SAMPLING | {"seed": seed, "temperature": temperature, "max_tokens": 64}
    began, times = time.perf_counter(), []
    try:
        for chunk in client.stream("/v1/chat/completions", **body):
            if "error" in chunk:
                return None
            if any(v for k, v in chunk["choices"][0]["delta"].items() if k != "role"):
                times.append(time.perf_counter() - began)
    except (AssertionError, httpx.HTTPError, json.JSONDecodeError):
        return None
    return times[0] if times else time.perf_counter() - began


def load(client, count, temperature=0.0):
    """The seconds in all, the waits for a first token, and the number of errors."""
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        waits = list(pool.map(lambda seed: ask(client, seed, temperature), range(count)))
    return time.perf_counter() - began, list(filter(None, waits)), waits.count(None)


def is_up(client):
    with suppress(httpx.HTTPError):
        return client.is_healthy()


def measure(flags):
    """For each route: the first token with no cache, the timed rounds, and the hot load."""
    with ExitStack() as stack:
        clients, cold, rounds = {}, {}, {route: [] for route in ROUTES}

        def client(route):
            if route not in clients or (route == "direct" and not is_up(clients[route])):
                clients[route] = stack.enter_context(served(flags, route == "direct"))
                cold[route] = ask(clients[route], 0)
            return clients[route]

        for _ in range(ROUNDS):
            for route in ROUTES:
                rounds[route].append(load(client(route), REQUESTS))
        return {r: (cold[r], rounds[r], load(client(r), HOT_REQUESTS, 1.5)) for r in ROUTES}


def main():
    rows = []
    for name, flags in FLAGS.items():
        measured = measure(flags)
        for route, (cold, rounds, (_, hot_waits, hot_errors)) in measured.items():
            pairs = zip(rounds, measured["direct"][1], strict=True)
            ratios = [own[0] / direct[0] for own, direct in pairs if not own[2] + direct[2]]
            waits = [wait for _, each, _ in rounds for wait in each]
            firsts = [cold, statistics.median(waits), max(waits)]
            hot_waits = sorted(hot_waits) or [""]
            firsts += [hot_waits[len(hot_waits) * 95 // 100], hot_waits[-1]]
            errors = [sum(count for *_, count in rounds), hot_errors]
            rows.append([name, route, spread(ratios) if ratios else "", *firsts, *errors])
    firsts = ["First token with no cache, s", "Median", "Worst", "Hot: p95", "Hot: worst"]
    errors = [f"Errors in {ROUNDS * REQUESTS}", f"In {HOT_REQUESTS} hot"]
    header = ["Flags", "Route", "Time, over going direct", *firsts, *errors]
    table(f"llama.cpp on the stand-in, {CLIENTS} clients", header, rows)


if __name__ == "__main__":
    main()
