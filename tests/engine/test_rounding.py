"""The allowance for rounding, against float64 and against kernels that round otherwise than this machine's."""

import numpy as np
import pytest
import torch
from helpers import tiny_model, tiny_tokenizer
from plain import Plain
from torch.utils._python_dispatch import TorchDispatchMode

import circuitcheck as cc
from circuitcheck.engine.packed import attention

EDITS = (None, cc.ablate("L1H0", "mean"), cc.patch("L0H1 L1MLP"))
aten = torch.ops.aten


class Tf32Kernels(TorchDispatchMode):
    """Whenever torch allows TF32, a product's factors are rounded to 11 significant bits."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_product = op.overloadpacket in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
        if is_product and torch.backends.mkldnn.matmul.fp32_precision == "tf32":
            args = (*args[:-2], *(torch.ldexp(m.half().float(), e) for m, e in map(torch.frexp, args[-2:])))
        return op(*args, **kwargs or {})


class OtherLastBits(TorchDispatchMode):
    """Steps that are as right as torch's, in the precision that they are asked for."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (aten._softmax.default, aten.cos.default, aten.sin.default):
            return op(args[0].double(), *args[1:]).to(args[0].dtype)
        return op(*args, **kwargs or {})


def logit_diffs(model, prompts):
    return np.array([cc.logit_diff(model, prompts, edit).values for edit in EDITS])


def with_large_logits(precision):
    """As in GPT-2, one large coordinate raises all logits alike, until the weights that read it are rounded."""
    own = tiny_model("gpt2")
    with torch.no_grad():
        own.transformer.ln_f.bias[0] = 300
        own.lm_head.weight[:, 0] = 3 + own.lm_head.weight[:, 0] / 100
    return cc.load_model(own, tokenizer=tiny_tokenizer(), device="cpu", precision=precision)


@pytest.fixture
def dense_attention(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(attention.Attention, "_is_sparse", False)


@pytest.mark.parametrize("kind", ["olmo2", "bloom", "mixtral"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_hooked_runs_allowance_covers_its_rounding(tiny_folder, mixed, kind, precision):
    model, exact = cc.load_model(tiny_folder(kind), device="cpu", precision=precision), Plain(tiny_folder(kind))
    exact.model.set_experts_implementation("eager")
    exact.model.double()
    error = abs(cc.logit_diff(model, mixed).values - list(map(exact.logit_diff, mixed))).max()
    assert error < model.rounding < 100 * error


@pytest.mark.parametrize("kind", ["gpt2", "neox", "llama", "bloom", "olmo2"])
def test_the_allowance_covers_tf32_though_no_kernel_used_it_on_loading(tiny_folder, mixed, kind, dense_attention):
    exact, model = (cc.load_model(tiny_folder(kind), device="cpu", precision=each) for each in ("float32", "tf32"))
    with Tf32Kernels():
        error = abs(logit_diffs(model, mixed) - logit_diffs(exact, mixed)).max()
    assert 10 * exact.rounding < error < model.rounding < 100 * error


def test_under_tf32_logits_are_still_read_in_float32(tiny_folder, mixed):
    model = cc.load_model(tiny_folder("gpt2"), device="cpu", precision="tf32")
    assert all(cc.measure(model, mixed, lambda logits, _: torch.backends.mkldnn.matmul.fp32_precision == "ieee"))


def test_under_tf32_a_rise_of_all_logits_alike_does_not_spoil_edge_scores(mixed, dense_attention):
    exact, model = (with_large_logits(each) for each in ("float32", "tf32"))
    truth = cc.score_edges(exact, mixed, metric="kl").values
    with Tf32Kernels():
        error = abs(cc.score_edges(model, mixed, metric="kl").values - truth).max()
    assert 0 < error < 0.006 * abs(truth).max()


@pytest.mark.parametrize("kind", ["bloom", "neox", "mixtral"])
def test_the_allowance_in_float64_covers_a_step_that_stays_in_float32(tiny_folder, mixed, kind):
    here, elsewhere = (cc.load_model(tiny_folder(kind), device="cpu", precision="float64") for _ in range(2))
    with OtherLastBits():
        theirs = logit_diffs(elsewhere, mixed)
    error = abs(logit_diffs(here, mixed) - theirs).max()
    assert error < here.rounding < 100 * error


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_the_allowance_covers_what_loading_rounds_off_the_unembedding(mixed, precision):
    exact, half = (with_large_logits(each) for each in ("float64", precision))
    error = abs(logit_diffs(half, mixed) - logit_diffs(exact, mixed)).max()
    assert error < half.rounding < 100 * error
