"""Comparisons that could give only one verdict, or were handed the wrong thing."""

import numpy as np
import pytest

import circuitcheck as cc
from circuitcheck.measures.chance import Chance

PROMPTS = cc.load_prompts(
    {"prompt": f"p{i}", "correct": "ab"[i % 2], "incorrect": "c", "cluster": f"c{i // 2}"} for i in range(20)
)
VALUES = cc.Measurement(np.linspace(1, 2, 20), PROMPTS)
RATE = VALUES > 1.5
SWEEP = cc.Measurement(np.random.default_rng(0).normal(size=(20, 3)), PROMPTS, names=("L0H0", "L0H1", "L0H2"))


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda e: e.below(RATE, 5), "a bar of 5 tests nothing"),
        (lambda e: e.above(RATE, 80), "a bar of 80 tests nothing"),
        (lambda e: e.not_above(RATE.values, 50), "between 0 and 1"),
        (lambda e: e.within(RATE - (VALUES > 1.2), 5), "between -1 and 1"),
        (lambda e: e.above(cc.difference(RATE, RATE), -5), "between -1 and 1"),
        (lambda e: e.above(VALUES, VALUES), "a - b or difference"),
        (lambda e: e.above(VALUES, cc.ratio(VALUES, VALUES)), "must be one number"),
        (lambda e: e.above(VALUES, "0.5"), "must be one number"),
        (lambda e: e.above(cc.interval(VALUES), 0), "found .*1.5"),
        (lambda e: e.beats_chance(VALUES), r"expected chance\("),
        (lambda e: e.in_top(SWEEP.values, "L0H0", 1), "expected a measurement"),
        (lambda e: e.rejects(True), "expected a finding"),
        (lambda e: cc.top_share(SWEEP, 0), "top 0 of 3"),
        (lambda e: cc.top_share(SWEEP, 4), "top 4 of 3"),
        (lambda e: cc.top_share(SWEEP, 1.5), "top 1.5 of 3"),
        (lambda e: e.in_top(SWEEP, "L0H0", 1.5), "top 1.5 of 3"),
        (lambda e: e.in_top(SWEEP, [], 1), "no part is named"),
        (lambda e: SWEEP.top(1.5), "top 1.5"),
        (lambda e: PROMPTS.sample(0.5), "0.5 of 20"),
        (lambda e: PROMPTS.sample("5"), "'5' of 20"),
        (lambda e: cc.subsample_means(VALUES, 2.5), "2.5 of 20"),
        (lambda e: cc.overlap(None, None, sets=2.5), "how many random rivals"),
        (lambda e: e.reproduces(cc.grid(lambda k: k * VALUES, k=(1, 2)), "1.5"), "one value per prompt"),
        (lambda e: cc.interval(VALUES, "x" * 20), "a label for each value"),
    ],
)
def test_it_is_refused_in_words(mistake, said):
    with pytest.raises(cc.CircuitcheckError, match=said):
        mistake(cc.Evidence(is_control=True))


def test_a_bar_may_reach_past_one_end_of_a_rate_or_be_in_percent():
    evidence = cc.Evidence()
    assert evidence.within(VALUES > 0, 0.5, of=1)
    assert evidence.above(100 * RATE, 5)
    assert evidence.above(RATE - (VALUES > 1.4), -0.9)


@pytest.mark.parametrize(("null", "verdict"), [([0] * 38, "inconclusive"), ([0] * 39, "refuted"), ([9] * 19, "pass")])
def test_too_few_rivals_to_pass_against_make_no_negative_control(null, verdict):
    evidence = cc.Evidence(is_control=True)
    assert evidence.rejects(evidence.beats_chance(Chance(VALUES, np.array(null), "sets"))).verdict == verdict


def test_a_constant_denominator_is_not_said_to_be_near_zero():
    assert "does not vary" in cc.interval(cc.ratio(VALUES, 0 * VALUES + 2)).caveat
    assert "told from zero" in cc.interval(cc.ratio(VALUES, 0 * VALUES)).caveat


def test_a_slice_of_prompts_is_prompts():
    assert PROMPTS[2:6] == VALUES[2:6].prompts == PROMPTS.take(range(2, 6))


def test_a_share_reproduces_as_a_mean_does():
    share = cc.ratio(VALUES - 0.3, VALUES)
    assert [cc.Evidence().reproduces(share, each).verdict for each in ("80%", "0.81")] == ["pass", "refuted"]


def test_answers_and_clusters_are_columns_too():
    assert PROMPTS.where(correct="b", cluster="c3").texts == ["p7"]
    assert {answer: len(some) for answer, some in VALUES.by("Correct").items()} == {"a": 10, "b": 10}


def test_a_comparison_is_bracketed_in_a_label():
    assert (RATE - (VALUES > 1.2)).label == "(value > 1.5) − (value > 1.2)"
