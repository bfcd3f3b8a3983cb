"""Intervals where an ablation's reference is drawn with the prompts, against studies that really draw another."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_close

import circuitcheck as cc

LETTERS = list("BCDEFGJKLMPQRSUVWXYZ")
MOST = "L0H0 L0H1 L0H2 L0H3 L0MLP L1H0 L1H1 L1H2 L1H3 L1MLP L2H0 L2H1 L2H2 L2MLP"
MEAN = cc.ablate(MOST, "mean")


def drawn_rows(seed, size=24, opposite=0, twin="{} saw the old dog and {}"):
    """The twins differ in their last token, and so by more than the prompts do."""
    generator = np.random.default_rng(seed)

    def row(index):
        subject, last = "".join(generator.choice(LETTERS, 3)), generator.choice(LETTERS)
        correct, incorrect = ("he", "she") if index < opposite else ("she", "he")
        twins = {"corrupted": twin.format(subject, last)} if twin else {}
        return {"prompt": f"{subject} saw the old dog and Q", "correct": correct, "incorrect": incorrect} | twins

    return list(map(row, range(size)))


def loaded(rows):
    return cc.load_prompts(rows).sampling("prompt")


def as_if_fixed(measured):
    return replace(measured, influence=None)


def as_column(row):
    return {"other" if key == "corrupted" else key: value for key, value in row.items()}


@pytest.mark.parametrize(
    ("rows", "edit"),
    [
        pytest.param(drawn_rows(0), MEAN, id="one answer"),
        pytest.param(drawn_rows(1), cc.ablate(MOST, "mean", at="last"), id="at a role"),
        pytest.param(drawn_rows(2, twin="Then {} saw the old dog and {}"), MEAN, id="longer twins"),
        pytest.param(list(map(as_column, drawn_rows(3))), cc.ablate(MOST, "mean", reference="other"), id="a column"),
        pytest.param(drawn_rows(4), cc.ablate("L2H0") + MEAN + cc.ablate("L2H3", "mean"), id="a sum"),
        pytest.param(drawn_rows(5), cc.only("L2H0->logits input->logits", "mean"), id="edges"),
        pytest.param(drawn_rows(6, opposite=6), MEAN, id="three to one"),
        pytest.param(drawn_rows(7, opposite=6, twin=None), cc.ablate("L2H0 L2H1 L2MLP", "mean"), id="no twins"),
    ],
)
def test_influence_is_what_the_others_lose_when_a_prompt_leaves(tiny, rows, edit):
    found = cc.logit_diff(tiny, loaded(rows), edit)
    lost = [
        np.delete(found.values, at).sum() - cc.logit_diff(tiny, loaded(rows[:at] + rows[at + 1 :]), edit).values.sum()
        for at in range(len(rows))
    ]
    assert np.corrcoef(found.influence, lost)[0, 1] > 0.9
    # A whole member is a longer step than its share of a mean, and this model is far from linear.
    assert 0.7 < np.std(found.influence) / np.std(lost) < 1.3


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_coverage_of_fresh_studies(tiny, method):
    studies = [cc.logit_diff(tiny, loaded(drawn_rows(seed, 20)), cc.ablate(MOST, method)) for seed in range(300)]
    truth = np.mean([study.mean() for study in studies])

    def coverage(each):
        return np.mean([found.low <= truth <= found.high for found in map(cc.interval, each)])

    ours, fixed = coverage(studies), coverage(map(as_if_fixed, studies))
    print(f"{method}: {ours:.1%}; with the reference taken as fixed, {fixed:.1%}")
    assert fixed < 0.85 < 0.88 < ours < 0.99


def test_only_the_interval_changes(tiny):
    rows = drawn_rows(0)
    found = cc.logit_diff(tiny, loaded(rows), MEAN)
    twins = cc.load_prompts(row | {"prompt": row["corrupted"]} for row in rows)
    fixed = cc.logit_diff(tiny, loaded(rows), cc.ablate(MOST, "mean", reference=twins))
    assert_close(found, fixed)
    ours, theirs = cc.interval(found), cc.interval(fixed)
    assert ours.estimate == pytest.approx(theirs.estimate)
    assert ours.low < theirs.low < theirs.high < ours.high
    assert "allow for the draw" in found.method
    assert "as fixed" in fixed.method
    backwards = cc.interval(cc.logit_diff(tiny, loaded(rows[::-1]), MEAN))
    assert (backwards.low, backwards.high) == pytest.approx((ours.low, ours.high))


@pytest.mark.parametrize(
    "measured",
    [
        lambda model, prompts: cc.ablation_effect(model, prompts, MOST, "resample", metric="probability"),
        lambda model, prompts: cc.sufficiency(model, prompts, "L2H0").inputs[1],
        lambda model, prompts: cc.minimality(model, prompts, "L2H0 L2H1")["L2H1"],
        lambda model, prompts: cc.patch_effect(model, prompts, cc.ablate("L1MLP", "mean") + cc.patch("L2MLP")),
        lambda model, prompts: cc.chance(model, prompts, "L1H0 L2H0", "mean", sets=3).drop,
        lambda model, prompts: cc.measure(model, prompts, lambda logits, prompt: logits[5], MEAN),
    ],
)
def test_every_question_has_it_unless_the_answers_are_balanced(tiny, measured):
    lopsided, balanced = (measured(tiny, loaded(drawn_rows(0, opposite=count))) for count in (0, 12))
    assert lopsided.influence.shape == lopsided.shape
    assert lopsided.influence.std() > 0
    assert balanced.influence is None


def test_the_prompts_as_their_own_reference_are_drawn_too(tiny):
    prompts = loaded(drawn_rows(0, opposite=6))
    named = cc.logit_diff(tiny, prompts, cc.ablate(MOST, "mean", reference=prompts))
    assert_close(named.influence, cc.logit_diff(tiny, loaded(drawn_rows(0, opposite=6, twin=None)), MEAN).influence)
    # Each answer has a fixed weight there, so the gap between the answers is no error.
    assert [named.influence[:6].sum(), named.influence[6:].sum()] == pytest.approx([0, 0])


def test_prompts_that_share_no_mean_are_not_lopsided(tiny):
    rows = [
        {"prompt": "Q" * size + " saw Ann", "corrupted": "Z" * size + " saw Ann", "correct": "she", "incorrect": "he"}
        for size in range(1, 9)
    ]
    assert cc.logit_diff(tiny, loaded(rows), MEAN).influence is None


def test_a_rate_takes_the_reference_as_fixed(tiny):
    found = cc.measure(tiny, loaded(drawn_rows(0)), lambda logits, prompt: logits[5] > 0, MEAN)
    assert found.influence is None
    assert "as fixed" in found.method


def test_random_rivals_are_run_once_each(tiny):
    def calls(sets):
        seen = []

        def metric(logits, prompt):
            seen.append(prompt)
            return logits[5]

        cc.chance(tiny, loaded(drawn_rows(0)), "L1H0 L2H0", "mean", metric=metric, sets=sets, stop_early=False)
        return len(seen)

    assert calls(5) - calls(2) == 3 * 24


def test_a_prompt_without_a_twin_has_none(tiny):
    rows = drawn_rows(0)
    rows[3]["corrupted"] = ""
    influence = cc.logit_diff(tiny, loaded(rows), MEAN).influence
    assert np.flatnonzero(influence == 0).tolist() == [3]


def test_a_hook_still_sees_each_prompt_once(tiny):
    seen = []
    keep = cc.hook("blocks.0.hook_mlp_out", lambda activation, hook, batch: seen.extend(batch.indices))
    found = cc.logit_diff(tiny, loaded(drawn_rows(0)), MEAN + keep)
    assert sorted(seen) == list(range(24))
    assert "as fixed" in found.method
