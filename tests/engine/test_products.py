"""Our matrix products against float64, on whichever routine this machine has and on oneDNN's where that exists."""

from dataclasses import replace

import pytest
import torch

from circuitcheck.engine import onednn
from circuitcheck.engine.jobs import Case
from circuitcheck.engine.onednn import leads as leads_here
from circuitcheck.engine.products import gelu_of_product, product, products
from circuitcheck.engine.scores import log_probabilities
from circuitcheck.engine.tensors import distance, margins, matches
from circuitcheck.engine.weights import Unembedding
from circuitcheck.prompts.tokens import Answers


@pytest.fixture(params=[False, True], ids=["default", "oneDNN"], autouse=True)
def routine(request, monkeypatch):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(onednn, "leads", lambda: request.param)
    torch.manual_seed(0)


@pytest.mark.parametrize("layout", [lambda w: w[:300], lambda w: w.T.contiguous().T[:300], lambda w: w[::2]])
@pytest.mark.parametrize("copied", [False, True])
def test_values_and_gradients(layout, copied):
    weight, bias, x = layout(torch.randn(600, 256)), torch.randn(300), torch.randn(2, 7, 256, requires_grad=True)
    found = product(x, weight, bias, onednn.lay_out(weight) if copied else None)
    assert matches(found.detach(), (x.detach().double() @ weight.double().T + bias).float())
    (gradient,) = torch.autograd.grad(found, x, back := torch.randn_like(found))
    assert matches(gradient, (back.double() @ weight.double()).float())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(
    ("maker", "vectors", "leads"), [("AMD", "AVX512", True), ("AMD", "AVX2", False), ("Intel", "AVX512", False)]
)
def test_which_processors_get_onednn(maker, vectors, leads, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": f"{maker} processor"})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    assert leads_here.__wrapped__() == leads


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("scale", [0.01, 0.1, 3])
def test_gelu(scale, gradients):
    weight, bias, x = torch.randn(300, 256) * scale, torch.randn(300), torch.randn(2, 7, 256, requires_grad=gradients)
    exact = torch.nn.functional.gelu(x.detach().double() @ weight.double().T + bias, approximate="tanh")
    found = gelu_of_product(x, weight, bias, onednn.lay_out(weight))
    assert found.requires_grad == gradients
    assert distance(found.detach(), exact) < 2e-6


@pytest.mark.parametrize("cap", [None, 100.0])
def test_many_unlikely_words_all_count_against_a_likely_one(tiny, cap):
    """Each is under half the last bit of the likely one, so a running sum that holds that one would lose them."""
    weight, bias = torch.randn(50_000, 8) / 100, torch.full((50_000,), -17.5)
    bias[0] = 0
    anatomy = replace(tiny.anatomy, unembedding=Unembedding(weight, bias, cap=cap))
    states = torch.randn(1, 3, 8, requires_grad=True)
    found = log_probabilities(anatomy, states, [Case((0,), (), Answers((0, 1), ()))])

    logits = states.double() @ weight.double().T + bias
    exact = (logits if cap is None else (logits / cap).tanh() * cap).log_softmax(-1)[..., :2]
    assert (found - exact)[..., 0].abs().max() < 2e-6
    assert matches(*(torch.autograd.grad(each.sum(), states)[0] for each in (found, exact)))


@pytest.mark.parametrize("which", [[0, 1, 2], [2, 2, 0]])
def test_a_weight_for_each_input(which):
    x, weights = torch.randn(3, 90, 512), torch.randn(3, 64, 512)
    assert matches(products(x, weights, which), (x.double() @ weights[which].double().mT).float())


@pytest.mark.parametrize(
    "edit", [torch.neg, lambda w: w.flip(0), lambda w: w.flip(1), lambda w: w + 1e-6 * torch.eye(*w.shape)]
)
@pytest.mark.parametrize("layout", [lambda w: w, lambda w: w.T])
def test_the_sums_that_stand_for_a_gpus_weights_see_edits(edit, layout):
    weight = layout(torch.randn(8, 6))
    assert torch.equal(margins(weight), margins(weight.clone()))
    assert not torch.equal(margins(weight), margins(edit(weight)))
