"""Templates with word lists."""

import json
from collections import Counter
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import circuitcheck as cc


@pytest.fixture(scope="module")
def expand(tmp_path_factory):
    path = tmp_path_factory.mktemp("templates") / "mine.toml"

    def expand(lists, prompt, more=""):
        path.write_text(f'{lists}\n[[templates]]\n{more}\nprompt = "{prompt}"\ncorrect = "a"\nincorrect = "b"\n')
        return cc.load_prompts(path).texts

    return expand


WORDS = st.lists(st.text("ab{}.\\ ", min_size=1, max_size=5), min_size=1, max_size=5, unique=True)


@given(WORDS, WORDS)
def test_crossing_gives_every_combination_and_words_stay_text(expand, xs, ys):
    texts = expand(f"[cross]\nx = {json.dumps(xs)}\ny = {json.dumps(ys)}", "{x}-{{{y}}}!")
    assert texts == [f"{x}-{{{y}}}!" for x, y in product(xs, ys)]


@given(st.integers(2, 9), st.integers(1, 30), st.integers(0, 99))
def test_draws_are_seeded_even_and_differ_within_a_prompt(expand, size, count, seed):
    words = list(range(size))
    lists = f"seed = {seed}\n[cross]\ni = {list(range(count))}\n[draw]\nx = {words}\ny = {words}"
    pairs = [text.split() for text in expand(lists, "{x} {y}")]
    assert pairs == [text.split() for text in expand(lists, "{x} {y}")]
    assert all(x != y for x, y in pairs)
    uses = Counter(x for x, _ in pairs)
    assert max(uses.values()) - min(uses[str(word)] for word in words) <= 1


def test_fields_nested_slots_and_filters(expand):
    lists = '[cross]\nn = [{one = "cat", many = "cats"}]\nform = ["one", "many"]'
    assert expand(lists, "The {n.{form}}") == ["The cat", "The cats"]
    assert expand(lists, "The {n.{form}}", 'only = {form = "many"}') == ["The cats"]


@pytest.mark.parametrize(
    ("lists", "prompt", "message"),
    [
        ('[cross]\nx = ["a"]', "{y}", r"template 1: nothing fills \{y\}"),
        ('[cross]\nx = ["a"]', "{x.__class__}", "nothing fills"),
        ("[cross]\nx = []", "a", "at least one word"),
        ('[cross]\nx = "../secret.txt"', "{x}", "outside the template's folder"),
        ('[draw]\nx = ["a"]\ny = ["a"]', "{x}", "too few words"),
        ("[lists]", "a", "unknown section 'lists'"),
        ("[cross]\n" + "".join(f"{name} = {list(range(100))}\n" for name in "abcde"), "a", "10,000,000,000 rows"),
        ('[columns]\nc0 = "ab"\n' + "".join(f'c{i + 1} = "{{c{i}}}{{c{i}}}"\n' for i in range(60)), "a", "grows past"),
        (f"[cross]\nx = {list(range(999))}\ny = {list(range(999))}", "long " * 999, "expands to more than 200 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_templates(expand, lists, prompt, message):
    with pytest.raises(cc.PromptError, match=f"mine.toml.*{message}"):
        expand(lists, prompt)
