"""What replaces a part, circuits at roles, and sums of interventions, against plain hooks."""

from itertools import permutations

import numpy as np
import pytest
from helpers import assert_close, tiny_model, tiny_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from oracle import name, setting

import circuitcheck as cc
from circuitcheck.core.parts import Part
from circuitcheck.engine.jobs import Member
from circuitcheck.engine.means import pool_means
from circuitcheck.engine.run import Workspace
from circuitcheck.engine.store import Kept

HEADS = [(layer, "z", head) for layer in range(3) for head in range(4)]
MLPS = [(layer, "mlp", 0) for layer in range(3)]
FOILS = {"he": "she", "she": "he"} | dict.fromkeys(["Ann", "Tom", "dog", "home", "old"], "so")
PARTS = "L0H1 L1MLP L2H2 L2N5"


def table(*texts, answers=None):
    rows = zip(texts, answers or ["he"] * len(texts), strict=True)
    return cc.load_prompts({"prompt": t, "correct": a, "incorrect": FOILS[a]} for t, a in rows)


def mean_of(oracle, texts, weights=None, source=lambda values: values):
    caches = [oracle.cache(text) for text in texts]
    weights = np.array(weights or [1] * len(texts)) / sum(weights or [1] * len(texts))
    return lambda hook: sum(float(w) * source(cache[hook][0]) for w, cache in zip(weights, caches, strict=True))


def ablated(oracle, row, value, parts=PARTS, positions=slice(None)):
    return oracle.logit_diff(row, setting(cc.parse_parts(parts), value, positions))


@pytest.fixture(scope="module")
def paired():
    """Two frames. No twin is itself a prompt."""
    frames = ["{} saw {} because", "Then {} met {} at home"]
    pairs = [("Ann", "Tom", "left"), ("Tom", "Ann", "and"), ("Ann", "dog", "old")]
    return cc.load_prompts(
        {
            "prompt": frame.format(a, b),
            "corrupted": frame.format(a, other),
            "other": frame.format(a, "so"),
            "correct": "he",
            "incorrect": "she",
            "subject": a,
            "object": b,
        }
        for frame in frames
        for a, b, other in pairs
    )


def frame_of(prompts, row):
    return [other for other in prompts if other.text.split()[-1] == row.text.split()[-1]]


@pytest.mark.parametrize("at", [None, "object"])
def test_a_mean_is_per_position_over_the_twins_that_line_up(pair, paired, at):
    model, oracle = pair
    expected = [
        ablated(
            oracle,
            row,
            mean_of(oracle, [other.corrupted for other in frame_of(paired, row)]),
            positions=oracle.position(row, at) if at else slice(None),
        )
        for row in paired
    ]
    found = cc.logit_diff(model, paired, cc.ablate(PARTS, "mean", at=at))
    assert_close(found, expected)
    assert found.origin.methods[0].startswith("Mean ablation from the corrupted twins")


def test_a_reference_is_a_column_or_other_prompts(tiny, tiny_oracle, paired):
    expected = [
        ablated(tiny_oracle, r, mean_of(tiny_oracle, [o["other"] for o in frame_of(paired, r)])) for r in paired
    ]
    for reference in ("other", table(*paired.column("other"))):
        assert_close(cc.logit_diff(tiny, paired, cc.ablate(PARTS, "mean", reference=reference)), expected)
    own = [ablated(tiny_oracle, row, mean_of(tiny_oracle, [row["other"]])) for row in paired]
    assert_close(cc.logit_diff(tiny, paired, cc.ablate(PARTS, "corrupt", reference="other")), own)


def test_without_twins_each_answer_has_the_same_weight(tiny, tiny_oracle):
    prompts = table("Ann saw Tom", "Ann met Tom", "Ann saw dog", "Tom saw Ann", answers=["he", "he", "he", "she"])
    mean = mean_of(tiny_oracle, prompts.texts, [1, 1, 1, 3])
    assert_close(
        cc.logit_diff(tiny, prompts, cc.ablate(PARTS, "mean")), [ablated(tiny_oracle, r, mean) for r in prompts]
    )


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_a_reference_that_carries_the_answer_is_refused(tiny, method):
    prompts = table("Ann saw Tom", "Ann met Tom", "Ann saw dog")
    for reference in (None, prompts):
        with pytest.raises(cc.PromptError, match=r"every prompt has the same answer.*Add a 'corrupted' column"):
            cc.sufficiency(tiny, prompts, "L0H0", method, reference=reference)
    assert np.isfinite(cc.interval(cc.sufficiency(tiny, prompts, "L0H0", "zero")).estimate)


