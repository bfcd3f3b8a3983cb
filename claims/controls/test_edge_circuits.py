"""Circuits of edges, where the answers are known: EAP-IG finds the one for indirect objects (Hanna et al. 2024)."""

import pytest

from circuitcheck import (
    chance,
    curve_chart,
    faithfulness_curve,
    minimality,
    necessity,
    overlap,
    score_edges,
    sufficiency,
)
from circuitcheck.core.random_circuits import random_circuits
from fixtures.prompt_sets import prompt_set
from fixtures.study import names_heads

pytestmark = [names_heads, pytest.mark.question("generalises")]
SIZE = 500


@pytest.fixture(scope="module")
def held_out():
    return prompt_set("ioi").halves()[1].named("ioi, held-out half")


@pytest.fixture
def rankings(model):
    """By EAP-IG, and at random."""
    scores = score_edges(model, prompt_set("ioi").halves()[0])
    return scores, scores.shuffled()


def connected(model, seed):
    """Scattered edges may hold no path to the logits, and then keep exactly nothing, so that no test could pass."""
    return model.graph.edges(random_circuits(model.graph, SIZE, 1, seed)[0])


@pytest.mark.claim("control-edges", "The best 500 edges are sufficient and necessary; 500 random ones are neither")
def test_sufficient_and_necessary(model, rankings, held_out, evidence):
    real, scattered = (scores.top(SIZE) for scores in rankings)
    for question, other in [(sufficiency, connected(model, seed=0)), (necessity, scattered)]:
        ours, theirs = (question(model, held_out, each, "corrupt") for each in (real, other))
        assert evidence.above(ours, 0.5) & evidence.not_above(theirs, 0.5)


@pytest.mark.claim("control-edges-minimal", "They need L9H9's edge to the logits, and not that of L10H7")
def test_minimal(model, rankings, held_out, evidence):
    edges = ["L9H9->logits", "L10H7->logits"]
    circuit = [*rankings[0].top(SIZE).edges, *edges]
    mover, negative = minimality(model, held_out, circuit, "corrupt", parts=edges).values()
    assert evidence.above(mover, 0, label=edges[0]) & evidence.not_above(negative, 0, label=edges[1])


@pytest.mark.claim("control-edges-chance", "They beat random connected circuits; another random one does not")
def test_against_chance(model, rankings, held_out, evidence):
    circuits = (rankings[0].top(SIZE), connected(model, seed=1))  # Seed 0 draws the rivals.
    real, other = (chance(model, held_out.sample(16), circuit, "corrupt", sets=39) for circuit in circuits)
    assert evidence.beats_chance(real) & evidence.rejects(evidence.beats_chance(other))


@pytest.mark.claim(
    "control-edges-curve", "EAP-IG's CPR is above 0.75 and its CMD below 0.25; a random ranking's are not"
)
def test_areas(model, rankings, held_out, evidence):
    real, other = (faithfulness_curve(model, held_out, scores) for scores in rankings)
    evidence.figure(curve_chart("Share of the preference kept", {"EAP-IG": real, "at random": other}))
    assert evidence.above(real.cpr, 0.75) & evidence.not_above(other.cpr, 0.75)
    assert evidence.below(real.cmd, 0.25) & evidence.rejects(evidence.below(other.cmd, 0.25))


@pytest.mark.claim(
    "control-edges-overlap", "The circuit found on other prompts shares their edges; a random one does not"
)
def test_overlap(model, rankings, held_out, evidence):
    ours, other, again = (scores.top(SIZE) for scores in (*rankings, score_edges(model, held_out)))
    assert evidence.beats_chance(overlap(ours, again)) & evidence.rejects(evidence.beats_chance(overlap(ours, other)))
