"""What twenty prompts can show."""

import pytest

from circuitcheck import ablate, ablation_effect, interval_chart, logit_diff, subsample_means
from fixtures.prompt_sets import prompt_set
from fixtures.study import CIRCUIT, names_heads, on

pytestmark = [pytest.mark.followups, names_heads, on("fresh-implicit")]
SIZES = (20, 40, 80, 160, 320, 512)


@pytest.mark.claim("followup-sample-size", "Twenty random fresh prompts usually show the inversion")
def test_sample_size(model, prompts, evidence):
    for some in (prompts, prompt_set("fresh-female")):
        for values in (logit_diff(model, some), ablation_effect(model, some, CIRCUIT)):
            growing = {f"{size} prompts": values.on(some.sample(size)) for size in SIZES}
            evidence.figure(interval_chart(f"{some.name}: {values.label}", growing))
    intact, ablated = (subsample_means(logit_diff(model, prompts, edit), 20, 2000) for edit in (None, ablate(CIRCUIT)))
    evidence.note("Here n counts random draws from the fresh set, so the interval covers only the luck of the draws.")
    assert evidence.above((intact > 0) & (ablated < 0), 0.5, label="share of draws whose mean changes sign on ablation")
