"""Intervals of whatever divides, against Fieller's definition and a search of every direction."""

import numpy as np
import pytest
from scipy import stats

import circuitcheck as cc
from circuitcheck.stats.ratios import studentize_ratios
from circuitcheck.stats.samples import samples_of


@pytest.mark.parametrize("sign", [1, -1])
def test_each_end_of_a_ratio_is_where_a_paired_test_turns(sign):
    """Fieller's definition, with the critical values that the bootstrap gives the paired differences."""
    rng = np.random.default_rng(0)
    top, bottom = rng.normal(1, 1, 200), sign * rng.normal(0.3, 1, 200)
    found = cc.interval(cc.ratio(top, bottom), range(200))
    turns = [sign * stats.ttest_1samp(top - end * bottom, 0).statistic for end in (found.low, found.high)]
    assert turns == pytest.approx([1.97, -1.97], abs=0.15)


def test_two_ratios_with_one_denominator_are_the_ratio_of_their_difference():
    first, second, bottom = np.random.default_rng(0).normal([[3], [1], [1]], 1, (3, 20))
    apart = cc.interval(cc.ratio(first, bottom) - cc.ratio(second, bottom), range(20))
    together = cc.interval(cc.ratio(first - second, bottom), range(20))
    assert (apart.low, apart.high) == pytest.approx((together.low, together.high), rel=0.03)


@pytest.mark.parametrize("seed", [*range(20), 49, 68, 146, 384, 403, 641])  # The last have several peaks.
def test_an_end_is_the_furthest_that_any_means_within_t_errors_reach(seed):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(20, 4)) @ rng.normal(size=(4, 4))
    errors_from_zero = rng.uniform(2.05, 5, 4) * rng.choice([-1, 1], 4)
    table = noise - noise.mean(0) + errors_from_zero * stats.sem(noise)
    statistic = cc.ratio(*table.T[:2]) - cc.ratio(*table.T[2:])
    found = studentize_ratios(statistic, samples_of(statistic.inputs, range(20))[0], 20, seed=0)

    directions = stats.uniform_direction(4).rvs(400_000, random_state=rng)
    a, b, c, d = (table.mean(0) + 2 * directions @ np.linalg.cholesky(np.cov(table.T) / 20).T).T
    reached = a / b - c / d - found.estimate
    assert [found._reach(-2), found._reach(2)] == pytest.approx([reached.min(), reached.max()], rel=0.02)


def test_an_end_is_open_once_either_denominator_could_be_zero_at_that_level():
    spread = stats.zscore(np.random.default_rng(0).normal(size=(4, 100)), 1)
    found = cc.interval(cc.ratio(*spread[:2] + 5) - cc.ratio(*spread[2:] + 0.25), range(100))
    assert np.isfinite([found.low, found.high]).all()
    assert found.bounds(0.001) == (-np.inf, np.inf)
