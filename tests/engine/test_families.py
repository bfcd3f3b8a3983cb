"""Each family, on each run that serves it, against plain transformers hooks."""

from functools import cache

import numpy as np
import pytest
import torch
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from plain import Plain

import circuitcheck as cc
from circuitcheck.measures.predictions import measure_each

PACKED = ["gpt2", "neox", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3"]
HOOKED_ONLY = ["olmo2", "bloom", "mpt", "falcon", "mixtral", "phi3", "opt", "gpt-neo", "gpt-j", "cohere", "granite"]
EVERY = [f"{kind}/packed" for kind in PACKED] + [f"{kind}/hooked" for kind in PACKED + HOOKED_ONLY]
GROUPED = [name for name in EVERY if name.startswith(("llama", "mistral", "qwen", "gemma", "mixtral"))]
HEADS = [(layer, "z", head) for layer in range(3) for head in range(4)]
each_family = pytest.mark.parametrize("name", EVERY)


@pytest.fixture(scope="module")
def load(tiny_folder):
    @cache
    def load(name, value_biases="raw"):
        kind, run = name.split("/")
        asked = "hooked" if run == "hooked" and kind in PACKED else None
        model = cc.load_model(tiny_folder(kind), device="cpu", run=asked, value_biases=value_biases)
        assert model.run == run
        return model, Plain(tiny_folder(kind))

    return load


@pytest.fixture(scope="module")
def some(mixed):
    """Two of one length, and one that is longer than every sliding window."""
    return mixed.take([2, 3, 8])


@each_family
def test_predictions(load, mixed, name):
    model, plain = load(name, "folded")
    logits = torch.stack([plain.run(row.text).logits[0, -1] for row in mixed])
    right, wrong = logits.softmax(-1).gather(1, torch.tensor(list(map(plain.answers, mixed)))).T
    assert_close(cc.logit_diff(model, mixed), list(map(plain.logit_diff, mixed)))
    assert_close(cc.prob_diff(model, mixed), right - wrong, 1e-6)
    assert_close(cc.measure(model, mixed, lambda logits, _: logits.max()), logits.max(-1).values)
    assert list(cc.top_token(model, mixed)) == [plain.tokenizer.decode(each.argmax()) for each in logits]


@each_family
@pytest.mark.parametrize("value_biases", ["raw", "folded"])
def test_zero_ablation_and_dla_in_each_convention(load, some, name, value_biases):
    model, plain = load(name, value_biases)
    zero = [plain.constant(layer) * (value_biases == "folded") for layer in range(3)]
    heads = cc.parse_parts("L0H1 L1H0 L1H3 L2H2")
    ablated = [plain.logit_diff(row, [plain.setting(head, zero[head.layer]) for head in heads]) for row in some]
    assert_close(cc.logit_diff(model, some, cc.ablate(heads)), ablated)

    def dla(row, layer, head):
        return plain.along_answer(row, layer, plain.of_head(plain.read(row.text, "z", layer)[-1] - zero[layer], head))

    expected = [[dla(row, layer, head) for layer, _, head in HEADS] for row in some]
    assert_close(cc.head_attribution(model, some), np.reshape(expected, (3, 3, 4)))
    assert model.stamp.value_biases == value_biases


@pytest.mark.parametrize("name", ["gpt2/packed", "qwen2/packed", "gpt-j/hooked", "bloom/hooked"])
def test_the_conventions_differ_and_hooks_follow_them(load, some, name):
    silence = cc.hook("blocks.1.attn.hook_z", lambda z, hook: z * (torch.arange(4) != 2)[:, None])
    found = []
    for value_biases in ("raw", "folded"):
        model, _ = load(name, value_biases)
        found.append(cc.logit_diff(model, some, cc.ablate("L1H2")))
        assert_close(cc.logit_diff(model, some, silence), found[-1])
    assert abs(found[0] - found[1]).max() > 2e-3


@each_family
def test_head_sweep(load, some, name):
    model, plain = load(name, "folded")

    def patched(row, head):
        return plain.logit_diff(row, [plain.setting(head, plain.read(row.text, "z", head[0]))], corrupted=True)

    expected = [[patched(row, head) - plain.logit_diff(row, corrupted=True) for head in HEADS] for row in some]
    assert_close(cc.patch_heads(model, some), np.reshape(expected, (3, 3, 4)))


@each_family
def test_a_mean_at_a_role_with_an_mlp_and_neurons(load, mixed, name):
    model, plain = load(name, "folded")
    pair, parts = mixed.take([4, 5]), cc.parse_parts("L0H2 L1MLP" + " L0N3 L2N7" * (not name.startswith("mixtral")))

    def ablated(row):
        means = [sum(plain.read(each.corrupted, kind, layer) for each in pair) / 2 for layer, kind, _ in parts]
        at = [plain.position(row, "object"), -1]
        return plain.logit_diff(row, [plain.setting(part, mean, at) for part, mean in zip(parts, means, strict=True)])

    assert_close(cc.logit_diff(model, pair, cc.ablate(parts, "mean", at="object last")), list(map(ablated, pair)))


@each_family
def test_attention_and_what_each_source_adds(load, some, name):
    model, plain = load(name)
    patterns = [torch.cat(plain.run(row.text, output_attentions=True).attentions)[:, :, -1] for row in some]
    expected = torch.stack([each[..., [0, -3]].sum(-1) for each in patterns])
    assert_close(cc.attention(model, some, to="first last-2"), expected, 1e-5)
    short = some.take([0, 1])
    parts = [cc.source_attribution(model, short, "L1H1", role) for role in ("first subject", "subject+1 object last")]
    assert_close(parts[0] + parts[1], cc.head_attribution(model, short)["L1H1"], 1e-5)


@each_family
def test_paths_to_the_logits(load, some, name):
    model, plain = load(name, "folded")

    def effect(row, head):
        patch = plain.setting(head, plain.read(row.text, "z", head[0]))
        after, before = (plain.read(row.corrupted, "written", head[0], hooks) for hooks in ([patch], []))
        change = (after - before) * getattr(plain.model.config, "residual_multiplier", 1)
        sent = plain.on("final", None, lambda resid: resid + change)
        return plain.logit_diff(row, [sent], corrupted=True) - plain.logit_diff(row, corrupted=True)

    expected = [[effect(row, head) for head in HEADS] for row in some]
    assert_close(cc.patch_heads(model, some, to="logits"), np.reshape(expected, (3, 3, 4)))


@each_family
def test_the_screen_is_the_slope_of_the_patch(load, some, name):
    model, plain = load(name, "folded")

    def slope(row):
        clean, corrupted = (plain.read(text, "z", 1) for text in (row.text, row.corrupted))
        share, (right, wrong) = torch.zeros((), requires_grad=True), plain.answers(row)
        patch = plain.setting((1, "z", 2), torch.lerp(corrupted, clean, share))
        logits = plain.run(row.corrupted, [patch], gradients=True).logits[0, -1]
        return torch.autograd.grad(logits[right] - logits[wrong], share)[0]

    assert_close(cc.screen(model, some)["L1H2"], list(map(slope, some)), 2e-5)


@pytest.mark.parametrize("name", GROUPED)
def test_under_grouped_queries_a_key_or_value_changes_for_one_head_only(load, some, name):
    model, plain = load(name, "folded")
    plain, parts = plain.ungrouped(), cc.parse_parts("L0H1.v L1H0.k L1H1.v L1H3.k L1H2.q L2H2.v")

    def patched(row, parts):
        hooks = [plain.setting(part, plain.read(row.text, part.kind, part.layer)) for part in parts]
        return plain.logit_diff(row, hooks, corrupted=True) - plain.logit_diff(row, corrupted=True)

    together, untouched = [patched(row, parts) for row in some], cc.hook("blocks.1.attn.hook_z", lambda z, hook: z)
    assert_close(cc.patch_heads(model, some, parts), [[patched(row, [part]) for part in parts] for row in some])
    assert_close(cc.patch_effect(model, some, cc.patch(parts)), together)
    assert_close(cc.patch_effect(model, some, cc.patch(parts) + untouched), together)


@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.parametrize("into", "qkv")
def test_a_path_into_one_head(load, some, name, into):
    model, plain = load(name, "folded")
    plain = plain.ungrouped()

    def effect(row):
        change = plain.read(row.text, "mlp", 0) - plain.read(row.corrupted, "mlp", 0)
        received = plain.read(row.corrupted, into, 2, [plain.on("resid", 2, lambda resid: resid + change)])
        hooks = [plain.setting((2, into, 1), received)]
        return plain.logit_diff(row, hooks, corrupted=True) - plain.logit_diff(row, corrupted=True)

    assert_close(cc.patch_receivers(model, some, "L0MLP", into)[f"L2H1.{into}"], list(map(effect, some)), 1e-5)


PARTS = [f"L{layer}H{head}{kind}" for layer in range(3) for head in (0, 1) for kind in ("", ".k", ".v")] + [
    "m1",
    "L0N2",
]


@given(
    kind=st.sampled_from(["qwen2", "gemma2"]),
    sets=st.lists(st.lists(st.sampled_from(PARTS), min_size=1, max_size=4), min_size=1, max_size=5),
    rows=st.lists(st.integers(0, 9), min_size=1, max_size=6),
    method=st.sampled_from(["zero", "mean", "resample", "corrupt"]),
    at=st.sampled_from([None, "object", "last", "first subject"]),
)
def test_both_runs_give_any_job_the_same_meaning(load, mixed, kind, sets, rows, method, at):
    edits = [cc.ablate(parts, method, at=at) for parts in sets]
    packed, hooked = (
        measure_each(load(f"{kind}/{run}")[0], mixed.take(rows), "logit", edits) for run in ("packed", "hooked")
    )
    np.testing.assert_allclose(packed, hooked, atol=3e-5)


def test_in_a_hybrid_only_some_layers_have_heads(load, some):
    model, plain = load("lfm2/hooked")
    sweep = cc.patch_heads(model, some)
    assert sweep.axes["layer"] == cc.head_attribution(model, some).axes["layer"] == (0, 2)
    patched = [
        plain.logit_diff(row, [plain.setting((2, "z", 1), plain.read(row.text, "z", 2))], corrupted=True)
        for row in some
    ]
    assert_close(sweep["L2H1"] + cc.measure(model, some, "logit", corrupted=True), patched)


def test_a_model_with_no_attention_is_still_scored(load, mixed):
    model, plain = load("mamba/hooked")
    assert_close(cc.logit_diff(model, mixed), list(map(plain.logit_diff, mixed)))


@pytest.mark.parametrize(
    ("kind", "measure", "message"),
    [
        (
            "mixtral",
            lambda m, p: cc.logit_diff(m, p, cc.ablate("L1N3")),
            "L1N3 has no meaning on this mixtral.*experts",
        ),
        ("mixtral", lambda m, p: cc.screen(m, p, "neurons"), "a screen of neurons has no meaning.*experts"),
        ("olmo2", lambda m, p: cc.patch_heads(m, p, "L1H0.q"), "L1H0.q has no meaning.*normalised across heads"),
        ("deepseek", lambda m, p: cc.patch_heads(m, p, "L1H0.v"), "L1H0.v has no meaning"),
        ("deepseek", lambda m, p: cc.ov_effect(m, p, "L1H0", "last"), "OV effect by source has no meaning"),
        ("gemma4", lambda m, p: cc.patch_heads(m, p, "L1H0.k"), "L1H0.k has no meaning.*are shared"),
        ("post-norm", cc.head_attribution, "DLA has no meaning on this openai-gpt.*sum of what its layers write"),
        ("post-norm", lambda m, p: cc.patch_heads(m, p, to="logits"), "path patching has no meaning"),
        ("gpt-oss", cc.head_attribution, "DLA with folded value biases.*a sink.*value_biases='raw'"),
        ("gpt-oss", lambda m, p: cc.ablation_effect(m, p, "L0H0"), "zero ablation with folded value biases"),
        ("lfm2", lambda m, p: cc.ablation_effect(m, p, "L1H0"), "L1H0 has no meaning.*layer 1 exposes no attention"),
        ("mamba", cc.patch_heads, "a sweep over heads has no meaning on this mamba"),
        ("mamba", lambda m, p: cc.attention(m, p, to="last"), "attention has no meaning"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(load, some, kind, measure, message):
    with pytest.raises(cc.CircuitcheckError, match=message):
        measure(load(f"{kind}/hooked", "folded")[0], some)


@pytest.mark.parametrize("kind", ["gpt-oss", "deepseek", "gemma4", "post-norm"])
def test_what_is_not_refused_on_those_is_exact(load, some, kind):
    model, plain = load(f"{kind}/hooked")
    expected = [plain.logit_diff(row, [plain.setting((1, "z", 2), 0)]) for row in some]
    assert_close(cc.logit_diff(model, some, cc.ablate("L1H2")), expected)


def test_a_soft_cap_is_named_in_dla(load, some):
    assert cc.head_attribution(load("gemma2/packed")[0], some).label == "DLA, before the soft cap"


@pytest.mark.parametrize("name", ["qwen3/packed", "olmo2/hooked"])
def test_random_weights_are_seeded_and_leave_the_model_alone(load, mixed, name):
    model, plain = load(name)
    first, again, other = (cc.untrained_logit_diff(model, mixed, 2, seed).values for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert abs(first - other).min() > 0
    assert abs(first).max() < 1
    assert_close(
        cc.measure(model, mixed, lambda logits, _: logits[5]), [plain.run(t).logits[0, -1, 5] for t in mixed.texts]
    )
