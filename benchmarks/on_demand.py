"""What the mask costs on a simulated device: throughput, and the delay of one intervention."""

import statistics

from benchmarks.common import table
from harmony_guard.standin import activate

ROUNDS = 31
_OUTSIDE = 9
"""The median of 31 lies between the 10th lowest and the 10th highest, with 97% confidence."""
LOADS = [(256, 5, 0), (512, 10, 0), (256, 5, 3), (512, 10, 3)]


def throughput(device, llm, requests):
    for arm in device.ARMS:
        device.generate(llm, arm, 2)
    # The order alternates, so that a drift in the machine's speed favours no arm.
    orders = (
        ["off", "on demand"][:: (-1) ** n] + ["always"] * (n % 12 == 0) for n in range(ROUNDS)
    )
    rounds = [{arm: device.generate(llm, arm, requests) for arm in order} for order in orders]
    off, ours, always = ([each[arm] for each in rounds if arm in each] for arm in device.ARMS)
    ratios = sorted(each["on demand"] / each["off"] for each in rounds)
    median, low, high = statistics.median(ratios), ratios[_OUTSIDE], ratios[-1 - _OUTSIDE]
    return [
        statistics.median(off),
        f"{median:.3f} ({low:.2f} to {high:.2f})",
        f"{max(ours) / max(off):.3f}",
        f"{statistics.median(always) / statistics.median(off):.2f}",
    ]


def delays(device, llm, requests=16):
    """How many steps longer the turn that strays takes, and the others, than when none does."""

    def run(stray_every):
        llm.collective_rpc("take_durations")
        device.generate(llm, "on demand", requests, stray_every)
        return llm.collective_rpc("take_durations")[0]

    rounds = [(statistics.median(run(0)[1]), run(requests)) for _ in range(3)]
    longer = [[statistics.median(of[kind]) - clean for clean, of in rounds] for kind in (0, 1)]
    return [f"{statistics.median(steps):.1f}" for steps in longer]


if __name__ == "__main__":
    activate()
    from benchmarks import device

    results, late = [], []
    for requests, step_ms, drafts in LOADS:
        llm = device.start(requests, step_ms, drafts)
        results.append([requests, step_ms, drafts, *throughput(device, llm, requests)])
        if step_ms == 10:
            late.append([drafts, *delays(device, llm)])
        llm.llm_engine.engine_core.shutdown()
    header = ["Requests", "ms a step", "Drafts", "off, tokens/s", "on demand", "fastest", "always"]
    table("Simulated device, 1% of turns straying: throughput over off", header, results)
    table("Delay from one intervention, in steps", ["Drafts", "Its turn", "The others"], late)
