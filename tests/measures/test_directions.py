"""Ablating, patching and steering along directions, fitting them, and their null."""

import numpy as np
import pytest
import torch
from helpers import assert_close

import circuitcheck as cc
from circuitcheck.measures.stream import random_directions


def vectors(model, rows, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, model.anatomy.widths["resid", 0]))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("method", ["zero", "mean", "corrupt"])
def test_only_the_component_is_replaced(both, mixed, method, rows):
    (model, plain), pair = both, mixed.take([4, 5])
    given = vectors(model, rows)
    projection = torch.tensor(np.linalg.pinv(given) @ given).float()

    def ablated(row, kind, at):
        twins = [plain.read(each.corrupted, kind, 1) for each in ([row] if method == "corrupt" else pair)]
        fill = sum(twins) / len(twins) * (method != "zero")

        def change(x):
            x[at] += ((fill - x) @ projection)[at]
            return x

        return plain.logit_diff(row, [plain.on(kind, 1, change)])

    everywhere, at_last = (
        cc.ablate(cc.Direction("L1RESID", given), method),
        cc.ablate(cc.Direction("m1", torch.tensor(given)), method, at="last"),
    )
    assert_close(cc.logit_diff(model, pair, everywhere), [ablated(row, "resid", slice(None)) for row in pair])
    assert_close(cc.logit_diff(model, pair, at_last), [ablated(row, "mlp", -1) for row in pair])


def test_steering_adds_a_multiple_of_the_vector_at_each_site(both, mixed):
    (model, plain), some = both, mixed.take([2, 9])
    (vector,) = vectors(model, 1) / 4

    def steered(row):
        def change(x):
            x[plain.position(row, "object")] -= 1.5 * torch.tensor(vector).float()
            return x

        return plain.logit_diff(row, [plain.on("resid", layer, change) for layer in (1, 2)])

    found = cc.logit_diff(model, some, cc.steer(cc.Direction("L1RESID L2RESID", vector, "mood"), -1.5, at="object"))
    assert_close(found, list(map(steered, some)))
    assert found.label == "logit difference with −1.5 × mood in L1RESID L2RESID at object"


def test_a_subspace_that_spans_everything_is_the_whole_stream(tiny, mixed):
    whole = cc.Direction("L1RESID", vectors(tiny, 32))
    assert_close(*(cc.patch_effect(tiny, mixed, cc.patch(each, at="subject")) for each in (whole, "L1RESID")))


@pytest.mark.parametrize("run", ["packed", "hooked"])
@pytest.mark.parametrize(
    "build", [lambda d: cc.ablate(d, "mean"), lambda d: cc.steer(d, 2, at="object")], ids=["mean", "steer"]
)
def test_the_null_is_each_random_direction_run_alone(tiny_folder, mixed, run, build):
    model = cc.load_model(tiny_folder("llama"), device="cpu", run=run)
    given = cc.Direction("L1RESID", vectors(model, 1))
    found, roles = cc.chance(model, mixed, build(given), sets=7), build(given).edits[0].circuit.members[0][1]
    drops = [
        (cc.logit_diff(model, mixed) - cc.logit_diff(model, mixed, build(each))).mean()
        for each in random_directions(model, mixed, given, roles, 7, 0)
    ]
    assert_close(found.null, drops, 1e-5)


def test_random_directions_have_the_activations_covariance_and_the_given_length(tiny, mixed):
    given = cc.Direction("L2RESID", vectors(tiny, 1))
    drawn = np.concatenate([each.vectors for each in random_directions(tiny, mixed, given, ("last",), 4000, 0)])
    covariance = np.cov(cc.activations(tiny, mixed, "L2RESID").values.T)
    wanted = np.random.default_rng(1).multivariate_normal(np.zeros(32), covariance, 4000)
    wanted *= np.linalg.norm(given.vectors) / np.linalg.norm(wanted, axis=1, keepdims=True)
    assert np.linalg.norm(np.cov(drawn.T) - np.cov(wanted.T)) < 0.1 * np.linalg.norm(np.cov(wanted.T))


