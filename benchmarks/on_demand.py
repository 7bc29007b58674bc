"""What the mask costs on a simulated device: throughput, and the delay of one intervention."""

import statistics
from operator import methodcaller

from benchmarks.common import spread, table
from benchmarks.slices import Program, take_turns
from harmony_guard.standin import activate

REQUESTS, STEP_MS, ROUNDS = 256, 5, 16
LONG = 4000
LOADS = {0: [(LONG, 1), (LONG, 20), (0, 1)], 3: [(0, 0)]}
"""By the number of drafts: the words of a prompt, and the percentage of turns that stray."""
ARMS = {"off": 4, "on demand": ROUNDS, "always": 2}
"""The rounds in which each is compared with `off`. The first shows the error of the method."""


def new_engine():
    activate()
    from benchmarks.device import Engine  # Only now: torch must not be imported before a fork.

    return Engine()


def compare(engines, jobs, rounds):
    """The results of two jobs in each round. They swap engines, and which goes first."""
    orders = [(-1) ** n for n in range(rounds)]
    return [take_turns(engines, jobs[::order])[::order] for order in orders]


def throughput(engines, words, percent):
    stray_every = percent and 100 // percent
    jobs = {arm: methodcaller("generate", arm, REQUESTS, stray_every, words) for arm in ARMS}
    take_turns(engines, [jobs["on demand"]] * 2)
    pairs = [compare(engines, [jobs["off"], jobs[arm]], rounds) for arm, rounds in ARMS.items()]
    speed = statistics.median(off for each in pairs for off, _ in each)
    return [speed, *(spread([ours / off for off, ours in each]) for each in pairs)]


def delays(engines, requests=16):
    """How many steps longer the turn that strays takes, and the others, than when none does."""
    jobs = [methodcaller("durations", requests, stray_every) for stray_every in (0, requests)]
    rounds = [(statistics.median(clean[1]), of) for clean, of in compare(engines, jobs, 6)]
    longer = [[statistics.median(of[kind]) - clean for clean, of in rounds] for kind in (0, 1)]
    return list(map(spread, longer))


def main():
    late = []

    def results(engines):
        for drafts, loads in LOADS.items():
            take_turns(engines, [methodcaller("start", REQUESTS, STEP_MS, drafts)] * 2)
            for words, percent in loads:
                yield [words, f"{percent}%", drafts, *throughput(engines, words, percent)]
            late.append([drafts, *delays(engines)])

    title = f"Simulated device, {REQUESTS} requests: throughput over off, median (quartiles)"
    header = ["Words a prompt", "Turns that stray", "Drafts", "off, tokens/s", *ARMS]
    with Program(new_engine) as one, Program(new_engine) as other:
        table(title, header, results([one, other]))
    table("Delay from one intervention, in steps", ["Drafts", "Its turn", "The others"], late)


if __name__ == "__main__":
    main()
