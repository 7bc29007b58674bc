"""Rates, paired differences and sample sizes. Every interval is two-sided, at 95%."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

ALPHA = 0.05
POWER = 0.8
_Z = NormalDist().inv_cdf(1 - ALPHA / 2)


@dataclass(frozen=True)
class Rate:
    count: int
    total: int
    rate: float
    low: float
    high: float


@dataclass(frozen=True)
class Mean:
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Difference:
    """An arm's rate minus the baseline's, over the trials that have a value in both."""

    pairs: int
    only_baseline: int
    only_arm: int
    difference: float
    low: float
    high: float
    p_value: float
    significant: bool
    requests_needed: int | None
    """To establish a difference of this size, if it is not zero and not established."""


def rate(count: int, total: int) -> Rate | None:
    """With Wilson's interval, which still gives an upper bound when nothing was seen."""
    if not total:
        return None
    centre = (count + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    low, high = centre - half if count else 0.0, centre + half if count < total else 1.0
    return Rate(count, total, count / total, low, high)


def mean(probabilities: Iterable[float]) -> Mean | None:
    """With the normal interval. None for fewer than two values, which have no spread."""
    seen = list(probabilities)
    if len(seen) < 2:
        return None
    centre, half = fmean(seen), _Z * stdev(seen) / math.sqrt(len(seen))
    return Mean(centre, max(centre - half, 0.0), min(centre + half, 1.0))


def difference(pairs: Iterable[tuple[bool, bool]]) -> Difference | None:
    """McNemar's exact test and Bonett and Price's interval, on (baseline, arm) pairs."""
    seen = list(pairs)
    if not seen:
        return None
    total, fewer, more = len(seen), seen.count((True, False)), seen.count((False, True))
    down, up = (fewer + 1) / (total + 2), (more + 1) / (total + 2)
    half = _Z * math.sqrt((up + down - (up - down) ** 2) / (total + 2))
    p_value = _sign_test(fewer, more)
    needed = None
    if fewer != more and p_value >= ALPHA:
        needed = max(requests_needed(fewer / total, more / total), total + 1)
    return Difference(
        pairs=total,
        only_baseline=fewer,
        only_arm=more,
        difference=(more - fewer) / total,
        low=max(up - down - half, -1.0),
        high=min(up - down + half, 1.0),
        p_value=p_value,
        significant=p_value < ALPHA,
        requests_needed=needed,
    )


def requests_needed(only_baseline: float, only_arm: float = 0.0) -> int:
    """How many pairs show such a difference with 80% power, by Connor's formula."""
    discordant, gap = only_baseline + only_arm, only_baseline - only_arm
    spread = _Z * math.sqrt(discordant)
    spread += NormalDist().inv_cdf(POWER) * math.sqrt(discordant - gap**2)
    # The exact test cannot pass with fewer discordant pairs than this, however large the gap.
    least = math.ceil(1 - math.log2(ALPHA)) / discordant
    return math.ceil(max((spread / gap) ** 2, least))


def _sign_test(one: int, other: int) -> float:
    total, ways, tail = one + other, 1, 0
    for taken in range(min(one, other) + 1):
        tail += ways
        ways = ways * (total - taken) // (taken + 1)
    return min(1.0, 2 * tail / (1 << total))
