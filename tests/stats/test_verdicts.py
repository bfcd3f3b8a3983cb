"""From intervals and nulls to verdicts, and how many prompts would settle one."""

import numpy as np
import pytest
from helpers import by_prompt
from scipy import stats

import circuitcheck as cc
from circuitcheck.stats.verdicts import Region, against_chance, holm, stopping_point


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


def uneven(rng):
    sizes = [1, 1, 2, 2, 4, 4, 8, 8, 12, 20] * 3
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    prompts = cc.load_prompts(
        {"prompt": f"p{at}", "correct": "a", "incorrect": "b", "cluster": f"c{own}"} for at, own in enumerate(clusters)
    )
    return cc.Measurement(1 + rng.normal(0, 0.2, len(sizes))[clusters] + rng.normal(0, 0.2, len(clusters)), prompts)


def noisy(rng, mean):
    return by_prompt(rng.normal(mean, 1, 200))


@pytest.mark.parametrize(
    ("draw", "truth"),
    [
        (uneven, 1),
        (lambda rng: (noisy(rng, 0) > 0) - (noisy(rng, 0) > 9), 0.5),
        (lambda rng: cc.ratio(noisy(rng, 2), noisy(rng, 2)), 1),
        (lambda rng: cc.ratio(noisy(rng, 6), noisy(rng, 3)) - cc.ratio(noisy(rng, 2), noisy(rng, 2)), 1),
    ],
    ids=["uneven clusters", "paired rates", "a ratio", "a difference of ratios"],
)
def test_what_is_true_passes_and_what_is_false_is_refuted(draw, truth):
    values = draw(np.random.default_rng(0))
    assert [cc.Evidence().above(values, truth + gap).verdict for gap in (-0.4, 0.4)] == ["pass", "refuted"]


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
    always, fewest = by_prompt(np.ones(n, bool)), np.log(0.025) / np.log(bar)
    for finding in cc.Evidence().above(always, bar), cc.Evidence().below(always - by_prompt(np.zeros(n, bool)), bar):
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
