"""What the mask costs on a simulated device: throughput, and the delay of one intervention."""

import statistics
from operator import methodcaller

from benchmarks.common import table
from benchmarks.slices import Program, take_turns
from harmony_guard.standin import activate

LOADS = [(256, 5, 0), (512, 10, 0), (256, 5, 3), (512, 10, 3)]
ROUNDS = {"off": 4, "on demand": 12, "always": 2}
"""Against `off`. The first is a control, which shows the error of the method."""


def new_engine():
    activate()
    from benchmarks.device import Engine  # Only now: torch must not be imported before a fork.

    return Engine()


def compare(engines, jobs, rounds):
    """The results of two jobs in each round. They swap engines, and which goes first."""
    orders = [(-1) ** n for n in range(rounds)]
    return [take_turns(engines, jobs[::order])[::order] for order in orders]


def throughput(engines, requests):
    jobs = {arm: methodcaller("generate", arm, requests) for arm in ROUNDS}
    take_turns(engines, [jobs["on demand"]] * 2)
    rounds = [compare(engines, [jobs["off"], jobs[arm]], count) for arm, count in ROUNDS.items()]
    cells = [statistics.median(off for each in rounds for off, _ in each)]
    for each in rounds:
        ratios = [ours / off for off, ours in each]
        cells.append(f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})")
    return cells


def delays(engines, requests=16):
    """How many steps longer the turn that strays takes, and the others, than when none does."""
    jobs = [methodcaller("durations", requests, stray_every) for stray_every in (0, requests)]
    rounds = [(statistics.median(clean[1]), of) for clean, of in compare(engines, jobs, 6)]
    longer = [[statistics.median(of[kind]) - clean for clean, of in rounds] for kind in (0, 1)]
    return [f"{statistics.median(steps):.1f}" for steps in longer]


def main():
    results, late = [], []
    with Program(new_engine) as one, Program(new_engine) as other:
        engines = [one, other]
        for requests, step_ms, drafts in LOADS:
            take_turns(engines, [methodcaller("start", requests, step_ms, drafts)] * 2)
            results.append([requests, step_ms, drafts, *throughput(engines, requests)])
            if step_ms == 10:
                late.append([drafts, *delays(engines)])
    header = ["Requests", "ms a step", "Drafts", "off, tokens/s", *ROUNDS]
    table("Simulated device, 1% of turns straying: throughput over off", header, results)
    table("Delay from one intervention, in steps", ["Drafts", "Its turn", "The others"], late)


if __name__ == "__main__":
    main()
