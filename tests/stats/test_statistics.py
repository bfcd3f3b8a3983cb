"""Intervals against SciPy, a naive bootstrap, and simulation."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

import circuitcheck as cc
from circuitcheck.stats.samples import distance_from_one
from circuitcheck.stats.sweeps import rank_intervals
from circuitcheck.stats.verdicts import Region, against_chance, holm, stopping_point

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


def test_unlike_clusters_get_the_jackknifes_error():
    values, clusters = np.random.default_rng(0).normal(size=40), np.arange(40).clip(max=20)
    values[20:] += 1
    moves = [values[clusters != each].mean() - values.mean() for each in range(21)]
    found = cc.interval(values, clusters)
    assert found.error == pytest.approx(np.sqrt(20 / 21 * np.square(moves).sum()))
    assert found.widening > 1.5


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


@pytest.mark.parametrize("sign", [1, -1])
def test_each_end_of_a_ratio_is_where_a_paired_test_turns(sign):
    """Fieller's definition, with the critical values that the bootstrap gives the paired differences."""
    rng = np.random.default_rng(0)
    top, bottom = rng.normal(1, 1, 200), sign * rng.normal(0.3, 1, 200)
    found = cc.interval(cc.ratio(top, bottom), range(200))
    turns = [sign * stats.ttest_1samp(top - end * bottom, 0).statistic for end in (found.low, found.high)]
    assert turns == pytest.approx([1.97, -1.97], abs=0.15)


def test_an_interval_that_is_open_at_one_end_can_decide_at_the_other():
    values = np.r_[np.ones(19), -1]
    (passed,), (open_,) = cc.Evidence().below(values, 2).checks, cc.Evidence().above(values, 0).checks
    assert (passed.verdict, passed.caveat, open_.verdict) == ("pass", None, "inconclusive")
    assert "too few" in open_.caveat


def test_coverage_of_a_clustered_rate():
    def draw(rng):
        values, clusters = clustered(rng)
        return values > stats.norm.ppf(0.8) * 2**0.5, clusters

    assert simulate(draw, 0.2)[0] >= 0.93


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


def test_coverage_of_the_top_share_of_a_sparse_circuit():
    effects = np.r_[np.ones(5), np.full(10, 0.3), np.zeros(45)]
    covered, *_ = simulate(lambda rng: [cc.top_share(effects + rng.normal(0, 0.5, (20, 60)), 5)], 5 / 8, trials=100)
    assert covered >= 0.93


def test_a_top_share_tells_a_concentrated_effect_from_a_spread_one_and_from_none():
    noise = np.random.default_rng(0).normal(0, 0.2, (40, 60))
    sweeps = noise + (np.arange(60) < 5), noise + 1, noise - noise.mean(0) + 1e-9
    verdicts = [cc.Evidence().above(cc.top_share(each, 5), 0.5).verdict for each in sweeps]
    assert verdicts == ["pass", "refuted", "inconclusive"]


@pytest.mark.parametrize("successes", [0, 1, 14, 20])
def test_a_rate_gets_the_exact_interval(successes):
    found = cc.interval(np.arange(20) < successes)
    assert (found.low, found.high) == pytest.approx(tuple(stats.binomtest(successes, 20).proportion_ci()))


def measured(values, clusters=None, prefix="p"):
    rows = [
        {"prompt": f"{prefix}{i}", "correct": "a", "incorrect": "b", "cluster": clusters and clusters[i]}
        for i in range(len(values))
    ]
    return cc.Measurement(np.asarray(values), cc.load_prompts(rows))


@pytest.mark.parametrize(
    ("only_first", "both", "passes"), [(0, 0, False), (0, 10, False), (4, 0, False), (10, 3, True)]
)
def test_paired_rates_agree_with_mcnemars_exact_test(only_first, both, passes):
    found = cc.interval(measured(np.arange(20) < both + only_first) - measured(np.arange(20) < both))
    assert (found.low > 0) == passes == (0.5**only_first <= 0.025)
    assert found.high - found.low > 0.1


