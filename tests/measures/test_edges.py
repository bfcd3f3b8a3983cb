"""Circuits of edges against their plain definition, on every family of the packed run."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ARCHITECTURES, ROWS, assert_close
from plain import Plain
from plain_edges import PlainEdges

import circuitcheck as cc
from circuitcheck.core.random_circuits import random_circuits
from circuitcheck.measures import edges as scoring

FAMILIES = [*ARCHITECTURES, "mistral", "qwen2", "qwen3", "gemma2", "gemma3"]
FIVE_STEPS = [0, 0.2, 0.4, 0.6, 0.8]


@pytest.fixture(scope="module", params=FAMILIES)
def wired(request, tiny_folder):
    folder = tiny_folder(request.param)
    return cc.load_model(folder, device="cpu", value_biases="raw"), PlainEdges(Plain(folder))


@pytest.fixture(scope="module")
def few(mixed):
    return mixed.take([1, 4, 6, 9])


@pytest.fixture(scope="module")
def many():
    """Enough, and different enough, for intervals and halves."""
    words = "saw met left dog home old the and then so".split()  # noqa: SIM905
    middles = [" ".join(random.Random(seed).sample(words, 3)) for seed in range(24)]
    rows = [
        {
            "prompt": f"Ann {text}",
            "corrupted": f"Tom {text}",
            "correct": "she",
            "incorrect": "he",
            "cluster": str(at // 2),
        }
        for at, text in enumerate(middles)
    ]
    return cc.load_prompts(rows, name="many")


def every_edge(model):
    return list(map(str, model.graph.edges(range(len(model.graph)))))


@pytest.mark.parametrize("share", [0.01, 0.2, 0.6, 0.97])
def test_random_circuits_alone_and_ablated(wired, few, share):
    model, plain = wired
    assert every_edge(model) == plain.names
    edges = random.Random(1).sample(plain.names, int(share * len(plain.names)))
    assert_close(cc.logit_diff(model, few, cc.only(edges, "corrupt")), [plain.alone(row, edges) for row in few])
    assert_close(cc.logit_diff(model, few, cc.ablate(edges, "corrupt")), [plain.without(row, edges) for row in few])


def test_zero_and_mean_replacements(wired, mixed):
    (model, plain), prompts = wired, mixed.take([4, 5])
    twins = [plain.run(row.corrupted)[1] for row in prompts]
    means = {writer: (twins[0][writer] + twins[1][writer]) / 2 for writer in twins[0] if writer != "sums"}
    for size in (12, 150):
        edges = sorted({"input->L0MLP", "L0MLP->logits", *random.Random(size).sample(plain.names, size)})
        for method, values in [("mean", means), ("zero", {writer: 0 * each for writer, each in means.items()})]:
            alone, without = (cc.logit_diff(model, prompts, way(edges, method)) for way in (cc.only, cc.ablate))
            assert_close(alone, [plain.alone(row, edges, values) for row in prompts])
            assert_close(without, [plain.without(row, edges, values) for row in prompts])


def test_the_three_identities(wired, mixed):
    model, plain = wired
    intact, corrupted = (cc.measure(model, mixed, "logit", corrupted=each) for each in (False, True))
    assert_close(cc.logit_diff(model, mixed, cc.only(plain.names, "corrupt")), intact)
    assert_close(cc.logit_diff(model, mixed, cc.ablate(plain.names, "corrupt")), corrupted)
    assert_close(cc.logit_diff(model, mixed, cc.only("L0H0->L1MLP", "corrupt")), corrupted)
    for writer in ("L0H1", "L2H3", "L1MLP"):
        outgoing = [name for name in plain.names if name.startswith(f"{writer}->")]
        for way in ("corrupt", "mean", "resample", "zero"):
            assert_close(*(cc.logit_diff(model, mixed, cc.ablate(each, way)) for each in (outgoing, writer)))
        assert_close(*(cc.patch_effect(model, mixed, cc.patch(each)) for each in (outgoing, writer)))


@pytest.mark.parametrize(("method", "fractions"), [("eap", [1]), ("eap-ig", FIVE_STEPS)])
def test_gradient_scores(wired, few, method, fractions):
    model, plain = wired
    assert_close(cc.score_edges(model, few, method).values, np.mean([plain.scores(row, fractions) for row in few], 0))


def test_exact_scores(wired, few):
    model, plain = wired
    edges = ["input->logits", *random.Random(2).sample(plain.names, 12)]
    scores = cc.score_edges(model, few, "exact", edges=edges)
    expected = [[plain.without(row, []) - plain.without(row, [edge]) for edge in edges] for row in few]
    assert_close([scores[edge] for edge in edges], np.mean(expected, 0))
    assert_close(cc.patch_heads(model, few, edges, direction="corrupt"), expected)


@pytest.mark.parametrize(("metric", "scale"), [("probability", 100), ("log_probability", 1), ("kl", 1)])
def test_other_metrics(tiny, tiny_folder, few, metric, scale):
    plain = PlainEdges(Plain(tiny_folder("gpt2")))
    prompts = few.map(lambda row: replace(row, incorrect=())) if metric != "probability" else few
    expected = np.mean([plain.scores(row, [0, 0.5], metric) for row in few], 0)
    assert_close(scale * cc.score_edges(tiny, prompts, metric=metric, steps=2).values, scale * expected)


def test_gpt2_small(gpt2):
    plain = PlainEdges(Plain("openai-community/gpt2"))
    row = {
        "prompt": "The keys near the door",
        "corrupted": "The key near the door",
        "correct": "are",
        "incorrect": "is",
    }
    prompts = cc.load_prompts([row])
    assert (len(gpt2.graph), len(gpt2.graph.writers), len(gpt2.graph.readers)) == (32_491, 157, 445)
    scores = cc.score_edges(gpt2, prompts, steps=2)
    assert_close(scores.values, plain.scores(prompts[0], [0, 0.5]))
    edges = list(map(str, scores.top(300).edges))
    assert_close(cc.logit_diff(gpt2, prompts, cc.only(edges, "corrupt")), [plain.alone(prompts[0], edges)])


def test_all_edges_exactly_and_long_answers(tiny, few):
    prompts = few.map(lambda row: replace(row, correct=(" at home",), incorrect=(" the dog",)))
    scores = cc.score_edges(tiny, prompts, "exact")
    path = cc.patch_effect(tiny, prompts, cc.patch("L0H1", "corrupt", to="L2H0.v"))
    assert len(scores) == len(tiny.graph)
    assert_close([10 * scores["a0.h1->a2.h0<v>"]], [10 * path.mean()])
    with pytest.raises(cc.PromptError, match=r"item 2: an answer is 2 tokens, and eap-ig"):
        cc.score_edges(tiny, prompts)


def test_every_question_about_a_circuit_takes_edges(tiny, tiny_folder, many):
    plain, circuit = PlainEdges(Plain(tiny_folder("gpt2"))), cc.score_edges(tiny, many).top(20).pruned()
    few, names = many.take(range(0, 24, 4)), list(map(str, circuit.edges))
    intact, empty, kept, lost = (
        np.array([way(row, edges) for row in few])
        for way, edges in [(plain.without, []), (plain.alone, []), (plain.alone, names), (plain.without, names)]
    )
    for question, gain in [(cc.sufficiency, kept - empty), (cc.necessity, intact - lost)]:
        found = cc.interval(question(tiny, few, circuit, "corrupt")).estimate
        assert found == pytest.approx(gain.mean() / (intact - empty).mean(), abs=2e-3)
    losses = cc.minimality(tiny, few, circuit, "corrupt")
    assert list(losses) == names
    assert_close(losses[names[0]], kept - [plain.alone(row, names[1:]) for row in few])
    assert_close(
        cc.ablation_grid(tiny, few, circuit).cells[True, "mean", "logit"],
        cc.ablation_effect(tiny, few, circuit, "mean"),
    )
    cell = cc.patching_grid(tiny, few, circuit)[names[0]].cells[True, "corrupted", "corrupt", "logit"]
    assert_close(cell, intact - [plain.without(row, names[:1]) for row in few])

    rivals = [list(map(str, tiny.graph.edges(each))) for each in random_circuits(tiny.graph, len(names), 3, seed=0)]
    alone = cc.chance(tiny, few, circuit, "corrupt", sets=3)
    assert_close(alone.drop, kept - empty)
    assert_close(alone.null, [np.mean([plain.alone(row, each) for row in few] - empty) for each in rivals], 2e-5)


def test_the_curve_and_its_areas(tiny, many):
    scores, total = cc.score_edges(tiny, many), len(tiny.graph)
    curve, shares = cc.faithfulness_curve(tiny, many, scores), [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]

    def kept(size, signed):
        return (
            cc.interval(cc.sufficiency(tiny, many, scores.top(size, signed=signed), "corrupt")).estimate if size else 0
        )

    absolute, signed = (np.array([kept(int(share * total), each) for share in shares]) for each in (False, True))
    assert_close([cc.interval(curve.shares[int(share * total)]).estimate for share in shares], absolute)
    assert cc.interval(curve.cpr).estimate == pytest.approx(np.trapezoid(signed, shares), abs=2e-4)
    assert cc.interval(curve.cmd).estimate == pytest.approx(np.trapezoid(abs(1 - absolute), shares), abs=2e-4)
    assert cc.interval(curve.cmd).low < cc.interval(curve.cmd).high < np.inf
    (line,) = cc.curve_chart("curve", curve).lines
    assert (line.sizes[-1], line.points[-1].low, line.points[-1].high) == (total, 1, 1)


def test_edges_get_no_verdict_on_the_prompts_that_chose_them(tiny, many):
    scores = cc.score_edges(tiny, many)

    def caveats(prompts, circuit, own):
        evidence = cc.Evidence()
        evidence.above(cc.ablation_effect(tiny, prompts, circuit.pruned(), "corrupt"))
        evidence.above(cc.minimality(tiny, prompts, circuit, "corrupt", parts=circuit.edges[0]))
        evidence.below(cc.faithfulness_curve(tiny, prompts, own).cmd, 9)
        return ["same prompts" in (check.caveat or "") for check in evidence.checks]

    found, (first, _) = cc.discover(scores, 20), many.halves()
    assert caveats(many, scores.top(20), scores) == [True] * 3
    assert caveats(found.held_out, found.parts, scores.on(first)) == [False] * 3
    assert set(first.clusters).isdisjoint(found.held_out.clusters)
    for half in (first, many.halves(seed=3)[0]):
        assert_close(scores.on(half).values, cc.score_edges(tiny, half).values, 1e-5)
    assert found.parts.edges == cc.score_edges(tiny, first).top(20).edges


def test_stability_tells_a_clear_choice_from_noise(tiny, many):
    scores = cc.score_edges(tiny, many)
    noise = np.random.default_rng(0).normal(size=scores.sums.shape).astype(np.float32) * (scores.counts > 0)[..., None]
    clear, murky = (replace(scores, sums=noise + lead * (np.arange(len(scores)) < 10)).stability(10) for lead in (9, 0))
    assert set(clear.chosen.values()) == {1}
    assert murky.kept.mean() < 0.5
    assert "keeps 100% of the 10 edges" in str(clear)
    assert cc.score_edges(tiny, many.take(range(4))).stability(10) is None


def test_memory_does_not_grow_with_the_prompts(tiny, monkeypatch):
    monkeypatch.setattr(scoring, "_MOST_VALUES", 16 * len(tiny.graph))
    rows = [
        ROWS[0] | {key: ROWS[0][key] + " so" * (at % 9) + " and" * (at // 9) for key in ("prompt", "corrupted")}
        for at in range(90)
    ]
    prompts = cc.load_prompts(rows).sampling("prompt")
    scores = cc.score_edges(tiny, prompts, "eap")
    assert scores.sums.shape == (2, 16, len(tiny.graph))
    thirds = [cc.score_edges(tiny, prompts.take(range(at, 90, 3)), "eap").values for at in range(3)]
    assert_close(scores.values, np.mean(thirds, 0), 1e-5)


def test_a_diagram_holds_the_connected_edges(tiny):
    circuit = cc.Circuit("input->m0 m0->a1.h2<v> a1.h2->logits a0.h3->logits")
    diagram = cc.circuit_diagram("title", circuit, marked="1.2 2.2")
    assert diagram.nodes == {"input": 0, "L0MLP": 2, "L1H2": 3, "logits": 4}
    assert [(link.writer, link.reader, link.into) for link in diagram.links][1] == ("L0MLP", "L1H2", "v")
    assert (diagram.marked, diagram.left_out) == (("L1H2",), 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, p: cc.logit_diff(m, p, cc.only("L0H9->logits")), "does not exist in a model with 3 layers of 4"),
        (lambda m, p: cc.ablate("input->m0") + cc.ablate("L0H0"), "combine with nothing"),
        (lambda m, p: cc.ablate("input->m0", at="last"), "every token"),
        (lambda m, p: cc.score_edges(m, p, "acdc"), "unknown method"),
        (lambda m, p: cc.score_edges(m, p, steps=0), "steps must"),
        (lambda m, p: cc.score_edges(m, p, "eap", metric="kl"), "no gradient"),
        (lambda m, p: cc.score_edges(m, p, metric=lambda logits, prompt: 0), "use 'exact'"),
        (lambda m, p: cc.score_edges(m, p, "exact", edges="L0H0"), "expected edges"),
        (lambda m, p: cc.score_edges(m, p.map(lambda row: replace(row, corrupted=None))), "item 2: no corrupted"),
        (lambda m, p: cc.score_edges(m, p).top(0), "cannot take the top 0"),
        (lambda m, p: cc.faithfulness_curve(m, p, cc.score_edges(m, p, edges="input->m0")).cpr, "every edge"),
        (lambda m, p: cc.faithfulness_curve(m, p, cc.score_edges(m, p), sizes=[10**6]), "cannot take the top"),
        (lambda m, p: cc.chance(m, p, cc.ablate("input->m0")), "what they keep alone"),
        (lambda m, p: cc.chance(m, p, "input->logits"), "too few connected circuits"),
        (lambda m, p: cc.overlap(cc.Circuit("input->m0"), cc.Circuit("L0H0")), "two circuits of edges"),
    ],
)
def test_refusals(tiny, few, call, message):
    with pytest.raises(cc.CircuitcheckError, match=message):
        call(tiny, few)


def test_the_hooked_run_refuses_edges(tiny_folder, few):
    with pytest.raises(cc.ModelError, match=r"edges need the packed run.*does not cover bloom"):
        cc.score_edges(cc.load_model(tiny_folder("bloom"), device="cpu"), few)


@pytest.mark.parametrize(("precision", "tolerance"), [("float64", 2e-4), ("bfloat16", 0.3)])
@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_other_precisions(tiny_folder, few, kind, precision, tolerance):
    models = [cc.load_model(tiny_folder(kind), device="cpu", precision=each) for each in (precision, "float32")]
    ours, usual = (cc.score_edges(model, few) for model in models)
    np.testing.assert_allclose(ours.values, usual.values, atol=tolerance * abs(usual.values).max())
    alone = [cc.logit_diff(model, few, cc.only(usual.top(120), "corrupt")) for model in models]
    np.testing.assert_allclose(*alone, atol=tolerance)


def test_noise_stands_in_for_twins(tiny, few):
    noised = few.noised("subject")
    whole = cc.logit_diff(tiny, noised) - cc.measure(tiny, noised, "logit", corrupted=True)
    from_input = [name for name in every_edge(tiny) if name.startswith("input")]
    # Integrated gradients are complete: the input's edges add up to the whole effect.
    assert cc.score_edges(tiny, noised, edges=from_input, steps=400).values.sum() == pytest.approx(
        whole.mean(), abs=0.01
    )


def test_every_way_of_attending_gives_the_same(wired, monkeypatch):
    """Tiles serve long prompts and GPUs. These have a shared start, so some keys are of rows that are not run again."""
    rng, found = random.Random(0), []
    texts = [" ".join(rng.choices(["saw", "met", "dog", "the"], k=length)) for length in (5, 20, 23)]
    prompts = cc.load_prompts(
        {"prompt": f"so then Ann {text}", "corrupted": f"so then Tom {text}", "correct": "she", "incorrect": "he"}
        for text in texts
    )
    for by_pairs, fused_from in [(True, 0), (False, 0), (False, 10**6)]:
        monkeypatch.setattr("circuitcheck.engine.packed.attention.Attention._is_sparse", by_pairs)
        monkeypatch.setattr("circuitcheck.engine.packed.tiles._FUSED_FROM", fused_from)
        model = cc.load_model(wired[0].name, device="cpu", run="packed")
        alone = cc.logit_diff(model, prompts, cc.only(every_edge(model)[::2], "corrupt"))
        sweeps = [cc.patch_heads(model, prompts, site=site) for site in ("output", "pattern", "k")]
        found.append(np.concatenate([each.values.ravel() for each in [cc.score_edges(model, prompts), alone, *sweeps]]))
    for tiled in found[1:]:
        assert_close(tiled, found[0])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_onednn_gives_the_same(tiny_folder, few, kind, monkeypatch):
    """Tiny models are below the sizes at which it serves."""

    def values():
        model = cc.load_model(tiny_folder(kind), device="cpu")
        edits = [way(every_edge(model)[::2], "corrupt") for way in (cc.only, cc.ablate)]
        edits.append(cc.ablate("L1H1") + cc.hook("blocks.0.hook_mlp_out", lambda x, hook: x / 2))
        found = [cc.score_edges(model, few), cc.screen(model, few), *(cc.logit_diff(model, few, e) for e in edits)]
        return np.concatenate([each.values.ravel() for each in found])

    usual = values()
    for name, value in [("onednn._FEWEST_WEIGHTS", 0), ("products._FEWEST_STEPS", 0), ("onednn.leads", lambda: True)]:
        monkeypatch.setattr(f"circuitcheck.engine.{name}", value)
    assert_close(values(), usual)
