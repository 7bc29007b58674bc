import random
from math import comb

import pytest

from harmony_guard.ab import stats


def pairs(only_baseline, only_arm, total):
    same = total - only_baseline - only_arm
    return [(True, False)] * only_baseline + [(False, True)] * only_arm + [(False, False)] * same


@pytest.mark.parametrize(("count", "total"), [(1, 29), (15, 148), (81, 263)])
def test_each_end_of_a_rate_is_where_the_score_test_just_rejects(count, total):
    rate = stats.rate(count, total)
    for end, sign in ((rate.low, 1), (rate.high, -1)):
        score = (count / total - end) / (end * (1 - end) / total) ** 0.5
        assert score == pytest.approx(sign * 1.959964)


def test_a_rate_of_zero_has_an_upper_bound():
    rate = stats.rate(0, 20)
    assert (rate.low, rate.high) == (0, pytest.approx(0.1611, abs=1e-4))
    assert stats.rate(20, 20).high == 1
    assert stats.rate(0, 0) is None


@pytest.mark.parametrize(("fewer", "more"), [(5, 0), (6, 0), (2, 9), (4, 4), (0, 0), (700, 600)])
def test_the_paired_test_is_the_exact_binomial(fewer, more):
    total = fewer + more
    extreme = sum(
        comb(total, k) for k in range(total + 1) if abs(2 * k - total) >= abs(fewer - more)
    )
    found = stats.difference(pairs(fewer, more, 2000))
    assert found.p_value == pytest.approx(extreme / 2**total)
    assert found.difference == (more - fewer) / 2000
    assert found.significant == (not found.low <= 0 <= found.high)


def test_pairs_that_agree_do_not_sway_the_test():
    assert stats.difference([(True, False)] * 6 + [(True, True)] * 500).p_value == 2 / 64


@pytest.mark.parametrize(("down", "up"), [(0.01, 0), (0.05, 0.02), (0.3, 0.05)])
def test_the_advised_sample_has_about_the_promised_power_and_coverage(down, up):
    dice, total = random.Random(0), stats.requests_needed(down, up)
    kinds, weights = [(True, False), (False, True), (False, False)], [down, up, 1 - down - up]
    runs = [stats.difference(dice.choices(kinds, weights, k=total)) for _ in range(500)]
    assert 0.68 < sum(run.significant for run in runs) / 500 < 0.88
    assert sum(run.low <= up - down <= run.high for run in runs) / 500 > 0.92


def test_more_requests_are_advised_only_for_a_difference_that_is_not_established():
    assert stats.difference(pairs(2, 0, 200)).requests_needed == 783
    assert stats.difference(pairs(3, 0, 3)).requests_needed == 6
    assert stats.difference(pairs(9, 0, 200)).requests_needed is None
    assert stats.difference(pairs(0, 0, 200)).requests_needed is None


def test_a_mean_needs_two_values():
    assert stats.mean([0.3]) is None
    mean = stats.mean([0.4, 0.6])
    assert (mean.mean, mean.low, mean.high) == pytest.approx((0.5, 0.304, 0.696), abs=1e-3)
