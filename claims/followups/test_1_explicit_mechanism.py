"""What carries stated gender."""

import pytest

from circuitcheck import (
    ablation_effect,
    discover,
    head_map,
    heatmap,
    interval_chart,
    patch,
    patch_effect,
    patch_heads,
    patch_mlps,
    restored_share,
    screen,
)
from fixtures.prompt_sets import prompt_set
from fixtures.study import names_heads, on

pytestmark = [pytest.mark.followups, names_heads, on("fresh-female")]
POSITIONS = ("subject", "object", "gender", "gender+1", "verb", "last")


@pytest.mark.claim("followup-explicit-circuit", "Ten heads restore over 80% of the effect on held-out verbs")
def test_explicit_circuit(model, prompts, evidence):
    sweep = patch_heads(model, prompts.halves()[0])
    found = discover(sweep, 10, test_on=prompts)
    shares = {
        f"+ {head}": restored_share(model, found.held_out, found.parts[: at + 1]) for at, head in enumerate(found.parts)
    }
    evidence.figure(interval_chart("Share restored on held-out verbs as heads are added", shares))
    evidence.figure(head_map("Patching effect (the ten heads are outlined)", sweep, found.parts))
    evidence.show(ablation_effect(model, found.held_out, found.parts, "mean"))
    best_for_author = restored_share(model, found.held_out, "L9H7 L10H9 L11H1 L7H1 L7H5")
    evidence.show(best_for_author, label="share restored by the five that restore most on the author's prompts")
    assert evidence.above(restored_share(model, found.held_out, found.parts), 0.8)


# Layer 0's MLP extends the embedding, so patching it only swaps the word back. It is left out of both claims.
@pytest.mark.claim("followup-mlp", "The MLPs after layer 0, together, restore over half of the effect")
def test_mlps(model, prompts, evidence):
    later, held_out = [f"L{layer}MLP" for layer in range(1, model.n_layers)], prompts.halves()[1]
    effects = [patch_mlps(model, prompt_set("fresh-female-96"), at=role) for role in POSITIONS]
    table = [effect.mean() for effect in effects]
    evidence.figure(heatmap("Patching each MLP at each position", table, POSITIONS, effects[0].names))
    evidence.figure(heatmap("The same without layer 0", [row[1:] for row in table], POSITIONS, later))
    evidence.show({f"at {role}": restored_share(model, held_out, later, at=role) for role in ("gender", "last")})
    assert evidence.above(restored_share(model, held_out, later), 0.5)


@pytest.mark.claim("followup-mlp-neurons", "A hundred neurons after layer 0 restore over half of it on held-out verbs")
def test_neurons(model, prompts, evidence):
    estimates = screen(model, prompts.halves()[0], "neurons")[:, 1:]
    found = discover(estimates, 100, test_on=prompts)
    exact = {neuron: patch_effect(model, found.held_out, patch(neuron)) for neuron in found.parts[:5]}
    evidence.figure(interval_chart("The five best neurons: estimated by the screen", estimates.each(found.parts[:5])))
    evidence.figure(interval_chart("The same five: patched exactly, on held-out verbs", exact))
    assert evidence.above(restored_share(model, found.held_out, found.parts), 0.5)