@pytest.fixture(scope="module")
def people():
    names = {"she": "Alice Sarah Emma Laura Anna Mary Susan Linda Karen Nancy Lisa Betty Helen Sandra Donna Carol"}
    names["he"] = "Bob John James Paul David Tom Mark Peter Steve Kevin Brian George Edward Ronald Tim Jason"
    tag = "So {} is a really great friend, isn't"
    return cc.load_prompts(
        {"prompt": tag.format(name), "corrupted": tag.format(twin), "correct": own, "incorrect": other, "name": name}
        for own, other in (("she", "he"), ("he", "she"))
        for name, twin in zip(names[own].split(), names[other].split(), strict=True)
    ).sampling("prompt")


def is_woman(row):
    return row.correct == (" she",)


def test_a_fit_is_the_difference_of_means_and_gets_a_verdict_only_on_the_other_half(gpt2, people):
    fit, first = cc.fit_direction(gpt2, people, "L4RESID", is_woman, at="name"), people.halves()[0]
    women, men = (
        cc.activations(gpt2, first.where(lambda row, want=want: is_woman(row) == want), "L4RESID", at="name").mean()
        for want in (True, False)
    )
    assert_close(fit.direction.vectors[0], women - men)
    assert set(fit.held_out.texts).isdisjoint(first.texts)
    evidence = cc.Evidence()
    assert evidence.above(cc.restored_share(gpt2, fit.held_out, fit.direction, at="name"), 0)
    (check,) = evidence.above(cc.restored_share(gpt2, people, fit.direction.moved_to("L5RESID"), at="name"), 0).checks
    assert (check.verdict, "fitted to some of these prompts" in check.caveat) == ("inconclusive", True)
    one_way = cc.fit_direction(gpt2, people.where(is_woman), "L4RESID", at="name").direction
    assert abs(one_way.basis @ fit.direction.basis.T).item() > 0.8


def test_a_real_direction_beats_chance_and_one_like_any_other_rarely_does(gpt2, people):
    fit = cc.fit_direction(gpt2, people, "L10RESID", is_woman)
    found = cc.chance(gpt2, fit.held_out, fit.direction, "mean", at="last", sets=79)
    assert cc.Evidence().beats_chance(found)
    others = random_directions(gpt2, people.halves()[0], fit.direction, ("last",), 6, seed=5)
    passes = [
        bool(cc.Evidence().beats_chance(cc.chance(gpt2, fit.held_out, each, "mean", at="last", sets=79)))
        for each in others
    ]
    assert sum(passes) <= 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m, p: cc.Direction("L1H0", [1.0]), "not L1H0"),
        (lambda m, p: cc.Direction("L1RESID", np.zeros(32)), "is zero"),
        (lambda m, p: cc.Direction("L1RESID", [np.nan, 1]), "a finite vector"),
        (lambda m, p: cc.Direction("L1RESID", vectors(m, 2).T), "32 rows that are not independent"),
        (lambda m, p: cc.ablation_effect(m, p, cc.Direction("L1RESID", [1, 2])), "has 2 numbers, but L1RESID has 32"),
        (lambda m, p: cc.steer(cc.Direction("L1RESID", vectors(m, 2)), 1), "with one vector"),
        (lambda m, p: cc.sufficiency(m, p, cc.Direction("L1MLP", vectors(m, 1))), "runs alone holds heads and MLPs"),
        (lambda m, p: cc.chance(m, p, cc.Direction("L1RESID", vectors(m, 1)), at="first"), "varies too little"),
        (lambda m, p: cc.chance(m, p, cc.patch(cc.Direction("L1RESID", vectors(m, 1)))), "expected one ablate"),
        (lambda m, p: cc.fit_direction(m, p, "L1RESID"), "the twins' differences would cancel"),
        (lambda m, p: cc.fit_direction(m, p, "L1RESID", lambda row: True), "is True for all"),
    ],
)
def test_a_mistake_gets_a_clear_message(tiny, mixed, mistake, message):
    with pytest.raises(cc.CircuitcheckError, match=message):
        mistake(tiny, mixed.sampling("prompt"))
