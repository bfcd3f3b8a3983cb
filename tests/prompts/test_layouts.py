"""Rows laid out for other tools. Each here has a data set's fields, with contents of our own."""

import json

import pytest

import circuitcheck as cc
from circuitcheck.cli import main

GAVE = "As Ruth and Omar left the shop, {} gave a pear to"
ASKED = "Question: What colour is snow?\n{}. red\n{}. white\nAnswer:"
LAYOUTS = {
    "BLiMP": (
        {"sentence_good": "Dogs don't sing.", "sentence_bad": "Dogs doesn't sing.", "one_prefix_prefix": "Dogs"}
        | {"one_prefix_word_good": "don't", "one_prefix_word_bad": "doesn't", "UID": "x", "one_prefix_method": True},
        ("Dogs", (" don't",), (" doesn't",), None),
    ),
    "CounterFact": (
        {
            "case_id": 3,
            "requested_rewrite": {"prompt": "The home of {} is", "relation_id": "P1", "subject": "Ada Byron"}
            | {"target_new": {"str": "New York", "id": "Q1"}, "target_true": {"str": "London", "id": "Q2"}},
            "paraphrase_prompts": ["Ada Byron lives in"],
        },
        ("The home of Ada Byron is", (" London",), (" New York",), None),
    ),
    "CounterFact, flattened": (
        {"prompt": "Oslo is in", "target_true": " Norway", "target_false": " Peru", "subject": " Oslo"},
        ("Oslo is in", (" Norway",), (" Peru",), None),
    ),
    "ROME's known facts": (
        {"known_id": 0, "subject": "Oslo", "attribute": "Norway", "template": "{} is in", "prompt": "Oslo is in"},
        ("Oslo is in", (" Norway",), (), None),
    ),
    "MIB ioi": (
        {"prompt": GAVE.format("Ruth"), "choices": ["Omar", "Ruth"], "answerKey": 0, "metadata": {"subject": "Ruth"}}
        | {"abc_counterfactual": {"answerKey": -1, "choices": ["Omar", "Ruth", "Li"], "prompt": GAVE.format("Li")}}
        | {"s2_io_flip_counterfactual": {"answerKey": 1, "choices": ["Omar", "Ruth"], "prompt": GAVE.format("Omar")}},
        (GAVE.format("Ruth"), (" Omar",), (" Ruth",), GAVE.format("Omar")),
    ),
    "MIB multiple choice": (
        {"prompt": ASKED.format("A", "B"), "choices": {"label": ["A", "B"], "text": ["red", "white"]}, "answerKey": 1}
        | {"symbol_counterfactual": {"prompt": ASKED.format(1, 2), "choices": {"label": [1, 2]}, "answerKey": 1}},
        (ASKED.format("A", "B"), (" B",), (" 2",), ASKED.format(1, 2)),
    ),
    "MIB arithmetic": (
        {"prompt": "20+31=", "label": "51", "random_counterfactual": {"label": 45, "prompt": "12+33="}}
        | {"ones_carry_counterfactual": None},
        ("20+31=", ("51",), ("45",), "12+33="),
    ),
    "MIB arithmetic, with no twin": (
        {"prompt": "Q: 20 plus 31? A: ", "label": "51", "random_counterfactual": None},
        ("Q: 20 plus 31? A:", (" 51",), (), None),
    ),
    "EAP-IG facts": (
        {"clean": " Lima, the capital of", "country": "Peru", "country_idx": 1, "corrupted": " Seoul, the capital of"}
        | {"corrupted_country": "South Korea", "corrupted_country_idx": 2},
        (" Lima, the capital of", (" Peru",), (" South Korea",), " Seoul, the capital of"),
    ),
    "EAP-IG hypernyms": (
        {"clean": ", oaks and other", "answers": "['tree', 'trees']", "answers_idx": "[1, 2]"}
        | {"corrupted": ", cod and other", "corrupted_answers": "['fish']"},
        (", oaks and other", (" tree", " trees"), (" fish",), ", cod and other"),
    ),
}


def saved(tmp_path, row):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    return tmp_path / "rows.jsonl"


@pytest.mark.parametrize("name", LAYOUTS)
def test_known_layouts_read_as_they_are(tmp_path, name):
    row, expected = LAYOUTS[name]
    for source in (saved(tmp_path, row), [row]):
        (found,) = cc.load_prompts(source)
        assert (found.text, found.correct, found.incorrect, found.corrupted) == expected


def test_their_roles_and_other_twins_can_be_used(gpt2):
    facts, ioi = (cc.load_prompts([LAYOUTS[name][0]]) for name in ("CounterFact", "MIB ioi"))
    assert cc.trace(gpt2, facts.noised("subject"), "subject[-1] last").shape == (1, 12, 2)
    assert ioi.corrupted_by("abc_counterfactual")[0].corrupted == GAVE.format("Li")
    assert (
        cc.attention(gpt2, ioi, "L9H9", to="indirect_object")[0]
        > cc.attention(gpt2, ioi, "L9H9", to="subject repeat")[0]
    )


def test_a_file_with_our_columns_is_never_rearranged():
    (row,) = cc.load_prompts([{"prompt": "a", "correct": "b", "target_true": "d", "target_false": "e"}])
    assert (row.correct, row["target_true"]) == ((" b",), "d")


NESTED = {"Question": {"Text": "Oslo is in", "about": "Oslo"}, "options": ["Norway", "Peru"], "prompt": "a template"}


def test_columns_maps_names_and_nested_fields(tmp_path):
    columns = {"prompt": "question.text", "correct": "options.0", "incorrect": "options.1", "city": "Question.about"}
    (row,) = cc.load_prompts(saved(tmp_path, NESTED), columns=columns)
    assert (row.text, row.correct, row.incorrect) == ("Oslo is in", (" Norway",), (" Peru",))
    assert (row["city"], row["original_prompt"]) == ("Oslo", "a template")
    (tmp_path / "rows.csv").write_text("My facts\n\nThe Text;Gold\nOslo is in;Norway\n")
    (row,) = cc.load_prompts(tmp_path / "rows.csv", columns={"prompt": "the text", "correct": "gold"})
    assert (row.text, row.correct, row.place[-5:]) == ("Oslo is in", (" Norway",), "row 4")


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (NESTED, {}, r"no 'correct' column \(columns: question.text, question.about, options.*columns=\{'correct': "),
        ({"text": "a", "correct": "b"}, {}, r"no 'prompt' column.*columns=\{'prompt': "),
        (NESTED, {"columns": {"correct": "options.2"}}, "no field 'options.2'"),
        ({"sentence_good": "A.", "sentence_bad": "B."}, {}, "no common prefix"),
        ({"clean": "from 1755 to 17", "corrupted": "from 1701 to 17", "correct_idx": 55}, {}, "may not be a token id"),
    ],
)
def test_what_is_missing_is_named_with_the_way_to_give_it(tmp_path, row, options, message):
    with pytest.raises(cc.PromptError, match=f"rows.jsonl, item 1: .*{message}"):
        cc.load_prompts(saved(tmp_path, row), **options)


def test_the_command_line_maps_columns_and_scores_without_a_foil(tmp_path, tiny_folder, capsys):
    mapped = ["--column", "prompt=question.text", "--column", "correct=options.0"]
    assert main(["prompts", str(saved(tmp_path, NESTED)), *mapped, "--model", str(tiny_folder("gpt2"))]) == 0
    shown = capsys.readouterr().out
    assert "1 of 1 rows have an answer of several tokens" in shown
    assert "log-probability: " in shown
