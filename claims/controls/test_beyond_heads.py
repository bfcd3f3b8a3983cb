"""Whole answers, the residual stream, directions and attention patterns, where the answers are known."""

import random

import pytest

from circuitcheck import (
    ablate,
    activations,
    chance,
    difference,
    fit_direction,
    head_map,
    interval_chart,
    load_prompts,
    log_prob,
    logit_diff,
    logit_lens,
    measure,
    patch_heads,
    restored_share,
    steer,
    trace,
    trace_map,
)
from fixtures.ioi import NAME_MOVERS, S_INHIBITION, stand_ins
from fixtures.study import names_heads, on

pytestmark = names_heads
STREAM = "L1RESID"
"""Early enough that attention has not yet carried the subject's number to later tokens."""


def passwords(shown):
    """The answer and its foil differ only in their last word, so no first token can tell them apart."""
    words = "lamp river coat apple stone horse chair cloud piano bread tiger glass paper snow wheel knife".split()  # noqa: SIM905
    drawn = [random.Random(seed).sample(words, 5) for seed in range(40)]
    rows = (
        {
            "prompt": f"Password: {a} {b} {c if shown else e}. Repeat:",
            "correct": f"{a} {b} {c}",
            "incorrect": f"{a} {b} {d}",
        }
        for a, b, c, d, e in drawn
    )
    return load_prompts(rows, name="shown" if shown else "not shown").sampling("prompt")


@pytest.mark.claim("control-whole-answers", "The model repeats a password's third word, but only if it was shown")
def test_whole_answers(model, evidence):
    shown, hidden = (logit_diff(model, passwords(each)) for each in (True, False))
    assert evidence.above(shown, 2, label="shown") & evidence.not_above(hidden, 2, label="not shown")


@pytest.mark.claim(
    "control-log-probability", "A landmark's city is likelier than a shuffled one, unless noise hides it"
)
@on("landmarks.csv")
def test_log_probability(model, prompts, evidence):
    def lead(some, corrupted):
        right, other = (
            measure(model, each, "log_probability", corrupted=corrupted) for each in (some, some.shuffled_labels())
        )
        return right - other

    evidence.show(log_prob(model, prompts))
    intact, hidden = lead(prompts, False), lead(prompts.noised("subject", 10), True)
    assert evidence.above(intact, 1, label="intact") & evidence.not_above(hidden, 1, label="with the subject noised")


@pytest.mark.claim("control-kl", "Ablating the S-inhibition heads moves the whole distribution; other heads do not")
@on("ioi-96")
def test_kl(model, prompts, evidence):
    real, others = (
        measure(model, prompts, "kl", ablate(heads, "corrupt", at="last"))
        for heads in (S_INHIBITION, stand_ins(S_INHIBITION))
    )
    assert evidence.above(real, 0.1) & evidence.not_above(others, 0.1)


@pytest.mark.claim("control-trace", "A fact is read at the subject early and at the last token late (Meng et al. 2022)")
@on("landmarks.csv")
def test_trace(model, prompts, evidence):
    noised = prompts.noised("subject")
    traced = trace(model, noised, "subject subject[-1] last", metric="log_probability")
    evidence.figure(trace_map("Log-probability restored by the residual stream", traced))
    right, wrong = ("L2RESID@subject", "L11RESID@last"), ("L11RESID@subject", "L2RESID@last")
    shares = {cell: restored_share(model, noised, cell, metric="log_probability") for cell in right + wrong}
    assert evidence.above({cell: shares[cell] for cell in right}, 0.5)
    assert evidence.not_above({cell: shares[cell] for cell in wrong}, 0.5)


@pytest.mark.claim("control-logit-lens", "The indirect object shows after the name movers' layers, and not before")
@on("ioi-96")
def test_logit_lens(model, prompts, evidence):
    lens = logit_lens(model, prompts)
    evidence.figure(interval_chart("Logit difference by the logit lens", lens.each()))
    assert evidence.above(lens["L11RESID"], 2) & evidence.not_above(lens["L5RESID"], 2)


@pytest.mark.claim(
    "control-patterns", "Swapping the repeated name changes where the name movers look, not what they copy"
)
@on("ioi-96")
def test_patterns(model, prompts, evidence):
    evidence.figure(
        head_map(
            "Patching each pattern, on 24 of the prompts",
            patch_heads(model, prompts.sample(24), site="pattern", at="last"),
            NAME_MOVERS.replace(" ", ".pattern ") + ".pattern",
        )
    )
    patterns, values = (
        restored_share(model, prompts, [f"{head}.{kind}" for head in NAME_MOVERS.split()]) for kind in ("pattern", "v")
    )
    assert evidence.above(patterns, 0.25) & evidence.not_above(values, 0.25)


@pytest.fixture
def fits(model, prompts):
    """At the subject: the direction of its number, and that of the opening's tense."""
    plural = fit_direction(model, prompts, STREAM, lambda row: row["number"] == "many", at="subject", name="number")
    past = fit_direction(model, prompts, STREAM, lambda row: row["tense"] == "past", at="subject", name="tense")
    return plural.direction, past.direction, plural.held_out


@pytest.mark.claim("control-direction", "A verb's number follows the subject's number direction, and not its tense")
@on("agreement.toml")
def test_direction(model, fits, evidence):
    number, tense, held_out = fits
    along = activations(model, held_out, STREAM, at="subject") @ number.basis[0]
    assert evidence.above(
        difference(along.where(number="many"), along.where(number="one")), 0, label="plural − singular"
    )
    real, other = (restored_share(model, held_out, each, at="subject") for each in (number, tense))
    assert evidence.above(real, 0.5) & evidence.not_above(other, 0.5)


@pytest.mark.claim(
    "control-steering", "Steering a singular subject by the number direction flips the verb; by tense, not"
)
@on("agreement.toml")
def test_steering(model, fits, evidence):
    number, tense, held_out = fits
    real, other = (
        -logit_diff(model, held_out.where(number="one"), steer(each, 2, at="subject")) for each in (number, tense)
    )
    assert evidence.above(real, 0) & evidence.not_above(other, 0)


@pytest.mark.claim("control-direction-chance", "The number direction beats random directions; the tense one does not")
@on("agreement.toml")
def test_direction_against_chance(model, fits, evidence):
    number, tense, held_out = fits
    real, other = (chance(model, held_out, each, "mean", at="subject", sets=79) for each in (number, tense))
    assert evidence.beats_chance(real) & evidence.rejects(evidence.beats_chance(other))
