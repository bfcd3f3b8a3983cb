"""Grids, chance baselines, sufficiency, minimality and held-out discovery."""

from collections import Counter

import numpy as np
import pytest
from helpers import assert_close

import circuitcheck as cc
from circuitcheck.evidence.results import Flip
from circuitcheck.measures.chance import random_head_sets

SPREAD = np.linspace(-0.1, 0.1, 10)


def test_a_grid_passes_only_if_every_cell_does_and_names_the_choice_that_flips_it():
    cells = cc.grid(lambda bos, method: SPREAD + (1 if bos else -1), bos=[True, False], method=["zero", "mean"])
    evidence = cc.Evidence()
    assert evidence.above(cells, -2).verdict == "pass"
    finding = evidence.above(cells, 0)
    assert finding.verdict == "refuted"
    assert finding.checks[0].flips == (Flip(choice="bos", flipped=2, of=2, fails_with=["off"]),)
    assert "2 of 4 method combinations pass. It fails only with no BOS." in repr(finding)


def test_ablation_grid_cells_are_the_plain_measurements(tiny, mixed):
    cells, bare = cc.ablation_grid(tiny, mixed, "L1H1"), mixed.with_bos(False)
    assert len({tuple(cell) for cell in cells.cells.values()}) == 12
    expected = cc.prob_diff(tiny, bare, cc.ablate("L1H1", "mean")) - cc.prob_diff(tiny, bare)
    assert np.array_equal(cells.cells[False, "mean", "probability"], expected)


def test_patching_grid_crosses_corruptions_and_directions(tiny, mixed):
    prompts = cc.load_prompts(
        {
            "prompt": r.text,
            "corrupted": r.corrupted,
            "correct": "he",
            "incorrect": "she",
            "dog": r.text.replace(" Ann", " dog"),
        }
        for r in mixed
    )
    cells = cc.patching_grid(tiny, prompts, "L0H1 L1H1", ["dog"])["L1H1"].cells
    other = cc.drop_unpatchable(tiny, prompts.corrupted_by("dog"))
    assert (len(cells), other.dropped) == (16, 2)
    assert_close(
        cells[True, "dog", "corrupt", "logit"], cc.patch_effect(tiny, other, cc.patch("L1H1", "corrupt")), 1e-5
    )


def test_random_sets_are_seeded_distinct_and_matched():
    heads = cc.parse_parts("L7H1 L4H11 L9H5 L7H3 L8H3")
    sets = random_head_sets(heads, 12, 199, seed=0)
    assert sets == random_head_sets(heads, 12, 199, seed=0) != random_head_sets(heads, 12, 199, seed=1)
    assert len({frozenset(each) for each in [*sets, heads]}) == 200
    assert all(Counter(head.layer for head in set(each)) == {4: 1, 7: 2, 8: 1, 9: 1} for each in sets)
    with pytest.raises(cc.CircuitcheckError, match="only 11 other sets"):
        random_head_sets(heads[:1], 12, 199, seed=0)


def test_the_null_is_each_random_sets_own_ablation(tiny, mixed):
    heads = cc.parse_parts("L0H0 L0H1 L1H2 L2H3")
    result = cc.chance(tiny, mixed, heads, sets=60)
    assert_close(
        result.null, [-cc.ablation_effect(tiny, mixed, each).mean() for each in random_head_sets(heads, 4, 60, 0)], 1e-5
    )
    assert_close(result.drop, -cc.ablation_effect(tiny, mixed, heads), 1e-5)
    (check,) = cc.Evidence().beats_chance(result).checks
    assert check.p == ((result.null >= result.drop.mean()).sum() + 1) / 61


def test_no_rivals_give_an_empty_null(tiny, mixed):
    assert not len(cc.chance(tiny, mixed, "L0H0", sets=0).null)


def test_random_sets_act_at_the_circuits_roles(tiny, mixed):
    circuit = cc.Circuit({"object": "L1H2", "subject": "L0H0"})
    sets = random_head_sets(circuit.parts, 4, 15, 0)
    expected = [-cc.ablation_effect(tiny, mixed, {"subject": first, "object": second}).mean() for first, second in sets]
    assert_close(cc.chance(tiny, mixed, circuit, sets=15).null, expected, 1e-5)


def test_restoring_every_head_closes_the_gap(tiny, mixed):
    every = [f"L{layer}H{head}" for layer in range(3) for head in range(4)]
    # All that the last token learns of the names comes through attention.
    assert cc.interval(cc.restored_share(tiny, mixed.take(range(2, 10, 2)), every)).estimate == pytest.approx(
        1, abs=1e-3
    )


def test_discovery_never_sees_the_clusters_it_is_tested_on():
    rows = [{"prompt": f"p{i}", "correct": "a", "incorrect": "b", "cluster": i // 3, "kind": i < 12} for i in range(36)]
    prompts = cc.load_prompts(rows, breakdown="kind")
    first, second = prompts.halves()
    assert set(first.clusters).isdisjoint(second.clusters)
    assert Counter(first.column("kind")) == Counter(second.column("kind")) == {"True": 6, "False": 12}
    values = np.array([[1, 0] if text in first.texts else [0, 100] for text in prompts.texts], float)
    found = cc.discover(cc.Measurement(values, prompts, names=("L0H0", "L0H1")), 1)
    assert (found.parts, found.held_out.texts) == (["L0H0"], second.texts)


def test_random_networks_differ_and_become_the_clusters(tiny, tiny_folder, mixed):
    values = cc.untrained_logit_diff(tiny, mixed, networks=5)
    assert cc.interval(values).units == 5
    again = cc.load_model(tiny_folder("gpt2"), device="cpu")  # With nothing stored.
    assert np.array_equal(values, cc.untrained_logit_diff(again, mixed, networks=5))
    assert not np.isclose(values, cc.untrained_logit_diff(tiny, mixed, networks=5, seed=1)).any()


def test_measurements_display_with_their_text_escaped(tiny):
    prompts = cc.load_prompts([{"prompt": "<script>x", "correct": "he", "incorrect": "she"}], name="<b>")
    for shown in (prompts, cc.logit_diff(tiny, prompts), cc.head_attribution(tiny, prompts)):
        assert "&lt;script&gt;" in shown._repr_html_()
        assert "<b>" not in shown._repr_html_()
    assert list(cc.head_attribution(tiny, prompts).to_frame())[2:5] == ["incorrect", "L0H0", "L0H1"]
    assert repr(cc.interval(np.arange(20) < 5)) == "+0.25 [+0.08657, +0.491] (95% interval, n = 20)"


def test_where_tells_repeats_of_a_prompt_apart():
    rows = [{"prompt": "The cat", "correct": verb, "incorrect": "x", "verb": verb} for verb in ("is", "has")]
    assert list(cc.Measurement(np.array([1.0, 2.0]), cc.load_prompts(rows)).where(verb="has")) == [2.0]
