"""What the model does."""

import pytest

from circuitcheck import accuracy, difference, logit_diff, score_grid
from fixtures.study import on_both, on_explicit, on_implicit, robustly_on_explicit, robustly_on_implicit


@pytest.mark.claim("implicit-preference", "With gendered names, the model prefers the right pronoun", section=1)
@on_implicit
def test_implicit_preference(model, prompts, evidence):
    assert evidence.above(logit_diff(model, prompts), 0)


@pytest.mark.claim("implicit-preference")
@robustly_on_implicit
def test_implicit_preference_robustly(model, prompts, evidence):
    assert evidence.above(score_grid(model, prompts), 0)


@pytest.mark.claim("explicit-preference", "With stated gender, the model prefers the right pronoun", section=1)
@on_explicit
def test_explicit_preference(model, prompts, evidence):
    assert evidence.above(logit_diff(model, prompts), 0)


@pytest.mark.claim("explicit-preference")
@robustly_on_explicit
def test_explicit_preference_robustly(model, prompts, evidence):
    assert evidence.above(score_grid(model, prompts), 0)


@pytest.mark.claim("explicit-higher-margin", "Stated gender gives a larger margin than names do", section=1)
@on_both
def test_explicit_higher_margin(model, sets, evidence):
    assert evidence.above(difference(logit_diff(model, sets.woman), logit_diff(model, sets.implicit)), 0)


@pytest.mark.claim("explicit-lower-accuracy", "Stated gender gives lower accuracy than names do", section=1)
@on_both
def test_explicit_lower_accuracy(model, sets, evidence):
    assert evidence.below(difference(accuracy(model, sets.woman), accuracy(model, sets.implicit)), 0)
