"""The residual stream as a part, traces, noise, the logit lens and attention patterns, against plain hooks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import assert_close
from hypothesis import assume, given
from hypothesis import strategies as st
from plain import Plain

import circuitcheck as cc
from circuitcheck.prompts.noise import noise_of
from circuitcheck.prompts.twins import matches, pair_problems, required_twins

ANSWERS = {"correct": "she", "incorrect": "he"}


@pytest.fixture(scope="module")
def some(mixed):
    return mixed.take([4, 9])


@pytest.fixture(scope="module")
def uneven():
    """The twins are longer and shorter, and in the last the words have shifted."""
    rows = [
        ("Then Ann saw Tom because", "Then the old dog saw Tom because", "Ann", "Tom"),
        ("Then the old dog saw Ann because", "Then Tom saw Ann because", "the old dog", "Ann"),
        ("Then the dog saw Tom because", "Then Tom saw the dog because", "the dog", "Tom"),
    ]
    names = ("prompt", "corrupted", "subject", "object")
    return cc.load_prompts(dict(zip(names, row, strict=True), verb="saw", **ANSWERS) for row in rows)


def copying(plain, kind, layer, source, position, at):
    """A hook that puts one position of the source text's activation at `at`."""

    def change(x):
        x[at] = value
        return x

    value = plain.read(source, kind, layer)[position]
    return plain.on(kind, layer, change)


@pytest.mark.parametrize(("site", "kind"), [("resid", "resid"), ("attention", "z"), ("mlp", "mlp")])
def test_a_trace(both, some, site, kind):
    model, plain = both

    def effect(row, layer, at):
        hooks = [copying(plain, kind, layer, row.text, at, at)]
        return plain.logit_diff(row, hooks, corrupted=True) - plain.logit_diff(row, corrupted=True)

    traced = cc.trace(model, some, "subject object+1 last", site)
    places = [(plain.position(row, "subject"), plain.position(row, "object") + 1, -1) for row in some]
    expected = [
        [[effect(row, layer, at) for at in own] for layer in range(3)] for row, own in zip(some, places, strict=True)
    ]
    assert_close(traced[:, :3], expected)
    assert (traced.axes["layer"], traced.axes["role"]) == (
        tuple(range(model.n_layers)),
        ("subject", "object+1", "last"),
    )
    cell = traced.names[4]
    assert_close(cc.patch_effect(model, some, cc.patch(cell)), traced[cell], 1e-5)


def test_twins_of_another_length_are_patched_at_their_own_roles(both, uneven):
    model, plain = both

    def ends(text):
        """The subject's last token, the verb, the object's last token and the last token."""
        verb = len(plain.ids(text.partition(" saw")[0])) + 1
        return verb - 1, verb, -2, -1

    def effect(row, here, there, direction):
        if direction == "restore":
            hooks = [copying(plain, "resid", 1, row.text, here, there)]
            return plain.logit_diff(row, hooks, corrupted=True) - plain.logit_diff(row, corrupted=True)
        return plain.logit_diff(row) - plain.logit_diff(row, [copying(plain, "resid", 1, row.corrupted, there, here)])

    for direction in ("restore", "corrupt"):
        expected = [
            [effect(row, *at, direction) for at in zip(ends(row.text), ends(row.corrupted), strict=True)]
            for row in uneven
        ]
        assert_close(cc.trace(model, uneven, "subject[-1] verb object[-1] last", direction=direction)[:, 1], expected)


def test_the_screen_follows_a_role_into_the_twin(tiny, uneven):
    small = cc.screen(tiny, uneven, "neurons", at="verb")["L1N5"]
    np.testing.assert_allclose(small, cc.patch_effect(tiny, uneven, cc.patch("L1N5", at="verb")), rtol=0.2)


def test_a_pair_is_dropped_only_when_the_claim_says_so(tiny, uneven):
    for at, message in [
        (None, "has 6 tokens and its corrupted form 8"),
        ("subject", r"1 tokens.*3 in.*'subject\[-1\]'"),
    ]:
        with pytest.raises(cc.PromptError, match=f"item 1: .*{message}.*drop_unpatchable"):
            cc.patch_effect(tiny, uneven, cc.patch("L1RESID", at=at))
    kept = cc.drop_unpatchable(tiny, uneven, at="object")
    assert (kept.texts, kept.dropped) == (uneven.texts[:2], 1)


PHRASES = st.lists(st.sampled_from(["Ann", "Tom", "old", "dog", "home"]), min_size=1, max_size=3, unique=True).map(
    " ".join
)


