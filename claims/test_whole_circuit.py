"""Further checks of the circuit, beyond the writeup's claims."""

import pytest

from circuitcheck import (
    ablation_effect,
    chance,
    discover,
    drop_unpatchable,
    minimality,
    necessity,
    patch,
    patch_effect,
    patch_heads,
    screen,
    sufficiency,
)
from fixtures.study import CIRCUIT, EXPLICIT_HEADS, names_heads, on, on_implicit, robustly_on_implicit

SHORTLIST = 20
"""The held-out test is valid however its heads were chosen, so choosing them need not cost a whole sweep."""


@pytest.mark.claim("circuit-beats-chance", "The five heads matter more than five random heads in the same layers")
@names_heads
@robustly_on_implicit
def test_circuit_beats_chance(model, prompts, evidence):
    assert evidence.beats_chance(chance(model, prompts, CIRCUIT))


@pytest.mark.claim(
    "circuit-sufficient", "With every other head mean-ablated, the five keep over half of the preference"
)
@names_heads
@on_implicit
def test_circuit_sufficient(model, prompts, evidence):
    evidence.show(necessity(model, prompts, CIRCUIT))
    assert evidence.above(sufficiency(model, prompts, CIRCUIT), 0.5)


@pytest.mark.claim("circuit-minimal", "With every other head mean-ablated, each of the five matters")
@names_heads
@on_implicit
def test_circuit_minimal(model, prompts, evidence):
    assert evidence.above(minimality(model, prompts, CIRCUIT), 0)


def held_out(model, prompts, evidence, published):
    pairs = drop_unpatchable(model, prompts)
    choosing = pairs.halves()[0]
    shortlist = screen(model, choosing).top(SHORTLIST)
    found = discover(patch_heads(model, choosing, shortlist), 5, test_on=pairs)
    common = [head for head in found.parts if head in published.split()]
    evidence.note(
        f"Chosen on half of the verbs and names, by patching each of the {SHORTLIST} heads that a screen put first: "
        f"{', '.join(found.parts)}. The writeup's list, {published}, "
        f"has {len(common)} of them{': ' if common else ''}{', '.join(common)}."
    )
    restored = patch_effect(model, found.held_out, patch(found.parts))
    return evidence.above(restored, 0) & evidence.below(ablation_effect(model, found.held_out, found.parts), 0)


@pytest.mark.claim("held-out-implicit", "With gendered names, the best five heads on some verbs matter on the others")
@on("fresh-implicit")
def test_held_out_implicit(model, prompts, evidence):
    assert held_out(model, prompts, evidence, CIRCUIT)


@pytest.mark.claim("held-out-explicit", "With stated gender, the best five heads on some verbs matter on the others")
@on("fresh-female")
def test_held_out_explicit(model, prompts, evidence):
    assert held_out(model, prompts, evidence, EXPLICIT_HEADS)