def test_a_prompts_answer_must_be_offset_by_its_foil_or_be_one_of_many(tiny):
    texts = ["Ann saw", "Tom saw", "Ann met Tom", "Tom met Ann", "Ann saw dog"]
    many = table(*texts, answers=["Ann", "Tom", "dog", "home", "old"])
    assert "For 5 of 5 prompts none does" in cc.logit_diff(tiny, many, cc.ablate("L0H0", "mean")).method
    with pytest.raises(cc.PromptError, match="item 1: every prompt has one of a few answers, none of them its foil"):
        cc.logit_diff(tiny, many.take([0, 1]), cc.ablate("L0H0", "mean"))


def test_a_prompt_that_lines_up_with_none_is_not_its_own_mean(pair):
    model, oracle = pair
    prompts = table("Ann saw Tom", "Then Tom met Ann at home", answers=["he", "she"])

    def from_the_end(length):
        return lambda values: values[[0, *([1] * length + list(range(1, len(values))))[-length:]]]

    means = [mean_of(oracle, prompts.texts, source=from_the_end(len(oracle.ids(text)))) for text in prompts.texts]
    found = cc.logit_diff(model, prompts, cc.ablate(PARTS, "mean"))
    assert_close(found, [ablated(oracle, row, mean) for row, mean in zip(prompts, means, strict=True)])
    assert "For 2 of 2 prompts none does" in found.origin.methods[0]
    donors = [
        mean_of(oracle, [other], source=from_the_end(len(oracle.ids(text))))
        for text, other in permutations(prompts.texts)
    ]
    expected = [ablated(oracle, row, donor) for row, donor in zip(prompts, donors, strict=True)]
    assert_close(cc.logit_diff(model, prompts, cc.ablate(PARTS, "resample")), expected)


def test_prompts_that_do_not_line_up_meet_at_the_role(tiny, tiny_oracle):
    rows = [("Then Ann saw Tom at home", "he", "Ann"), ("Then the old dog met Tom", "she", "dog")]
    prompts = cc.load_prompts({"prompt": t, "correct": a, "incorrect": FOILS[a], "who": who} for t, a, who in rows)
    places = [tiny_oracle.position(row, "who") for row in prompts]
    caches = [tiny_oracle.cache(row.text) for row in prompts]

    def mean(hook):
        return (caches[0][hook][0, places[0]] + caches[1][hook][0, places[1]]) / 2

    expected = [ablated(tiny_oracle, row, mean, positions=at) for row, at in zip(prompts, places, strict=True)]
    assert_close(cc.logit_diff(tiny, prompts, cc.ablate(PARTS, "mean", at="who")), expected)


def test_where_length_gives_the_answer_away_other_lengths_are_used(tiny):
    prompts = table("Ann saw", "Ann met", "Then Tom saw", "Then Tom met", answers=["he", "he", "she", "she"])
    assert "For 4 of 4 prompts" in cc.logit_diff(tiny, prompts, cc.ablate("L0H0", "mean")).origin.methods[0]


def test_a_donor_is_a_twin_that_lines_up_and_the_seed_chooses_it(tiny, tiny_oracle, paired):
    options = np.array(
        [[ablated(tiny_oracle, r, mean_of(tiny_oracle, [o.corrupted])) for o in frame_of(paired, r)] for r in paired]
    )
    found = np.array([cc.logit_diff(tiny, paired, cc.ablate(PARTS, "resample", seed=seed)) for seed in range(30)])
    misses = abs(found[:, :, None] - options)
    assert misses.min(2).max() < 2e-4
    assert all(len(set(chosen)) == 3 for chosen in misses.argmin(2).T)


