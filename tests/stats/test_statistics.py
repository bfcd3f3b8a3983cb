"""Intervals against SciPy, a naive bootstrap, and exact tests."""

import tracemalloc

import numpy as np
import pytest
from helpers import by_prompt
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

import circuitcheck as cc
from circuitcheck.stats.verdicts import Region


def test_unlike_clusters_get_the_jackknifes_error():
    values, clusters = np.random.default_rng(0).normal(size=40), np.arange(40).clip(max=20)
    values[20:] += 1
    moves = [values[clusters != each].mean() - values.mean() for each in range(21)]
    found = cc.interval(values, clusters)
    assert found.error == pytest.approx(np.sqrt(20 / 21 * np.square(moves).sum()))
    assert found.widening > 1.5


def test_an_interval_that_is_open_at_one_end_can_decide_at_the_other():
    values = np.r_[np.ones(19), -1]
    (passed,), (open_,) = cc.Evidence().below(values, 2).checks, cc.Evidence().above(values, 0).checks
    assert (passed.verdict, passed.caveat, open_.verdict) == ("pass", None, "inconclusive")
    assert "too few" in open_.caveat


def test_against_a_naive_studentized_bootstrap():
    rng = np.random.default_rng(1)
    values = rng.exponential(size=25)
    resamples = rng.choice(values, (200_000, 25))
    t = (resamples.mean(1) - values.mean()) / stats.sem(resamples, axis=1)
    found = cc.interval(values)
    assert [found.low, found.high] == pytest.approx(
        values.mean() - np.quantile(t, [0.975, 0.025]) * stats.sem(values), rel=0.03
    )
    assert found.error == pytest.approx(stats.sem(values))


@pytest.mark.parametrize(
    "resample", [cc.interval, lambda share: cc.subsample_means(share, 5)], ids=["interval", "means"]
)
def test_a_share_of_many_columns_does_not_hold_every_resample_of_each(resample):
    values = np.random.default_rng(0).normal(size=(20, 2000))
    tracemalloc.start()
    try:
        resample(cc.top_share(values, 5))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10_000 * 2000 * 8 / 2


def test_the_top_shares_error_matches_the_jackknife():
    values = np.random.default_rng(2).normal(np.linspace(-1, 4, 12) ** 2 - 3, 1, (200, 12))

    def share(some):
        return np.sort(abs(some.mean(0)))[-3:].sum() / abs(some.mean(0)).sum()

    found = cc.interval(cc.top_share(values, 3))
    assert found.estimate == pytest.approx(share(values))
    assert found.error == pytest.approx(
        np.std([share(np.delete(values, i, 0)) for i in range(200)]) * 199**0.5, rel=0.02
    )


def test_a_top_share_tells_a_concentrated_effect_from_a_spread_one_and_from_none():
    noise = np.random.default_rng(0).normal(0, 0.2, (40, 60))
    sweeps = noise + (np.arange(60) < 5), noise + 1, noise - noise.mean(0) + 1e-9
    verdicts = [cc.Evidence().above(cc.top_share(each, 5), 0.5).verdict for each in sweeps]
    assert verdicts == ["pass", "refuted", "inconclusive"]


@pytest.mark.parametrize("successes", [0, 1, 14, 20])
def test_a_rate_gets_the_exact_interval(successes):
    found = cc.interval(np.arange(20) < successes)
    assert (found.low, found.high) == pytest.approx(tuple(stats.binomtest(successes, 20).proportion_ci()))


@pytest.mark.parametrize(
    ("only_first", "both", "passes"), [(0, 0, False), (0, 10, False), (4, 0, False), (10, 3, True)]
)
def test_paired_rates_agree_with_mcnemars_exact_test(only_first, both, passes):
    found = cc.interval(by_prompt(np.arange(20) < both + only_first) - by_prompt(np.arange(20) < both))
    assert (found.low > 0) == passes == (0.5**only_first <= 0.025)
    assert found.high - found.low > 0.1