@pytest.mark.parametrize("n", [20, 200])
def test_rates_that_seldom_disagree_are_not_taken_as_closer_than_they_are(n):
    """By the exact chance of each count of disagreements, whatever their true rate."""
    counts, rows = np.arange(n // 2), np.arange(n)
    highs = np.array([cc.interval(measured(rows < n // 2 + k) - measured(rows < n // 2)).high for k in counts])
    for truth in np.linspace(0.001, 0.2, 200):
        assert stats.binom.pmf(counts, n, truth) @ (highs < truth) < 0.026


def test_clusters_that_two_sets_share_are_resampled_together():
    rng = np.random.default_rng(3)
    common, clusters = rng.normal(0, 5, 30), [f"c{i}" for i in range(30)]
    a, b = common + rng.normal(size=30), common + rng.normal(size=30)
    assert cc.interval(cc.difference(measured(a, clusters), measured(b, clusters, "q"))).error == pytest.approx(
        stats.sem(a - b)
    )
    apart = cc.interval(cc.difference(measured(a), measured(b, prefix="q")))
    assert apart.error == pytest.approx(np.hypot(stats.sem(a), stats.sem(b)))


def test_repeating_prompts_does_not_narrow_the_interval():
    once = measured(np.random.default_rng(4).normal(size=12))
    repeated = cc.interval(cc.Measurement(np.tile(once, 10), once.prompts.take(list(range(12)) * 10)))
    assert (repeated.low, repeated.high) == pytest.approx((cc.interval(once).low, cc.interval(once).high))


def test_measurements_on_different_prompts_do_not_pair():
    with pytest.raises(cc.CircuitcheckError, match=r"difference\(a, b\)"):
        measured(np.ones(6)) - measured(np.ones(6), prefix="q")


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
    return cc.Measurement(values, measured(values).prompts, rounding=1e-5)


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
        cc.interval(measured([1, 2, bad, 4, 5, 6]))


@given(st.integers(0, 10**6), st.floats(0.01, 100), st.floats(-50, 50), st.floats(-1, 1))
def test_intervals_follow_units_ignore_order_and_agree_with_p(seed, scale, shift, bar):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=15)
    plain, moved = cc.interval(values), cc.interval(rng.permutation(values) * scale + shift)
    assert plain.low < plain.estimate < plain.high
    assert (moved.low, moved.high) == pytest.approx((plain.low * scale + shift, plain.high * scale + shift), abs=1e-6)
    assert (Region(low=bar).p_value(plain) <= 0.025) == (plain.low > bar)


@pytest.mark.parametrize(
    ("ends", "above", "within"),
    [
        ((0.1, 0.5), "pass", "pass"),
        ((-0.1, 0.5), "inconclusive", "pass"),
        ((0.5, 2), "pass", "inconclusive"),
        ((-3, -2), "refuted", "refuted"),
        ((0, 1), "inconclusive", "inconclusive"),
    ],
)
def test_the_three_verdicts(ends, above, within):
    assert (Region(low=0).judge(*ends), Region(-1, 1).judge(*ends)) == (above, within)


def test_rank_stability():
    values = np.random.default_rng(5).normal(size=(40, 5))
    values += [3, 1, 1, 0, -3] - values.mean(0)
    sweep = cc.Measurement(values, measured(values[:, 0]).prompts, names=tuple(f"L0H{head}" for head in range(5)))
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
    prompts = measured(gap).prompts
    sweeps = [cc.Measurement(np.c_[gap + z / 20, 0 * gap], prompts, names=("L0H0", "L0H1")) for z in (1.8, 2.1)]
    assert [cc.Evidence().in_top(sweep, "L0H0", 1).verdict for sweep in sweeps] == ["inconclusive", "pass"]


def test_the_prompts_needed_give_about_80_percent_power():
    values = stats.norm.ppf(np.arange(0.5, 20) / 20)  # With no skew, as Student's power takes them to be.
    needed = Region(low=0).units_needed(cc.interval(stats.zscore(values, ddof=1) + 0.3))
    assert stats.nct.sf(stats.t.ppf(0.975, needed - 1), needed - 1, 0.3 * needed**0.5) == pytest.approx(0.8, abs=0.02)


def test_a_long_tail_toward_the_bar_needs_more():
    rng, values = np.random.default_rng(0), 0.5 - stats.zscore(stats.lognorm(1.5).ppf(np.arange(0.5, 20) / 20))
    needed = Region(low=0).units_needed(cc.interval(values))
    assert np.mean([cc.interval(rng.choice(values, needed)).low > 0 for _ in range(100)]) > 0.75


@pytest.mark.parametrize(
    ("yes", "n", "bar"), [(19, 20, 0.9), (19, 20, 0.8), (14, 20, 0.5), (60, 100, 0.55), (3, 20, 0.3)]
)
def test_so_do_those_needed_for_a_rate(yes, n, bar):
    needed = cc.Evidence().above(np.arange(n) < yes, bar).checks[0].needed
    counts = np.arange(needed + 1)
    tails = np.minimum(stats.binom.cdf(counts, needed, bar), stats.binom.sf(counts - 1, needed, bar))
    assert stats.binom.pmf(counts, needed, yes / n) @ (tails < 0.025) == pytest.approx(0.8, abs=0.07)


@pytest.mark.parametrize(("n", "bar"), [(12, 0.8), (20, 0.9), (20, 0.99)])
def test_a_perfect_rate_needs_as_many_prompts_as_luck_could_not_give(n, bar):
    always, fewest = measured(np.ones(n, bool)), np.log(0.025) / np.log(bar)
    for finding in cc.Evidence().above(always, bar), cc.Evidence().below(always - measured(np.zeros(n, bool)), bar):
        assert finding.checks[0].needed >= fewest
    assert cc.Evidence().above(always, bar).checks[0].needed < fewest + 3


def test_holm_and_the_chance_p_value():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    null = list(range(199))
    assert [against_chance(x, null)[:2] for x in (500, 195, 194, 100)] == [
        ("pass", 0.005),
        ("pass", 0.025),
        ("inconclusive", 0.03),
        ("refuted", 0.5),
    ]


def test_subsample_means_vary_as_sampling_without_replacement_predicts():
    values = np.random.default_rng(7).normal(size=100)
    assert cc.subsample_means(values, 20, 4000).std() == pytest.approx(values.std(ddof=1) * (0.8 / 20) ** 0.5, rel=0.04)


@pytest.mark.parametrize(
    ("value", "published", "verdict"),
    [
        (0.10744, "0.1074", "pass"),
        (0.1075, "0.1074", "refuted"),
        (0.1075, "0.11", "pass"),
        (0.75, "75%", "pass"),
        (0.7, "75%", "refuted"),
        (0.04, "−0.04", "refuted"),
        (" she", " Alice", "refuted"),
    ],
)
def test_a_figure_reproduces_to_its_printed_precision(value, published, verdict):
    assert cc.Evidence().reproduces(value, published).verdict == verdict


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


def test_stopping_early_changes_no_verdict_and_keeps_p_valid():
    rng, p_values, draws = np.random.default_rng(0), [], []
    for lead in np.linspace(0, 3, 4):
        for _ in range(1000 if lead == 0 else 100):
            observed, *null = rng.normal(size=200) + lead * (np.arange(200) == 0)
            some = null[: stopping_point(observed, null, len(null))]
            assert against_chance(observed, some)[0] == against_chance(observed, null)[0]
            if lead == 0:
                p_values.append(against_chance(observed, some)[1])
                draws.append(len(some))
    assert all(np.mean(np.less_equal(p_values, level)) <= level + 0.02 for level in (0.025, 0.1, 0.3, 0.5))
    assert np.mean(draws) < 50


@pytest.mark.parametrize("shares", [(0.3, 0.8, 1.3), (0.3, 0.8, 1.0)], ids=["away from 1", "at 1"])
def test_coverage_of_an_area_between_a_curve_and_one(shares):
    rng, weights, covered = np.random.default_rng(0), np.array([0.1, 0.3, 0.6]), []
    for _ in range(400):
        whole = rng.normal(3, 1, 40)
        kept = whole[:, None] * shares + rng.normal(0, 0.5, (40, 3))
        found = cc.interval(distance_from_one(kept, whole, weights), range(40))  # The labels pair them.
        covered.append([found.low <= (truth := abs(1 - np.array(shares)) @ weights), truth <= found.high])
    print(f"not too high {np.mean(covered, 0)[0]:.1%}, not too low {np.mean(covered, 0)[1]:.1%}")
    assert np.mean(covered, 0).min() >= 0.94