@given(subject=PHRASES, other_subject=PHRASES, other_object=PHRASES)
def test_a_role_is_matched_to_the_phrase_that_took_its_place(tiny, subject, other_subject, other_object):
    frame = "Then {} saw {} because"
    row = {"prompt": frame.format(subject, "she"), "corrupted": frame.format(other_subject, other_object), **ANSWERS}
    prompts = cc.load_prompts([row | {"subject": subject, "object": "she", "verb": "saw"}])
    assume(len(row["prompt"].split()) != len(row["corrupted"].split()))
    if other_subject.startswith(f"{subject} "):  # The added words could as well belong to the verb.
        assert pair_problems(tiny.tokeniser, prompts, "subject[-1]") != [None]
    else:
        ((_, found),) = matches(tiny.tokeniser, prompts, "subject[-1] verb object[-1]")
        verb = 2 + len(other_subject.split())
        assert found == (verb - 1, verb, verb + len(other_object.split()))


def test_noise_is_added_to_the_subjects_embeddings(both, uneven):
    model, plain = both
    noised, embed = uneven.noised("subject", 2), plain.model.get_input_embeddings()
    spread = float(embed.weight.detach().std() * getattr(embed, "embed_scale", 1))

    def noise(twin):
        added = torch.tensor(np.array([noise_of(token, embed.embedding_dim) for token in twin])).float() * spread
        assert 1.5 < added[2].std() / spread < 2.5
        assert not added[[0, 1, -3, -2, -1]].any()
        return lambda: embed.register_forward_hook(lambda module, args, output: output + added)

    hooks = list(map(noise, required_twins(model.tokeniser, noised)))
    corrupted = np.array([plain.logit_diff(row, [hook]) for row, hook in zip(uneven, hooks, strict=True)])
    restored = [
        plain.logit_diff(row, [hook, copying(plain, "resid", 1, row.text, -1, -1)])
        for row, hook in zip(uneven, hooks, strict=True)
    ]
    assert_close(cc.measure(model, noised, "logit", corrupted=True), corrupted)
    assert_close(cc.trace(model, noised, "subject last")["L1RESID@last"], restored - corrupted)
    assert_close(cc.logit_diff(model, noised, cc.patch("L0RESID", "corrupt", at="subject")), corrupted)


def test_noise_depends_on_its_seed_and_not_on_the_other_prompts(tiny, mixed):
    def corrupted(prompts, seed=0):
        return cc.measure(tiny, prompts.noised("object", seed=seed), "logit", corrupted=True).values

    assert_close(corrupted(mixed.take([7, 2])), corrupted(mixed)[[7, 2]], 1e-5)
    assert abs(corrupted(mixed, 1) - corrupted(mixed)).min() > 1e-4
    assert "noise of 3 standard deviations" in cc.patch_effect(tiny, mixed.noised("object"), cc.patch("L0H0")).method


def test_the_stream_can_be_ablated_and_read(both, some):
    model, plain = both

    def zeroed(x):
        x[-2] = 0
        return x

    assert_close(
        cc.logit_diff(model, some, cc.ablate("L2RESID", at="last-1")),
        [plain.logit_diff(row, [plain.on("resid", 2, zeroed)]) for row in some],
    )
    for part, kind, layer in [("L2RESID", "resid", 2), ("L1MLP", "mlp", 1), (f"L{model.n_layers}RESID", "final", None)]:
        expected = torch.stack([plain.read(row.corrupted, kind, layer)[-2:].mean(0) for row in some])
        found = cc.activations(model, some, part, at="last-1 last", corrupted=True)
        assert_close(found, expected, 2e-4 * max(1, float(expected.abs().max()) / 100))
    assert_close(cc.activations(model, some, "L1N7"), [plain.read(row.text, "neuron", 1)[-1, 7] for row in some], 1e-5)


def test_the_logit_lens_recomputes_the_norm(both, some):
    model, plain = both

    def lens(row, layer):
        stream = plain.read(row.text, "resid", layer)
        return plain.logit_diff(row, [plain.on("final", None, lambda _: stream)])

    expected = [[*(lens(row, layer) for layer in range(3)), plain.logit_diff(row)] for row in some]
    assert_close(cc.logit_lens(model, some)[f"L0RESID L1RESID L2RESID L{model.n_layers}RESID"], expected)
    assert abs(cc.logit_lens(model, some, "kl")[:, -1]).max() < 1e-6


def with_patterns(plain, row, layer, head, rows):
    """The twin's run, in which that head's output at `rows` is the clean pattern times the twin's own values."""
    clean, own = (
        plain.run(text, output_attentions=True).attentions[layer][0, head].double()
        for text in (row.text, row.corrupted)
    )
    if any(name.endswith("v_proj") for name, _ in plain.model.named_modules()):
        values = plain.read(row.corrupted, "v", layer).double()
    else:  # Its projections are fused, so the values are found from what they were mixed into.
        values = torch.linalg.solve(own, plain.read(row.corrupted, "z", layer).double())
    return plain.logit_diff(row, [plain.setting((layer, "z", head), (clean @ values).float(), rows)], corrupted=True)


