"""A real server's throughput at 64 concurrent requests.

Every arm replays the same turn, so the arms differ only in the work around the model. The
stand-in's forward pass is nearly free, which makes that work count for more than on a GPU.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import table
from harmony_guard.standin.topics import TOOLS
from tests import servers

CONCURRENCY, REQUESTS, ROUNDS = 64, 256, 5
TURN = servers.script(
    "<|channel|>analysis<|message|>" + "The user wants the weather in Oslo. " * 10 + "<|end|>"
    "<|start|>assistant<|channel|>commentary to=functions.get_weather <|constrain|>json"
    '<|message|>{"city": "Oslo"}<|call|>'
)
STRICT = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
ARMS = {
    "off": ("off", TOOLS),
    "strict-tools": ("off", STRICT),
    "repair": ("repair", TOOLS),
    "guard": ("guard", TOOLS),
    "guard, strict tools": ("guard", STRICT),
}


def tokens_per_second(server, mode, tools):
    def send(_):
        reply = server.chat(tools=tools, vllm_xargs=servers.replay(TURN, harmony_guard=mode))
        assert reply["choices"][0]["token_ids"] == TURN

    start = time.perf_counter()
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        list(pool.map(send, range(REQUESTS)))
    return REQUESTS * len(TURN) / (time.perf_counter() - start)


if __name__ == "__main__":
    with servers.start(*servers.GUARD) as server:
        rounds = [
            {name: tokens_per_second(server, *arm) for name, arm in ARMS.items()}
            for _ in range(ROUNDS + 1)
        ][1:]
    rates = {name: [rates[name] for rates in rounds] for name in ARMS}
    off = statistics.median(rates["off"])
    results = [
        [
            name,
            statistics.median(of),
            f"{min(of):,.0f} to {max(of):,.0f}",
            statistics.median(of) / off,
        ]
        for name, of in rates.items()
    ]
    table("Stand-in server, tokens a second", ["Arm", "Median", "Range", "Ratio to off"], results)
