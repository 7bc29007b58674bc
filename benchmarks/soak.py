"""python -m benchmarks.soak [REQUESTS]: see tests/engines/vllm/soak.py for the traffic."""

import sys
import time
from collections import Counter

import psutil

from benchmarks.common import table
from tests import servers
from tests.engines.vllm.soak import GOOD_OUTCOMES, soak

PARTS = 10


def megabytes(pid):
    """Proportional set sizes, since the engine shares pages with the server that forked it."""
    server = psutil.Process(pid)
    engines = server.children(recursive=True)
    return [sum(p.memory_full_info().pss for p in group) / 1e6 for group in ([server], engines)]


if __name__ == "__main__":
    part = int(sys.argv[1] if len(sys.argv) > 1 else 10_000) // PARTS
    outcomes, memory, start = Counter(), [], time.monotonic()
    with servers.start(*servers.GUARD) as server:
        for first in range(0, part * PARTS, part):
            outcomes += soak(server, range(first, first + part))
            memory.append([first + part, time.monotonic() - start, *megabytes(server.pid)])
            print(f"{first + part} requests", file=sys.stderr)
        errors = server.metric("harmony_guard_errors_total")
    table("Stand-in soak", ["Outcome", "Requests"], outcomes.most_common())
    table("Memory, MB", ["Requests", "Seconds", "API server", "Engine"], memory)
    sys.exit("the soak failed" if errors or outcomes.keys() - GOOD_OUTCOMES else 0)
