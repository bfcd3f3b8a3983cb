"""Subject and verb agreement."""

import pytest

from circuitcheck import logit_diff


# The id names the claim in the terminal; the statement names it in the report.
@pytest.mark.claim("verb-agrees", "The verb agrees with its subject, not with a nearer noun")
# Files in prompts/. `circuitcheck prompts prompts/agreement.csv` shows how one is read.
@pytest.mark.parametrize("prompts", ["agreement.csv"], indirect=True)
def test_verb_agrees(model, prompts, evidence):
    # One value per prompt: logit(correct) - logit(incorrect). To see what heads do to it,
    # import ablate and subtract this from logit_diff(model, prompts, ablate("L7H4 L8H5")).
    preference = logit_diff(model, prompts)
    # Passes only if the whole 95% interval is above 0. There are also .below and .within.
    assert evidence.above(preference, 0)
