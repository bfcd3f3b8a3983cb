"""Settings with nothing to find, where the preference claims must not pass."""

import pytest

from circuitcheck import logit_diff, untrained_logit_diff
from fixtures.study import on

pytestmark = on("fresh-implicit", "fresh-female")


@pytest.mark.claim("control-shuffled-labels", "With the labels shuffled, no preference is found")
def test_shuffled_labels(model, prompts, evidence):
    assert evidence.not_above(logit_diff(model, prompts.shuffled_labels()), 0)


@pytest.mark.claim("control-random-weights", "With random weights, no preference is found")
def test_random_weights(model, prompts, evidence):
    assert evidence.not_above(untrained_logit_diff(model, prompts), 0)