def alone(oracle, row, kept, value, removed):
    """`kept` maps a part to its role, or to None for everywhere."""
    everywhere = np.arange(len(oracle.ids(row.text)) + 1)
    hooks = setting([part for part in removed if part not in kept], value)
    for part, role in kept.items():
        if role:
            hooks += setting([part], value, np.delete(everywhere, -1 if role == "last" else oracle.position(row, role)))
    return oracle.logit_diff(row, hooks)


@pytest.mark.parametrize("method", ["zero", "mean", "corrupt"])
@pytest.mark.parametrize("with_mlp", [False, True])
def test_circuits_at_roles(pair, paired, method, with_mlp):
    model, oracle = pair
    circuit = cc.Circuit({"last": "2.1 1.0", "object": "a0.h2" + " m0" * with_mlp, None: [(1, 3)]})
    kept = {(2, "z", 1): "last", (1, "z", 0): "last", (0, "z", 2): "object", (1, "z", 3): None}
    kept |= {(0, "mlp", 0): "object"} if with_mlp else {}
    removed = HEADS + MLPS * with_mlp
    twins = {"mean": lambda row: frame_of(paired, row), "corrupt": lambda row: [row]}
    values = [
        mean_of(oracle, [o.corrupted for o in twins[method](r)]) if method in twins else lambda _: 0 for r in paired
    ]

    def run(kept):
        return np.array([alone(oracle, row, kept, value, removed) for row, value in zip(paired, values, strict=True)])

    def without(row, value):
        at = {"last": -1, "object": oracle.position(row, "object"), None: slice(None)}
        return oracle.logit_diff(
            row, [hook for part, role in kept.items() for hook in setting([part], value, at[role])]
        )

    intact, whole, empty = np.array([oracle.logit_diff(row) for row in paired]), run(kept), run({})
    assert_close(cc.logit_diff(model, paired, cc.only(circuit, method)), whole)
    for question, top in [
        (cc.sufficiency, whole - empty),
        (cc.necessity, intact - list(map(without, paired, values, strict=True))),
    ]:
        share = cc.interval(question(model, paired, circuit, method)).estimate
        assert share == pytest.approx(top.mean() / (intact - empty).mean(), rel=2e-3, abs=1e-3)
    losses = cc.minimality(model, paired, circuit, method)
    for part in [(2, "z", 1), list(kept)[-1]]:
        rest = {other: role for other, role in kept.items() if other != part}
        assert_close(losses[str(Part(*part))], whole - run(rest))


@pytest.mark.parametrize("method", ["zero", "mean", "resample", "corrupt"])
def test_all_heads_are_sufficient_and_necessary_by_any_metric(tiny, paired, method):
    every = [(layer, head) for layer, _, head in HEADS]
    for question in (cc.sufficiency, cc.necessity):
        assert cc.interval(question(tiny, paired, every, method, metric="probability")).estimate == pytest.approx(
            1, 1e-3
        )


def halve(activation, hook):
    return activation / 2


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("with_hook", [False, True])
def test_interventions_add_up_in_order(pair, paired, order, with_hook):
    model, oracle = pair

    def hooks(row):
        mean = mean_of(oracle, [other.corrupted for other in frame_of(paired, row)])
        return [
            setting([(0, "z", 1), (1, "neuron", 3)], lambda _: 0, -1),
            setting([(0, "z", 1), (1, "mlp", 0)], mean),
            setting(
                [(2, "z", 0), (1, "q", 1)],
                mean_of(oracle, [row.corrupted]),
                slice(oracle.position(row, "object"), None),
            ),
            [(name("z", 0), halve)] * with_hook,
        ][::order]

    steps = [
        cc.ablate("L0H1 L1N3", at="last"),
        cc.ablate("L0H1 L1MLP", "mean"),
        cc.patch("L2H0 L1H1.q", "corrupt", at="object object+1 last"),
        *[cc.hook(name("z", 0), halve)] * with_hook,
    ][::order]
    expected = [oracle.logit_diff(row, [hook for some in hooks(row) for hook in some]) for row in paired]
    assert_close(cc.logit_diff(model, paired, sum(steps[1:], steps[0])), expected)


