"""Larger models."""

import numpy as np
import pytest

from circuitcheck import (
    discover,
    head_map,
    interval_chart,
    logit_diff,
    parse_parts,
    patch_heads,
    ratio,
    restored_share,
    screen,
)
from fixtures.prompt_sets import prompt_set
from fixtures.study import CIRCUIT, names_heads, on

pytestmark = [
    pytest.mark.followups,
    names_heads,
    on("fresh-implicit"),
    pytest.mark.parametrize("larger_model", ["medium", "large"], indirect=True),
]


def depths(heads, n_layers):
    return np.array([(head.layer + 0.5) / n_layers for head in parse_parts(heads)])


def sparse_set(model, prompts):
    """The same share of all heads as five are of GPT-2 Small's 144."""
    estimates = screen(model, prompts.halves()[0])
    return estimates, discover(estimates, round(5 / 144 * model.n_layers * model.n_heads), test_on=prompts)


@pytest.mark.claim("followup-scale", "Larger GPT-2 models prefer the right pronoun too")
def test_behaviour(larger_model, prompts, evidence):
    both = (prompts, prompt_set("fresh-female"))
    assert evidence.above({f"{larger_model.name}, {some.name}": logit_diff(larger_model, some) for some in both}, 0)


@pytest.mark.claim("followup-scale-sparse", "As small a share of their heads restores over half of the effect")
def test_sparse_set(larger_model, prompts, evidence):
    estimates, found = sparse_set(larger_model, prompts)
    evidence.figure(
        head_map(f"{larger_model.name}: the screen, with the chosen heads outlined", estimates, found.parts)
    )
    share = restored_share(larger_model, found.held_out, found.parts)
    assert evidence.above(share, 0.5, label=f"{larger_model.name}: share restored by {len(found.parts)} heads")


@pytest.mark.claim("followup-scale-depth", "Those heads sit at the five heads' relative depth, within 0.15")
def test_depth(larger_model, prompts, evidence):
    _, found = sparse_set(larger_model, prompts)
    exact = patch_heads(larger_model, found.held_out, found.parts)
    evidence.figure(interval_chart(f"{larger_model.name}: each head patched exactly, on held-out verbs", exact.each()))
    weighted = (exact @ depths(found.parts, larger_model.n_layers)).labelled("effect × depth")
    depth = ratio(weighted, exact.sum("part"))
    label = f"{larger_model.name}: depth weighted by effect (0 is the input, 1 the output)"
    assert evidence.within(depth, 0.15, of=depths(CIRCUIT, 12).mean(), label=label)
