"""Established results that the machinery must find."""

import pytest

from circuitcheck import accuracy, attention, chance, difference, head_attribution, logit_diff
from fixtures.ioi import NAME_MOVERS, NEGATIVE_MOVERS, S_INHIBITION
from fixtures.study import names_heads, on

pytestmark = names_heads


@pytest.mark.claim("control-ioi-logit-diff", "Indirect objects (Wang et al. 2022): the logit difference is near 3.56")
@on("ioi")
def test_ioi_logit_diff(model, prompts, evidence):
    # The sentences are not the paper's, so "near" allows about a fifth either way.
    assert evidence.within(logit_diff(model, prompts), 0.75, of=3.56)


@pytest.mark.claim("control-ioi-accuracy", "The model mostly names the indirect object, but not a shuffled label")
@on("ioi")
def test_ioi_accuracy(model, prompts, evidence):
    right, shuffled = (accuracy(model, some) for some in (prompts, prompts.shuffled_labels()))
    assert evidence.above(right, 0.5) & evidence.below(shuffled, 0.5, label="accuracy with the labels shuffled")


@pytest.mark.claim("control-ioi-difference", "The margin beats a shuffled one, but is no larger in a random half")
@on("ioi")
def test_ioi_difference(model, prompts, evidence):
    margin, shuffled = (logit_diff(model, some) for some in (prompts, prompts.shuffled_labels().named("shuffled")))
    halves = difference(*(margin.on(half) for half in prompts.halves()))
    assert evidence.above(difference(margin, shuffled), 0) & evidence.not_above(halves, 0, label="one half − the other")


@pytest.mark.claim("control-ioi-name-movers", "L9H9, L9H6 and L10H0 write toward the indirect object")
@on("ioi")
def test_name_movers(model, prompts, evidence):
    assert evidence.above(head_attribution(model, prompts).each(NAME_MOVERS), 0)


@pytest.mark.claim("control-ioi-negative-movers", "L10H7 and L11H10 write against it")
@on("ioi")
def test_negative_name_movers(model, prompts, evidence):
    assert evidence.below(head_attribution(model, prompts).each(NEGATIVE_MOVERS), 0)


@pytest.mark.claim("control-ioi-attention", "L9H9 looks to the indirect object more than to the subject")
@on("ioi")
def test_name_mover_attention(model, prompts, evidence):
    to_object, to_subject = (
        attention(model, prompts, "L9H9", to=role) for role in ("indirect_object", "subject repeat")
    )
    assert evidence.above(to_object - to_subject, 0)


@pytest.mark.claim("control-ioi-s-inhibition", "L7H3, L7H9, L8H6 and L8H10 together beat chance")
@on("ioi")
def test_s_inhibition(model, prompts, evidence):
    # As in the paper: mean ablation, at the token where these heads act.
    assert evidence.beats_chance(chance(model, prompts, S_INHIBITION, "mean", at="last"))


@pytest.mark.claim("control-previous-token", "L4H11 gives about 0.99 of its attention to the previous token")
@on("ioi")
def test_previous_token_head(model, prompts, evidence):
    assert evidence.within(attention(model, prompts, "L4H11", to="last-1"), 0.02, of=0.99)


@pytest.mark.claim("control-printed-figure", "To one decimal, L4H11's attention there reproduces 1.0 and not 0.9")
@on("ioi")
def test_printed_figure(model, prompts, evidence):
    looks = attention(model, prompts, "L4H11", to="last-1")
    assert evidence.reproduces(looks, "1.0") & evidence.rejects(evidence.reproduces(looks, "0.9"))


@pytest.mark.claim("control-not-induction", "L4H11 is not among the top induction heads")
def test_not_an_induction_head(model, random_repeats, evidence):
    assert evidence.rejects(evidence.in_top(attention(model, random_repeats, to="follower"), "L4H11", 5))


@pytest.mark.claim("control-induction", "L5H1, L5H5, L6H9, L7H2 and L7H10 are the top induction heads")
def test_induction_heads(model, random_repeats, evidence):
    assert evidence.in_top(attention(model, random_repeats, to="follower"), "L5H1 L5H5 L6H9 L7H2 L7H10", 5)
