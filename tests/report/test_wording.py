"""What the sentences say."""

import re
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_reports import FLAT, UP, measured

import circuitcheck as cc
from circuitcheck.evidence.choices import failing_boxes
from circuitcheck.evidence.results import Cell
from circuitcheck.report.glossary import terms_in

CHOICES = {"bos": [True, False], "method": ["zero", "mean", "resample"], "corruption": ["corrupted", "other"]}


@pytest.mark.parametrize(
    ("fails", "said"),
    [
        (lambda bos, method, corruption: not bos, "with no BOS."),
        (
            lambda bos, method, corruption: not bos and method != "resample",
            "with no BOS and zero ablation or mean ablation together.",
        ),
        (
            lambda bos, method, corruption: (bos, method, corruption) == (True, "mean", "corrupted"),
            "with BOS, mean ablation and the usual twins together.",
        ),
        (lambda bos, method, corruption: not bos or method == "zero", "with zero ablation; or with no BOS."),
    ],
)
def test_one_sentence_names_just_the_methods_that_fail(fails, said):
    text = repr(cc.Evidence().above(cc.grid(lambda **chosen: FLAT if fails(**chosen) else UP, **CHOICES)))
    assert f"It fails only {said}" in text
    assert text.count("fails") == 1


@given(st.sets(st.integers(0, 11), min_size=1, max_size=11))
def test_the_methods_named_are_exactly_those_that_fail(failing):
    combinations = [dict(zip("xyz", each, strict=True)) for each in product("ab", "abc", "ab")]
    cells = [
        Cell(label="", estimate=0, n=1, bar=(0, None), choices=each, verdict="refuted" if at in failing else "pass")
        for at, each in enumerate(combinations)
    ]
    if (boxes := failing_boxes(cells)) is None:
        assert len(failing) > 3
    else:
        inside = [any(all(each[name] in box[name] for name in box) for box in boxes) for each in combinations]
        assert set(np.flatnonzero(inside)) == failing


@pytest.mark.parametrize(
    ("values", "said"),
    [
        (measured(UP), r"\+1\.500 \[.*\] logits \("),
        (measured(UP / 100, unit="probability"), r"\+0\.015 \[.*\] probability \("),
        (np.zeros(20, bool), r" 0\.0% \[0\.0%, 16\.8%\] \(.* above 20%"),
        (
            cc.difference(measured(UP > 1.2, unit="rate"), measured(UP > 1.5, unit="rate")),
            r"\+30\.0% \[.*\] difference",
        ),
        ((measured(UP) > 1.2) - (measured(UP) > 1.5), r"\+30\.0% \[.*\] difference"),
        (measured(UP) - measured(UP / 2) > 0.75, r" 50\.0% \[[^+]*\] \("),
        (1 - (measured(UP) > 1.5), r" 50\.0% \[[^+]*\] \("),
        (100 * measured(UP > 1.5, unit="rate"), r"\+50\.000 \[[^%]*\] .* above 0\.2"),
    ],
)
def test_a_number_comes_with_its_unit(values, said):
    assert re.search(said, repr(cc.Evidence().above(values, 0.2)))


def test_a_word_is_explained_only_where_it_is_used():
    own = {"fresh": "New prompts.", "fresh-64": "Some of them.", "DLA": "Ours."}
    assert terms_in("DLA on fresh-64", own) == {"fresh-64": "Some of them.", "DLA": "Ours."}
    assert list(terms_in("what the prompts share after patching", own)) == ["patching"]
