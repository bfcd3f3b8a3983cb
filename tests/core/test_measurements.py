"""Measurements through NumPy, slicing and grids; chosen parts; and rounding."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import circuitcheck as cc
from circuitcheck.core.origins import Journal, keeping
from circuitcheck.measures.chance import Chance

PROMPTS = cc.load_prompts({"prompt": f"p{i}", "correct": "a", "incorrect": "b", "cluster": i // 2} for i in range(12))
VALUES = np.random.default_rng(0).normal(size=(12, 12, 12))
NAMES = tuple(f"L{layer}H{head}" for layer in range(12) for head in range(12))
SWEEP = cc.Measurement(VALUES, PROMPTS, "effect", "logits", NAMES)
ONE = SWEEP["L0H0"]
HALVE = cc.hook("blocks.0.hook_mlp_out", lambda activation, hook: activation / 2)
SPREAD = np.linspace(-0.1, 0.1, 12)


@pytest.mark.parametrize(
    ("change", "unit"),
    [
        (lambda m: np.clip(m, -0.5, 0.5), "logits"),
        (lambda m: np.clip(m, a_min=0, a_max=None), "logits"),
        (np.abs, "logits"),
        (lambda m: np.maximum(0, m), "logits"),
        (lambda m: np.where(m > 0, m, 0), "logits"),
        (lambda m: np.round(m, 1), "logits"),
        (lambda m: 1 - 2 * m, "logits"),
        (lambda m: np.arange(12) * m, "logits"),
        (lambda m: m.clip(0, 1).astype(float), "logits"),
        (np.exp, ""),
        (lambda m: m**2, ""),
        (lambda m: 1 / m, ""),
        (lambda m: m >= 0, "rate"),
        (lambda m: ~(m <= 0) & (m < 1) | (m == 5), "rate"),
        (lambda m: np.stack([m, m * m], 1).mean(1), "logits"),
        (lambda m: m[::-1], "logits"),
        (lambda m: m[:10], "logits"),
        (lambda m: m[np.arange(12) > 0], "logits"),
        (lambda m: m[m > -99], "logits"),
        (lambda m: np.delete(m, 3), "logits"),
        (lambda m: np.concatenate([m[:5], m[5:]]), "logits"),
    ],
)
def test_numpy_keeps_a_measurement_and_its_clusters(change, unit):
    found = change(ONE)
    assert np.array_equal(found.values, change(ONE.values))
    assert (found.unit, cc.interval(found).units) == (unit, len(set(found.prompts.clusters)))


INDICES = st.one_of(st.integers(-12, 11), st.slices(12).filter(lambda some: len(range(12)[some])))


@given(st.slices(12).filter(lambda some: len(range(12)[some])), INDICES, INDICES)
def test_every_value_of_a_slice_keeps_its_name_and_prompt(rows, layers, heads):
    found = SWEEP[rows, layers, heads]
    assert np.array_equal(found, VALUES[rows, layers, heads])
    assert found.prompts.texts == PROMPTS.texts[rows]
    for name in found.names:
        assert np.array_equal(found[name], SWEEP[name][rows])


@given(st.permutations(NAMES[:5]))
def test_arithmetic_aligns_by_name(order):
    a, b = SWEEP.named(NAMES[:5]), (2 * SWEEP).named(order)
    assert np.array_equal(a - b, -a)
    assert np.allclose(a - b.mean() / 2, a.values - a.values.mean(0))


def test_axes_are_not_confused_when_their_sizes_agree():
    assert np.allclose(SWEEP - SWEEP.mean(), VALUES - VALUES.mean(0))
    assert np.allclose(SWEEP - ONE, VALUES - VALUES[:, :1, :1])
    layers = SWEEP.by_layer()
    assert np.allclose(layers - layers.mean(), VALUES.sum(2) - VALUES.sum(2).mean(0))
    assert np.allclose(SWEEP / layers, VALUES / VALUES.sum(2, keepdims=True))
    assert np.allclose(SWEEP.sum("head")["layer 3"], layers["layer 3"])
    assert np.allclose(layers @ np.arange(12), VALUES.sum(2) @ np.arange(12))
    with pytest.raises(cc.CircuitcheckError, match="one for each prompt or for each head"):
        SWEEP * np.arange(12)
    with pytest.raises(cc.CircuitcheckError, match="only one side has L0H0"):
        SWEEP[:, 1:] - SWEEP[:, :-1]


def test_a_slice_keeps_its_own_layers_and_heads():
    some = SWEEP[:, 1:3, 4:]
    assert some.axes == {"prompt": tuple(PROMPTS.texts), "layer": (1, 2), "head": tuple(range(4, 12))}
    assert some.by_layer().names == ("layer 1", "layer 2")
    figure = cc.head_map("", some + 9 * (np.arange(8) == 1), "L2H4")
    assert (figure.rows, figure.columns[0], figure.marked) == (["L1", "L2"], "H4", (8,))
    assert cc.head_map("", SWEEP[:, 1:2, :2] / 99 + np.array([0, 9])).standing_out == (1,)


@pytest.mark.parametrize(
    ("use", "problem"),
    [
        (lambda values: cc.Evidence().below(cc.Measurement(values, PROMPTS) > 0, 0.05), "NaN"),
        (lambda values: cc.Measurement(values[:, None], PROMPTS, names=("L0H0",)).top(1), "NaN"),
        (lambda values: cc.Measurement(np.ma.masked_invalid(values), PROMPTS), "masked"),
        (lambda values: ONE * np.ma.masked_invalid(values), "masked"),
    ],
)
def test_a_missing_value_is_an_error_that_names_the_prompt(use, problem):
    with pytest.raises(cc.CircuitcheckError, match=f"item 4: the value is {problem}"):
        use(np.where(np.arange(12) == 3, np.nan, -1))
    with pytest.raises(cc.CircuitcheckError, match="value 1: the value is masked"):
        cc.interval(np.ma.masked_less(np.arange(9), 1))


def test_a_rate_stays_a_rate():
    always, some = ONE > -99, ONE > 0
    found, exact = cc.interval(1 - always), cc.interval(always)
    assert (found.low, found.high, (1 - always).unit) == (0, pytest.approx(1 - exact.low), "rate")
    assert cc.interval(100 * (1 - always)).caveat == "the values do not vary"
    assert cc.interval(-(always - some)).low == pytest.approx(-cc.interval(always - some).high)


def test_subsample_means_are_of_the_whole_statistic():
    assert not cc.subsample_means(cc.difference(ONE, ONE), 5, 50).any()
    assert cc.subsample_means(cc.ratio(3 * ONE, ONE), 5, 50) == pytest.approx(3)


def test_grids_with_other_options_do_not_combine():
    three, two = (cc.grid(lambda size: SPREAD + size, size=sizes) for sizes in ([1, 2, -9], [1, 2]))
    for first, second in [(three, two), (two, three)]:
        with pytest.raises(cc.CircuitcheckError, match="options for size differ"):
            first - second


def test_a_negative_control_fails_on_a_signal_in_any_cell():
    evidence = cc.Evidence(is_control=True)
    most, none = (cc.grid(lambda size: SPREAD + size, size=sizes) for sizes in (range(12), [0, -1]))
    assert [evidence.not_above(each).verdict for each in (most, none)] == ["refuted", "pass"]
    assert [evidence.rejects(evidence.above(most, bar)).verdict for bar in (0, -1)] == ["pass", "refuted"]
    with pytest.raises(cc.CircuitcheckError, match="control-"):
        cc.Evidence().rejects(evidence.above(most))


@pytest.mark.parametrize(
    ("probability", "bar", "verdict"),
    [
        (-0.5, 0, "refuted"),
        (-0.5, 1e-9, "refuted"),
        (-0.5, -1e-9, "inconclusive"),
        (0.5, 0.9, "pass"),
        (-0.5, {"logits": 0, "probability": -0.7}, "pass"),
        (0.5, {"logits": 0, "probability": 0.7}, "refuted"),
    ],
)
def test_a_bar_has_a_unit_and_no_cell_goes_unseen(probability, bar, verdict):
    sizes = {"logits": 2, "probability": probability}
    cells = cc.grid(lambda unit: cc.Measurement(SPREAD + sizes[unit], PROMPTS, unit=unit), unit=sizes)
    (check,) = cc.Evidence().above(cells, bar).checks
    assert (check.verdict, len(check.cells)) == (verdict, 2)
    with pytest.raises(cc.CircuitcheckError, match="the values are in 'probability', but the bar is given in logits"):
        cc.Evidence().within(cells, {"logits": 1})


@pytest.fixture(scope="module")
def wordless(tiny):
    """Prompts for the tiny model, declared independent."""
    words = ["Ann", "Tom", "dog", "home", "old", "left"]
    rows = [(a, b) for a in words for b in words if a != b]
    return cc.load_prompts(
        {"prompt": f"Then {a} saw {b}", "corrupted": f"Then {b} saw {a}", "correct": "he", "incorrect": "she"}
        for a, b in rows
    ).sampling("prompt")


@pytest.mark.parametrize(
    "judge",
    [
        lambda e, m, p, sweep, top: e.above(sweep[top[0]], -99),
        lambda e, m, p, sweep, top: e.above(-abs(sweep).each(top)[top[1]][2:], -99),
        lambda e, m, p, sweep, top: e.above(cc.ablation_effect(m, p, top), -99),
        lambda e, m, p, sweep, top: e.above(cc.ablation_effect(m, p.with_bos(False), " ".join(top)), -99),
        lambda e, m, p, sweep, top: e.above(
            cc.ablation_grid(m, p, cc.Circuit({"last": cc.parse_parts(top)[:2]})), {"logits": -99, "probability": -9}
        ),
        lambda e, m, p, sweep, top: e.above(cc.minimality(m, p, top), -99),
        lambda e, m, p, sweep, top: e.above(cc.patch_heads(m, p, top).each(), -99),
        lambda e, m, p, sweep, top: e.above(cc.attention(m, p, top[0], to="first"), -99),
        lambda e, m, p, sweep, top: e.above(cc.patch_effect(m, p, cc.patch(top) + HALVE), -99),
        lambda e, m, p, sweep, top: e.in_top(sweep, top[:1], 11),
    ],
)
def test_chosen_parts_get_no_verdict_on_the_prompts_that_chose_them(tiny, wordless, judge):
    first, second = wordless.halves()
    sweep, evidence = cc.head_attribution(tiny, wordless), cc.Evidence()
    with keeping(Journal()):
        top = sweep.on(first).top(3)
        assert judge(evidence, tiny, second, sweep.on(second), top).verdict == "pass"
        finding = judge(evidence, tiny, wordless, sweep, top)
    assert finding.verdict == "inconclusive"
    assert "chosen from 12" in repr(finding)
    assert "discover" in repr(finding)
    assert judge(evidence, tiny, wordless, sweep, ["".join(iter(name)) for name in top]).verdict == "pass"


@pytest.mark.parametrize("precision", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_rounding_never_decides_a_verdict(tiny_folder, wordless, kind, precision):
    model = cc.load_model(tiny_folder(kind), device="cpu", precision=precision)
    evidence, nothing = cc.Evidence(), cc.hook("blocks.0.hook_mlp_out", lambda activation, hook: activation)
    for metric in ("logit", "probability", lambda logits, prompt: logits.log_softmax(-1)[prompt.correct[0]]):
        change = cc.measure(model, wordless, metric, nothing) - cc.measure(model, wordless, metric)
        assert (abs(change.values) <= change.rounding).all()
        for values in (change, abs(change), change + change.rounding.mean() / 2):
            assert {evidence.above(values).verdict, evidence.below(values).verdict} == {"inconclusive"}
        assert not evidence.above(change != 0, 0.01)
        assert not evidence.above(change >= 0, 0.01)
    assert evidence.above(abs(cc.ablation_effect(model, wordless, "L0MLP L1MLP L2MLP")))


def test_rounding_decides_no_rank_chance_or_figure():
    def verdicts(rounding):
        values = np.stack([SPREAD + 0.01, SPREAD], 1)
        sweep, evidence = cc.Measurement(values, PROMPTS, names=NAMES[:2], rounding=rounding), cc.Evidence()
        chance = Chance(sweep["L0H0"], np.zeros(99))
        findings = evidence.in_top(sweep, "L0H0", 1), evidence.in_top(sweep, "L0H1", 1), evidence.beats_chance(chance)
        return [
            each.verdict for each in (*findings, *(evidence.reproduces(chance.drop, f) for f in ("0.010", "0.015")))
        ]

    assert verdicts(1e-6) == ["pass", "refuted", "pass", "pass", "refuted"]
    assert verdicts(0.02) == ["inconclusive"] * 5


def test_a_measurement_knows_its_models(tiny, tiny_folder, mixed):
    other = cc.load_model(tiny_folder("llama"), device="cpu")
    gap = np.abs(cc.logit_diff(tiny, mixed) - cc.logit_diff(other, mixed))[:8]
    assert (gap.models, gap.unit) == ([tiny.name, other.name], "logits")
    assert f"logit difference of {other.name}" in gap.label