@pytest.mark.parametrize("other", [cc.ablate("L2H1"), cc.hook(name("z", 2), halve)], ids=str)
def test_what_is_added_to_a_patch_acts_in_both_runs(tiny, tiny_oracle, paired, other):
    both = setting([(2, "z", 1)], lambda _: 0) if other.edits else [(name("z", 2), halve)]
    expected = [
        tiny_oracle.logit_diff(row, setting([(0, "z", 1)], mean_of(tiny_oracle, [row.text])) + both, corrupted=True)
        - tiny_oracle.logit_diff(row, both, corrupted=True)
        for row in paired
    ]
    assert_close(cc.patch_effect(tiny, paired, cc.patch("L0H1") + other), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cc.patch("L0H0") + cc.patch("L1H0", "corrupt"), "do not combine"),
        (lambda: cc.patch("L0H0", to="logits") + cc.ablate("L1H0"), "cannot be combined"),
        (lambda: cc.ablate("L0H0") + "L1H0", "expected ablate"),
        (lambda: cc.only("L0H0 L1N3"), "L1N3 is neither"),
        (lambda: cc.ablate(cc.Circuit("L0H0"), at="last"), "states its own roles"),
        (lambda: cc.ablate("L0H0", at=2), "expected roles"),
        (lambda: cc.Circuit("L0H0").without("L0H1"), "not in the circuit"),
        (lambda: cc.parse_parts([9.10]), "in quotes"),
    ],
)
def test_what_has_no_meaning_is_refused(build, message):
    with pytest.raises(cc.CircuitcheckError, match=message):
        build()


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=5, unique=True))
def test_heads_as_papers_write_them(heads):
    spellings = [" ".join(form.format(*head) for head in heads) for form in ("{}.{}", "a{}.h{}", "A{}.{},", "({}, {})")]
    for names in [heads, np.array(heads).tolist(), str(heads), *spellings]:
        assert [(part.layer, part.unit) for part in cc.parse_parts(names)] == heads
    assert cc.parse_parts(heads[0]) == cc.parse_parts(heads[:1])
    assert cc.parse_parts("m5 MLP6 a8.h6<v> 9.9.q") == cc.parse_parts("L5MLP L6MLP L8H6.v L9H9.q")


def test_a_role_that_has_shifted_in_the_twin_is_refused(gpt2):
    pairs = [
        ("Mary Ann saw Tom", "Tom saw Mary Ann"),
        ("Ann saw Tom", "Tom met Ann"),
        ("So Ann saw Tom", "So Tom saw Ann"),
    ]
    prompts = cc.load_prompts(
        {"prompt": f"{a} because", "corrupted": f"{b} because", "correct": "he", "incorrect": "she", "verb": "saw"}
        for a, b in pairs
    )
    for measure in (
        lambda: cc.patch_heads(gpt2, prompts, "L0H0", at="verb"),
        lambda: cc.sufficiency(gpt2, prompts, {"verb+1": "L0H0"}, "corrupt"),
    ):
        with pytest.raises(cc.PromptError, match=r"item 1: the words around 'verb.*cannot be found.*drop_unpatchable"):
            measure()
    assert len(cc.patch_heads(gpt2, prompts, "L11H0", at="last")) == 3
    assert cc.drop_unpatchable(gpt2, prompts, at="verb").texts == prompts.texts[1:]


def test_a_mean_is_summed_in_float32():
    """Values near float16's largest, 65,504, whose sum is far past it."""
    own = tiny_model("llama", mlp_bias=True)
    own.model.layers[2].mlp.down_proj.bias.data[:] = 9000
    half = cc.load_model(own, tokenizer=tiny_tokenizer(), precision="float16")
    pool = tuple(Member((0, token), (0, 1), 1 / 40) for token in range(40))
    means = pool_means(Workspace(half._runs.packed, 64), {"all": pool}, {("mlp", 2)}, Kept(0))
    assert means.tables["mlp", 2].float().numpy() == pytest.approx(9000, abs=16)
