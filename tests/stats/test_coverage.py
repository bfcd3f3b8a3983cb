"""How often intervals cover the truth, by seeded simulation."""

import numpy as np
import pytest
from scipy import stats

import circuitcheck as cc
from circuitcheck.stats.samples import absolute_share

TRIALS = 1500


def clustered(rng, mean=0.0):
    """15 clusters of 20, with half the variance between clusters."""
    return mean + np.repeat(rng.normal(size=15), 20) + rng.normal(size=300), np.repeat(np.arange(15), 20)


def simulate(draw, truth, trials=TRIALS):
    """How often the interval covers the truth, lies above it, and lies below it."""
    rng = np.random.default_rng(0)
    found = [cc.interval(*draw(rng)) for _ in range(trials)]
    above, below = np.mean([each.low > truth for each in found]), np.mean([each.high < truth for each in found])
    print(f"covers {1 - above - below:.1%}, above {above:.1%}, below {below:.1%}")
    return 1 - above - below, above, below


def test_coverage_and_false_passes_on_normal_data():
    covered, above, below = simulate(lambda rng: (rng.normal(size=20),), 0, 4000)
    assert 0.93 <= covered <= 0.97
    assert max(above, below) <= 0.035


def test_coverage_on_skewed_data():
    assert simulate(lambda rng: (rng.exponential(size=20),), 1, 4000)[0] >= 0.925


def test_coverage_on_clusters():
    assert 0.93 <= simulate(clustered, 0)[0] <= 0.97


@pytest.mark.parametrize("sizes", [[20] + [1] * 20, [1, 1, 2, 2, 4, 8, 12, 20]], ids=["one large", "uneven"])
@pytest.mark.parametrize("is_rate", [False, True])
def test_coverage_on_clusters_of_unlike_sizes(sizes, is_rate):
    def draw(rng):
        values = np.repeat(rng.normal(size=len(sizes)), sizes) + rng.normal(size=sum(sizes))
        return values > 0 if is_rate else values, np.repeat(np.arange(len(sizes)), sizes)

    assert simulate(draw, is_rate / 2)[0] >= 0.94


def test_coverage_of_an_unpaired_difference():
    assert 0.93 <= simulate(lambda rng: (cc.difference(rng.normal(1, 3, 20), rng.normal(size=12)),), 1, 800)[0] <= 0.97


def test_coverage_of_a_ratio():
    def draw(rng):
        below = rng.normal(3, 1, 20)
        return cc.ratio(below / 2 + rng.normal(size=20), below), np.arange(20)

    assert 0.93 <= simulate(draw, 0.5, 800)[0] <= 0.97


def test_coverage_of_a_ratio_whose_denominator_is_four_errors_from_zero():
    covered, above, _ = simulate(lambda rng: [cc.ratio(rng.normal(1.8, 1, 20), rng.normal(0.9, 1, 20)), range(20)], 2)
    assert covered >= 0.94
    assert above <= 0.035


def test_coverage_of_a_difference_of_two_such_ratios():
    def draw(rng):
        first, second = (cc.ratio(rng.normal(top, 1, 20), rng.normal(0.9, 1, 20)) for top in (1.8, 0.9))
        return first - second, range(20)

    assert max(simulate(draw, 1, 800)[1:]) <= 0.035


def test_coverage_of_a_clustered_rate():
    def draw(rng):
        values, clusters = clustered(rng)
        return values > stats.norm.ppf(0.8) * 2**0.5, clusters

    assert simulate(draw, 0.2)[0] >= 0.93


def test_coverage_of_the_top_share_of_a_sparse_circuit():
    effects = np.r_[np.ones(5), np.full(10, 0.3), np.zeros(45)]
    covered, *_ = simulate(lambda rng: [cc.top_share(effects + rng.normal(0, 0.5, (20, 60)), 5)], 5 / 8, trials=100)
    assert covered >= 0.93


def area(rng, shares):
    """Like CMD: the mean distance from 1 of a curve's points."""
    whole = rng.normal(3, 1, 20)
    kept = whole[:, None] * shares + rng.normal(0, 0.5, (20, len(shares)))
    return absolute_share(kept - whole[:, None], whole, np.full(len(shares), 1 / len(shares)))


@pytest.mark.parametrize(
    ("draw", "truth"),
    [
        (lambda rng: area(rng, (0.3, 0.8, 1.3)), 0.4),
        (lambda rng: area(rng, (0.5, 1, 1, 1, 1)), 0.1),
        (lambda rng: area(rng, (0.5, 1, 1, 1, 1)) - area(rng, (0.7, 0.95, 0.95, 0.9, 1)), 0),
    ],
    ids=["away from 1", "four points at 1", "a difference"],
)
def test_coverage_of_an_area_between_a_curve_and_one(draw, truth):
    assert max(simulate(lambda rng: (draw(rng), range(20)), truth, 600)[1:]) <= 0.04  # The labels pair them.
