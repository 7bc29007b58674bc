"""What the mask costs on a simulated device: throughput, and the delay of one intervention."""

import statistics
from operator import methodcaller

from benchmarks.common import table
from benchmarks.slices import Program, take_turns
from harmony_guard.standin import activate

LOADS = {(256, 5, 0): 48, (512, 10, 0): 12, (256, 5, 3): 12, (512, 10, 3): 12}
"""Requests, ms a step and drafts: rounds on demand."""
ARMS = ("off", "on demand", "always")
"""Each is compared with `off`. The first is a control, which shows the error of the method."""


def new_engine():
    activate()
    from benchmarks.device import Engine  # Only now: torch must not be imported before a fork.

    return Engine()


def compare(engines, jobs, rounds):
    """The results of two jobs in each round. They swap engines, and which goes first."""
    orders = [(-1) ** n for n in range(rounds)]
    return [take_turns(engines, jobs[::order])[::order] for order in orders]


def throughput(engines, requests, rounds):
    jobs = [methodcaller("generate", arm, requests) for arm in ARMS]
    take_turns(engines, [jobs[1]] * 2)
    counts = zip(jobs, (4, rounds, 2), strict=True)
    pairs = [compare(engines, [jobs[0], job], count) for job, count in counts]
    cells = [statistics.median(off for each in pairs for off, _ in each)]
    for each in pairs:
        ratios = [ours / off for off, ours in each]
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        cells.append(f"{statistics.mean(ratios):.3f} ± {error:.3f}")
    return cells


def delays(engines, requests=16):
    """How many steps longer the turn that strays takes, and the others, than when none does."""
    jobs = [methodcaller("durations", requests, stray_every) for stray_every in (0, requests)]
    rounds = [(statistics.median(clean[1]), of) for clean, of in compare(engines, jobs, 6)]
    longer = [[statistics.median(of[kind]) - clean for clean, of in rounds] for kind in (0, 1)]
    return [f"{statistics.median(steps):.1f}" for steps in longer]


def main():
    late = []

    def results(engines):
        for (requests, step_ms, drafts), rounds in LOADS.items():
            take_turns(engines, [methodcaller("start", requests, step_ms, drafts)] * 2)
            yield [requests, step_ms, drafts, *throughput(engines, requests, rounds)]
            if step_ms == 10:
                late.append([drafts, *delays(engines)])

    title = "Simulated device, 1% of turns straying: throughput over off, ± its standard error"
    header = ["Requests", "ms a step", "Drafts", "off, tokens/s", *ARMS]
    with Program(new_engine) as one, Program(new_engine) as other:
        table(title, header, results([one, other]))
    table("Delay from one intervention, in steps", ["Drafts", "Its turn", "The others"], late)


if __name__ == "__main__":
    main()
