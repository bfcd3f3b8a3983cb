"""Each question about a whole circuit, asked where the answer is yes and where it is no."""

import pytest

from circuitcheck import (
    ablation_effect,
    ablation_grid,
    chance,
    discover,
    head_attribution,
    minimality,
    necessity,
    patching_grid,
    restored_share,
    sufficiency,
)
from fixtures.ioi import IOI_CIRCUIT, NEGATIVE_MOVERS, OTHER_HEADS, S_INHIBITION, stand_ins
from fixtures.study import NO_EFFECT, names_heads, on

pytestmark = [names_heads, on("ioi-96")]
IDLE = stand_ins(S_INHIBITION)
REFERENCES = {"from the twins, the default": None, "from three unrelated names, as in the paper": "three_names"}


def shares(question, model, prompts, circuit):
    return {name: question(model, prompts, circuit, reference=reference) for name, reference in REFERENCES.items()}


@pytest.mark.claim("control-ioi-sufficient", "Alone, the 26 heads for indirect objects keep over half")
def test_sufficient(model, prompts, evidence):
    assert evidence.above(shares(sufficiency, model, prompts, IOI_CIRCUIT), 0.5)


@pytest.mark.claim("control-others-not-sufficient", "26 other heads in the same layers keep less than half")
def test_others_not_sufficient(model, prompts, evidence):
    assert evidence.below(shares(sufficiency, model, prompts, OTHER_HEADS), 0.5)


@pytest.mark.claim("control-ioi-necessary", "Without the 26 heads over half is lost, and without the others less")
def test_necessary(model, prompts, evidence):
    own, others = (necessity(model, prompts, circuit) for circuit in (IOI_CIRCUIT, OTHER_HEADS))
    assert evidence.above(own, 0.5, label="the circuit") & evidence.below(others, 0.5, label="the other heads")


@pytest.mark.claim("control-ioi-restores", "Patching the 26 heads restores over half, and the others less")
def test_restores(model, prompts, evidence):
    own, others = (restored_share(model, prompts, circuit) for circuit in (IOI_CIRCUIT, OTHER_HEADS))
    assert evidence.above(own, 0.5, label="the circuit") & evidence.below(others, 0.5, label="the other heads")


@pytest.mark.claim("control-ioi-minimal", "The lone circuit needs each S-inhibition head, and no negative mover")
def test_minimal(model, prompts, evidence):
    needed, harmful = (minimality(model, prompts, IOI_CIRCUIT, parts=some) for some in (S_INHIBITION, NEGATIVE_MOVERS))
    assert evidence.above(needed, 0) & evidence.not_above(harmful, 0)


@pytest.mark.claim("control-ioi-robust", "The effect of the S-inhibition heads survives every method")
def test_survives_the_grid(model, prompts, evidence):
    ablated, patched = ablation_grid(model, prompts, S_INHIBITION), patching_grid(model, prompts, "L8H6")
    assert evidence.below(ablated, 0) & evidence.above(patched, 0)


@pytest.mark.claim("control-idle-not-robust", "The effect of a random head outside the circuit does not")
def test_idle_head_fails_the_grid(model, prompts, evidence):
    assert evidence.rejects(evidence.below(ablation_grid(model, prompts, IDLE[0]), 0))


@pytest.mark.claim("control-idle-no-better-than-chance", "Four random heads outside the circuit do not beat chance")
def test_idle_heads_against_chance(model, prompts, evidence):
    assert evidence.rejects(evidence.beats_chance(chance(model, prompts, IDLE, "mean", at="last")))


@pytest.mark.claim("control-ioi-not-inert", "The S-inhibition heads are not found to do nothing")
def test_not_inert(model, prompts, evidence):
    assert evidence.rejects(evidence.within(ablation_effect(model, prompts, S_INHIBITION), NO_EFFECT))


@pytest.mark.claim("control-held-out", "The best head holds on held-out prompts, but not if the labels are shuffled")
def test_held_out(model, prompts, evidence):
    def best(some):
        dla = head_attribution(model, some)
        found = discover(dla, 1)
        return dla[found.parts[0]].on(found.held_out)

    assert evidence.above(best(prompts), 0) & evidence.not_above(best(prompts.shuffled_labels()), 0)
