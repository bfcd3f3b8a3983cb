"""Settings with nothing to find, where the preference claims must not pass."""

import pytest

from circuitcheck import PromptSet, logit_diff, untrained_logit_diff
from fixtures.prompt_sets import prompt_set
from fixtures.study import on

SETS = ("fresh-implicit", "fresh-female")


@pytest.mark.claim("control-shuffled-labels", "With the labels shuffled, no preference is found")
@on(*SETS)
def test_shuffled_labels(model, prompts, evidence):
    assert evidence.not_above(logit_diff(model, prompts.shuffled_labels()), 0)


@pytest.mark.claim("control-random-weights", "With random weights, no preference is found")
def test_random_weights(model, evidence):
    # Measured together, since drawing the networks takes longer than running them.
    values = untrained_logit_diff(model, PromptSet(sum((prompt_set(name).rows for name in SETS), ()), "fresh"))
    assert evidence.not_above({name: values.on(prompt_set(name)) for name in SETS}, 0)
