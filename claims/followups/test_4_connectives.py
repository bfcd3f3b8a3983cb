"""Other connectives."""

from dataclasses import replace

import pytest

from circuitcheck import ablation_effect, difference, interval_chart, logit_diff
from fixtures.prompt_sets import toward_subject
from fixtures.study import CIRCUIT, names_heads, on

pytestmark = [pytest.mark.followups, on("fresh-implicit")]


def with_connectives(prompts):
    def ending_in(ending):
        return prompts.map(lambda row: replace(row, text=row.text.removesuffix(" because") + ending, corrupted=None))

    endings = {"so": ", so", "therefore": ", and therefore", "thus": ", and thus"}
    return {word: ending_in(ending).named(word) for word, ending in endings.items()}


@pytest.mark.claim("followup-connectives", "The five heads also lean toward the object after so, therefore and thus")
@names_heads
def test_circuit_after_connectives(model, prompts, evidence):
    active = toward_subject(prompts.where(voice="active"))
    shifts = {word: ablation_effect(model, some, CIRCUIT) for word, some in with_connectives(active).items()}
    because = ablation_effect(model, active, CIRCUIT)
    evidence.figure(interval_chart("Shift toward the subject on ablation", {"because": because, **shifts}))
    evidence.figure(interval_chart("Minus that of because", {w: difference(s, because) for w, s in shifts.items()}))
    assert evidence.above(shifts, 0, label="shift toward the subject on ablation")


@pytest.mark.claim(
    "followup-connectives-cause", "The pronoun follows the verb's cause less after them than after because"
)
def test_preference_after_connectives(model, prompts, evidence):
    because = logit_diff(model, prompts)
    others = {word: logit_diff(model, some) for word, some in with_connectives(prompts).items()}
    evidence.figure(interval_chart("Preference for the cause's pronoun", {"because": because, **others}))
    assert evidence.below({word: difference(other, because) for word, other in others.items()}, 0)