@pytest.mark.parametrize("at", [None, "last", "object"])
def test_a_pattern_is_patched_apart_from_the_values(both, mixed, at):
    (model, plain), some = both, mixed.take([2, 4])
    plain = plain.ungrouped() if model.anatomy.family == "gemma2" else plain
    rows = [slice(None) if at is None else -1 if at == "last" else plain.position(row, at) for row in some]
    layers = (0, 1, 2) if model.n_layers == 3 else (4,)
    for layer in layers:
        expected = [with_patterns(plain, row, layer, 3, own) for row, own in zip(some, rows, strict=True)]
        assert_close(cc.logit_diff(model, some, cc.patch(f"L{layer}H3.pattern", at=at)), expected)


def test_a_pattern_and_its_values_make_up_the_head(both, some):
    model, _ = both
    assert_close(
        cc.logit_diff(model, some, cc.patch("L1H1.pattern L1H1.v")), cc.logit_diff(model, some, cc.patch("L1H1"))
    )
    sweep = cc.patch_heads(model, some.take([0]), site="pattern", direction="corrupt")
    assert_close(
        sweep["L1H2.pattern"],
        cc.patch_effect(model, some.take([0]), cc.patch("L1H2.q L1H2.k", "corrupt")),
        2e-6 * model.n_layers,
    )


def test_patterns_agree_across_runs_with_longer_answers_and_other_edits(tiny_folder, mixed):
    prompts = mixed.map(lambda row: replace(row, correct=(" at home",)))
    edit = cc.ablate("L0H0", "resample", at="last") + cc.patch(
        {"object last": "L1H1.pattern L2H0.pattern", "subject": "L1H0.k"}, "corrupt"
    )
    packed, hooked = (
        cc.logit_diff(cc.load_model(tiny_folder("qwen2"), run=run), prompts, edit) for run in ("packed", "hooked")
    )
    assert_close(packed, hooked, 3e-5)


def test_a_cell_chosen_from_a_trace_gets_no_verdict_on_the_same_prompts(tiny, mixed):
    best = cc.trace(tiny, mixed, "subject last").top(2)
    (check,) = cc.Evidence().above(cc.patch_effect(tiny, mixed.sampling("prompt"), cc.patch(best)), -99).checks
    assert "chosen from 6" in check.caveat


def test_a_trace_map_has_each_cells_interval(tiny, mixed):
    traced = cc.trace(tiny, mixed.sampling("prompt"), "subject last")
    figure, wanted = cc.trace_map("", traced, "L2RESID@last"), cc.interval(traced["L2RESID@last"])
    assert (figure.rows, figure.columns, figure.marked) == (["subject", "last"], ["L0", "L1", "L2"], (5,))
    assert (figure.cells[5].low, figure.values[1][2]) == pytest.approx((wanted.low, wanted.estimate), abs=1e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m, p: cc.logit_diff(m, p, cc.ablate("L4RESID")), "L4RESID does not exist"),
        (lambda m, p: cc.logit_diff(m, p, cc.ablate("L1H0.pattern", "mean")), "has no mean ablation"),
        (lambda m, p: cc.logit_diff(m, p, cc.patch("L1RESID", to="logits")), "a path starts at a head"),
        (lambda m, p: cc.trace(m, p, "subject[3]"), "falls outside the role's 1 tokens"),
        (lambda m, p: cc.trace(m, p, "last", "heads"), "expected resid, attention, mlp"),
        (lambda m, p: cc.activations(m, p, "L0MLP L1MLP"), "expected one head"),
        (lambda m, p: cc.trace(m, cc.load_prompts([{"prompt": "Ann", **ANSWERS}]), "last"), r"prompts\.noised"),
    ],
)
def test_a_mistake_gets_a_clear_message(tiny, mixed, mistake, message):
    with pytest.raises(cc.CircuitcheckError, match=message):
        mistake(tiny, mixed)


@pytest.mark.parametrize("kind", ["gpt-neo", "gpt-j", "opt"])
def test_patterns_are_patched_where_a_hook_could_only_show_them(tiny_folder, mixed, kind):
    model, plain, some = cc.load_model(tiny_folder(kind), device="cpu"), Plain(tiny_folder(kind)), mixed.take([4, 5, 9])
    assert not model.anatomy.patterns_act
    swept = cc.patch_heads(model, some, site="pattern", at="last") + cc.measure(model, some, "logit", corrupted=True)
    assert_close(swept[:, 1], [[with_patterns(plain, row, 1, head, -1) for head in range(4)] for row in some])
    assert_close(*(cc.logit_diff(model, some, cc.patch(parts)) for parts in ("L1H1.pattern L1H1.v", "L1H1")))
