"""Two statements that the writeup's discussion leaves untested."""

from dataclasses import replace

import pytest

from circuitcheck import ablate, ablation_effect, difference, top_token
from fixtures.ioi import S_INHIBITION
from fixtures.study import CIRCUIT, OFTEN, names_heads, on

pytestmark = [pytest.mark.followups, names_heads]


@pytest.mark.claim("followup-gendered-names", "Gendered names in the explicit prompts shrink the gain from ablation")
@on("fresh-woman", "fresh-female")
def test_gendered_names(model, prompts, evidence):
    gendered = prompts.map(lambda row: replace(row, text=row["gendered"], corrupted=None)).named("gendered names")
    assert evidence.below(
        difference(ablation_effect(model, gendered, CIRCUIT), ablation_effect(model, prompts, CIRCUIT)), 0
    )


@pytest.mark.claim("followup-ioi-fallback", "Without its S-inhibition heads, IOI often copies the repeated name")
@on("ioi")
def test_ioi_fallback(model, prompts, evidence):
    def copies(edit):
        return top_token(model, prompts, edit).isin([row.incorrect for row in prompts])

    ablated, intact = copies(ablate(S_INHIBITION)).labelled("top token is the repeated name, ablated"), copies(None)
    evidence.show(copies(ablate(S_INHIBITION, "mean")), label="the same under mean ablation")
    assert evidence.above(ablated, OFTEN) & evidence.above(ablated - intact, 0, label="minus intact")
