"""A part's rank among many, alone and in a list."""

import numpy as np
import pytest
from helpers import by_prompt
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import circuitcheck as cc
from circuitcheck.stats.ranks import _fewest_true, rank_intervals


def sweep_of(values):
    names = tuple(f"L0H{head}" for head in range(values.shape[1]))
    return cc.Measurement(values, by_prompt(values[:, 0]).prompts, names=names)


def exactly(means, spreads=1):
    """On 100 prompts, so that a spread of 1 gives each mean an error of 0.1."""
    return sweep_of(stats.zscore(np.random.default_rng(0).normal(size=(100, len(means)))) * spreads + means)


def test_rank_stability():
    values = np.random.default_rng(5).normal(size=(40, 5))
    values += [3, 1, 1, 0, -3] - values.mean(0)
    sweep = cc.Measurement(values, by_prompt(values[:, 0]).prompts, names=tuple(f"L0H{head}" for head in range(5)))
    verdicts = [cc.Evidence().in_top(sweep, head, 2).verdict for head in ("L0H0", "L0H1", "L0H4")]
    assert verdicts == ["pass", "inconclusive", "refuted"]
    assert rank_intervals(values, [1], 2)[0][1] == pytest.approx(0.5, abs=0.03)
    constant = cc.Measurement(np.tile(values[0], (40, 1)), sweep.prompts, names=sweep.names)
    assert cc.Evidence().in_top(constant, constant.top(1), 2).verdict == "inconclusive"


def test_noisy_rivals_do_not_refute_a_part_that_is_in_the_top():
    """The first is the best of 60, but most of the others are far noisier than it is."""
    rng, spreads = np.random.default_rng(0), np.r_[np.full(10, 0.1), np.ones(50)]
    sweeps = [rng.normal(np.r_[0.1, np.zeros(59)], spreads, (20, 60)) for _ in range(40)]
    assert np.mean([rank_intervals(each, [0], 5)[0][0].low > 5 for each in sweeps]) <= 0.05
    behind = [each - 1.5 * (np.arange(60) == 0) for each in sweeps[:5]]
    assert all(rank_intervals(each, [0], 5)[0][0].low > 5 for each in behind)


def test_a_rank_is_judged_at_the_level_of_every_other_verdict():
    gap = stats.zscore(np.random.default_rng(5).normal(size=400))
    prompts = by_prompt(gap).prompts
    sweeps = [cc.Measurement(np.c_[gap + z / 20, 0 * gap], prompts, names=("L0H0", "L0H1")) for z in (1.8, 2.1)]
    assert [cc.Evidence().in_top(sweep, "L0H0", 1).verdict for sweep in sweeps] == ["inconclusive", "pass"]


@pytest.mark.parametrize(("ahead", "tied", "named"), [(0, 6, 1), (4, 20, 1), (0, 6, 2), (0, 6, 5), (0, 20, 5)])
def test_coverage_where_parts_tie_at_the_cut(ahead, tied, named):
    """A hair either way would make the claim true or false, so either verdict is an error."""
    rng, means = np.random.default_rng(0), np.r_[np.zeros(tied), np.full(ahead, 5), np.full(4, -5)]
    sweeps = rng.normal(means, 1, (600, 20, len(means)))
    ends = np.array([[(rank.low, rank.high) for rank, _ in rank_intervals(each, range(named), 5)] for each in sweeps])
    passed, refuted = (ends[..., 1] <= 5).all(1).mean(), (ends[..., 0] > 5).any(1).mean()
    print(f"passed {passed:.1%}, refuted {refuted:.1%}")
    assert max(passed, refuted) <= 0.04


def test_a_list_is_refuted_by_an_outsider_though_no_one_part_is():
    """The first part surely beats the third, and the second is too noisy to place."""
    sweep = exactly([3, 2, 2, -9], [0.1, 20, 0.1, 0.1])
    verdicts = [check.verdict for check in cc.Evidence().in_top(sweep, "L0H1 L0H2", 2).checks]
    assert verdicts == ["inconclusive", "inconclusive", "refuted"]


def test_a_whole_list_needs_only_to_beat_each_outsider():
    """By 2.4 errors, which would not do for one part alone, as it has five chances to beat a rival by luck."""
    values = np.zeros((100, 6))
    values[:, 5] = stats.zscore(np.random.default_rng(0).normal(size=100)) - 0.24
    assert cc.Evidence().in_top(sweep_of(values), "L0H0 L0H1 L0H2 L0H3 L0H4", 5).verdict == "pass"
    assert cc.Evidence().in_top(sweep_of(values), "L0H0", 5).verdict == "inconclusive"


def test_a_part_named_twice_counts_once():
    sweep = exactly([2, 1, 0])
    assert cc.Evidence().in_top(sweep, ["L0H0", "L0H0"], 1).verdict == "pass"


@given(st.lists(st.floats(0, 0.05) | st.floats(0, 0.97), max_size=12))
def test_the_count_is_how_often_the_best_can_be_dropped_with_something_left_to_find(p_values):
    left = sorted(p / 0.975 for p in p_values)
    while left and stats.false_discovery_control(left).min() <= 0.025:
        left.pop(0)
    assert _fewest_true(np.array(p_values), 0.025) == len(p_values) - len(left)