@pytest.mark.parametrize("n", [20, 200])
def test_rates_that_seldom_disagree_are_not_taken_as_closer_than_they_are(n):
    """By the exact chance of each count of disagreements, whatever their true rate."""
    counts, rows = np.arange(n // 2), np.arange(n)
    highs = np.array([cc.interval(by_prompt(rows < n // 2 + k) - by_prompt(rows < n // 2)).high for k in counts])
    for truth in np.linspace(0.001, 0.2, 200):
        assert stats.binom.pmf(counts, n, truth) @ (highs < truth) < 0.026


def test_clusters_that_two_sets_share_are_resampled_together():
    rng = np.random.default_rng(3)
    common, clusters = rng.normal(0, 5, 30), [f"c{i}" for i in range(30)]
    a, b = common + rng.normal(size=30), common + rng.normal(size=30)
    assert cc.interval(cc.difference(by_prompt(a, clusters), by_prompt(b, clusters, "q"))).error == pytest.approx(
        stats.sem(a - b)
    )
    apart = cc.interval(cc.difference(by_prompt(a), by_prompt(b, prefix="q")))
    assert apart.error == pytest.approx(np.hypot(stats.sem(a), stats.sem(b)))


def test_repeating_prompts_does_not_narrow_the_interval():
    once = by_prompt(np.random.default_rng(4).normal(size=12))
    repeated = cc.interval(cc.Measurement(np.tile(once, 10), once.prompts.take(list(range(12)) * 10)))
    assert (repeated.low, repeated.high) == pytest.approx((cc.interval(once).low, cc.interval(once).high))


def test_measurements_on_different_prompts_do_not_pair():
    with pytest.raises(cc.CircuitcheckError, match=r"difference\(a, b\)"):
        by_prompt(np.ones(6)) - by_prompt(np.ones(6), prefix="q")


@pytest.mark.parametrize(
    "values",
    [[5.0], [5, 6, 7, 8], [0.1] * 30, [True] * 4, cc.ratio(np.linspace(5, 6, 20), np.linspace(-1, 1.1, 20))],
    ids=["one", "four", "constant", "few rates", "denominator near zero"],
)
def test_nothing_passes_without_a_real_interval(values):
    evidence = cc.Evidence(is_control=True)
    findings = [
        evidence.above(values, 0.01),
        evidence.below(values, 1),
        evidence.within(values, 999, of=999.01),
        evidence.not_above(values),
    ]
    assert {finding.verdict for finding in findings} == {"inconclusive"}


def rounded(values):
    return cc.Measurement(values, by_prompt(values).prompts, rounding=1e-5)


@given(st.integers(5, 40), st.integers(0, 40), st.integers(0, 99))
@example(20, 1, 0)
@example(8, 2, 1)
def test_a_share_of_one_gets_its_verdict_however_many_values_round_otherwise(n, touched, seed):
    rng = np.random.default_rng(seed)
    whole = rng.uniform(5, 6, n)
    share = cc.ratio(rounded(whole + rng.uniform(-1e-5, 1e-5, n) * (np.arange(n) < touched)), rounded(whole))
    found = cc.interval(share)
    assert 0.999 < found.low < 1 < found.high < 1.001
    assert [cc.Evidence().above(share, bar).verdict for bar in (0.5, 1, 1.5)] == ["pass", "inconclusive", "refuted"]


@pytest.mark.parametrize(
    ("part", "whole"),
    [
        (np.tile([1.0, 1, 1, 0], 5), np.tile([1.0, 1, 1, 0], 5)),
        (np.zeros(20), np.linspace(5, 6, 20)),
        (np.linspace(5, 6, 20) - np.eye(20)[0], np.linspace(5, 6, 20)),
    ],
    ids=["few values", "constant part", "one real exception"],
)
def test_agreement_that_could_be_luck_is_no_identity(part, whole):
    assert cc.Evidence().within(cc.ratio(rounded(part), rounded(whole)), 99).verdict == "inconclusive"


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_is_an_error_that_names_the_prompt(bad):
    with pytest.raises(cc.CircuitcheckError, match="item 3: the value is NaN or infinite"):
        cc.interval(by_prompt([1, 2, bad, 4, 5, 6]))


@given(st.integers(0, 10**6), st.floats(0.01, 100), st.floats(-50, 50), st.floats(-1, 1))
def test_intervals_follow_units_ignore_order_and_agree_with_p(seed, scale, shift, bar):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=15)
    plain, moved = cc.interval(values), cc.interval(rng.permutation(values) * scale + shift)
    assert plain.low < plain.estimate < plain.high
    assert (moved.low, moved.high) == pytest.approx((plain.low * scale + shift, plain.high * scale + shift), abs=1e-6)
    assert (Region(low=bar).p_value(plain) <= 0.025) == (plain.low > bar)


def test_subsample_means_vary_as_sampling_without_replacement_predicts():
    values = np.random.default_rng(7).normal(size=100)
    assert cc.subsample_means(values, 20, 4000).std() == pytest.approx(values.std(ddof=1) * (0.8 / 20) ** 0.5, rel=0.04)


def test_a_ratio_or_difference_moves_with_plain_numbers():
    top, bottom = np.random.default_rng(0).normal([[1], [3]], 1, (2, 30))
    lost, direct = (
        cc.interval(each, range(30)) for each in (1 - cc.ratio(top, bottom), cc.ratio(bottom - top, bottom))
    )
    assert (lost.estimate, lost.low, lost.high) == pytest.approx((direct.estimate, direct.low, direct.high), abs=0.01)
    rates = cc.difference(top > 9, bottom > 3)
    plain, scaled = cc.interval(rates), cc.interval(np.float64(-200) * rates / 2 + 5)
    assert (scaled.low, scaled.high) == pytest.approx((5 - 100 * plain.high, 5 - 100 * plain.low))
    assert cc.Evidence().above(1 - cc.ratio(top, bottom), 0.4)
    assert cc.Evidence().above(1 - cc.ratio(top, bottom), 0.95).verdict == "refuted"


@pytest.mark.parametrize(
    "mistake", [lambda r: r > 0.5, lambda r: r * r, abs, float, bool, lambda r: 1 / r, lambda r: r + r]
)
def test_other_arithmetic_on_a_ratio_gets_a_clear_message(mistake):
    with pytest.raises(cc.CircuitcheckError, match=r"no single number|with a plain number"):
        mistake(cc.ratio(np.arange(9.0), np.ones(9)))
