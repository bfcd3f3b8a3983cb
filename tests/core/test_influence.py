"""A measurement's influence through NumPy, against derivatives taken by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import circuitcheck as cc

PROMPTS = cc.load_prompts({"prompt": f"p{i}", "correct": "a", "incorrect": "b"} for i in range(10)).sampling("prompt")
NAMES = tuple(f"L{layer}H{head}" for layer in range(2) for head in range(3))


def sweep_of(seed):
    values, influence = np.random.default_rng(seed).normal(size=(2, 10, 2, 3))
    return cc.Measurement(values, PROMPTS, names=NAMES, influence=influence)


@pytest.mark.parametrize(
    "linear",
    [
        lambda m: 3 * m - m / 2,
        lambda m: m[2:9:2, 1],
        lambda m: m["L1H2 L0H0"] @ np.array([2.0, -1.0]),
        lambda m: m.by_layer(),
        lambda m: np.sum(m, axis="head"),
        lambda m: np.concatenate([m[:4], -m[4:]]),
        lambda m: np.stack([m["L0H0"], m["L1H1"]], 1),
        lambda m: np.flip(m["L0H1"]),
        lambda m: m["L0H0 L0H1"] - m["L0H1 L0H0"] * 2,
        lambda m: cc.Measurement(m, PROMPTS),
    ],
)
@given(seed=st.integers(0, 1000))
def test_a_linear_operation_acts_on_it_as_on_the_values(linear, seed):
    sweep = sweep_of(seed)
    found, plain = linear(sweep), linear(cc.Measurement(sweep.values, PROMPTS, names=NAMES))
    np.testing.assert_array_equal(found.values, plain.values)
    assert plain.influence is None
    expected = linear(cc.Measurement(sweep.influence, PROMPTS, names=NAMES)).values
    np.testing.assert_allclose(found.influence, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (np.exp, np.exp),
        (lambda m: m * m + 4, lambda v: 2 * v),
        (abs, np.sign),
        (lambda m: np.clip(1, a_min=None, a_max=m), lambda v: v < 1),
        (lambda m: np.where(m > 0, m, 0), lambda v: v > 0),
    ],
)
def test_otherwise_it_follows_the_slope(function, slope):
    sweep = sweep_of(0)
    np.testing.assert_allclose(function(sweep).influence, slope(sweep.values) * sweep.influence, rtol=0.01, atol=0.01)


def test_a_jump_or_the_edge_of_a_domain_does_not_blow_it_up():
    near = cc.Measurement(np.full(10, 1e-9), PROMPTS, influence=np.resize([1.0, -1.0], 10))
    assert not np.sign(near).influence.any()
    assert (np.sign(np.sqrt(near).influence) == near.influence).all()
    assert np.isfinite(np.log(near).influence).all()


@pytest.mark.parametrize("shared", [-1, 0, 1])
def test_coverage_on_part_of_the_prompts(shared):
    """The mean is of all the twins, and a prompt's own value can go with its twin's or against it."""
    prompts = cc.load_prompts({"prompt": f"p{i}", "correct": "a"} for i in range(60)).sampling("prompt")
    covered = []
    for twins, own in np.random.default_rng(0).normal(size=(200, 2, 60)):
        study = cc.Measurement(twins.mean() + shared * twins + 0.2 * own, prompts, influence=twins)
        found = cc.interval(study[:20])
        covered.append(found.low <= 0 <= found.high)
    assert np.mean(covered) > 0.92


def test_values_that_share_all_their_error_get_an_interval():
    influence = sweep_of(0).influence[:, 0, 0]
    found = cc.interval(cc.Measurement(np.ones(10), PROMPTS, influence=influence))
    assert found.error == pytest.approx(influence.std(ddof=1) / np.sqrt(10))


def test_one_value_that_differs_does_not_hide_the_shared_error():
    influence = sweep_of(0).influence[:, 0, 0]
    found = cc.interval(cc.Measurement(np.r_[1.01, np.ones(9)], PROMPTS, influence=influence))
    assert -1 < found.low < 0.8
    assert 1.2 < found.high < 3


def test_an_interval_counts_it_in_and_keeps_its_estimate():
    one = sweep_of(0)["L0H0"]
    one = cc.Measurement(one.values, PROMPTS, influence=3 * one.influence)
    found = cc.interval(one)
    assert found.estimate == pytest.approx(one.values.mean())
    assert found.error == pytest.approx(np.std(one.values + one.influence, ddof=1) / np.sqrt(10))
    assert (one > 0).influence is None
