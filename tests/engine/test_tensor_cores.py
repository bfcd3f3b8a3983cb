"""The split product against float64: on a Hopper GPU, and elsewhere in Triton's interpreter, which rounds as a CPU."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import circuitcheck as cc
from circuitcheck.engine import products
from circuitcheck.engine.devices import matmul_precision
from circuitcheck.engine.tensors import distance

split_product = pytest.importorskip("circuitcheck.engine.tensor_cores").split_product

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
needs_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="no Hopper GPU")
needs_kernels = pytest.mark.skipif(not (HAS_HOPPER or IS_INTERPRETED), reason="run by the interpreter's test")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to("cpu" if IS_INTERPRETED else "cuda")


def test_in_the_interpreter():
    """Triton chooses it as it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", "-k", "arithmetic", __file__]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


@pytest.mark.gpu
@needs_kernels
class TestArithmetic:
    @settings(max_examples=12)
    @given(
        shape=st.sampled_from([(3, 130, 70), (131, 5, 200), (20, 16, 1088)]),
        layout=st.sampled_from([lambda w: w, lambda w: w.T.contiguous().T, lambda w: w.repeat(1, 2)[:, : w.shape[1]]]),
        seed=st.integers(0, 99),
    )
    def test_rows_of_any_size_far_outside_float16s_range(self, shape, layout, seed):
        rows, columns, width = shape
        x = normal(rows, width, seed=seed) * 10 ** (5 * normal(rows, 1, seed=seed + 1))
        weight = layout(normal(columns, width, seed=seed + 2) * 10 ** (2 * normal(columns, 1, seed=seed + 3)))
        error = split_product(x, weight, None) - x.double() @ weight.double().T
        assert (error.abs() / (x.double().abs() @ weight.double().abs().T)).max() < 2e-7

    def test_small_values_count_beside_a_massive_one(self):
        """As in the residual stream at a first token."""
        x, weight = normal(4, 1152), normal(16, 1152, seed=1)
        x[:, 5], weight[:, 5] = 30_000, 0
        assert distance(split_product(x, weight, None), x.double() @ weight.double().T) < 5e-7

    def test_a_row_too_small_to_be_scaled_all_the_way(self):
        x, weight = normal(4, 128) * 1e-35, normal(16, 128, seed=1) * 1e25
        assert distance(split_product(x, weight, None), x.double() @ weight.double().T) < 5e-7

    @pytest.mark.filterwarnings("ignore:overflow encountered in exp")
    @pytest.mark.parametrize("scale", [0.01, 0.1, 30])
    def test_bias_and_gelu(self, scale):
        x, weight, bias = normal(2, 3, 128), normal(144, 128, seed=1) * scale, normal(288, seed=2)[::2]
        exact = x.double() @ weight.double().T + bias
        assert distance(split_product(x, weight, bias), exact) < 5e-7
        assert distance(split_product(x, weight, bias, gelu=True), functional.gelu(exact, approximate="tanh")) < 5e-7

    @pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
    def test_an_overflow_shows_and_stays_in_its_row(self):
        x, weight = normal(5, 128), normal(16, 128, seed=1)
        x[0, 3], x[1, 3], x[2] = torch.inf, torch.nan, 0
        found = split_product(x, weight, None)
        assert not found[:2].isfinite().any()
        assert not found[2].any()
        assert distance(found[3:], x[3:].double() @ weight.double().T) < 5e-7

    def test_gradients(self, monkeypatch):
        monkeypatch.setattr(products, "quicker_routine", lambda weight, rows: split_product)
        x, weight, back = normal(2, 3, 128).requires_grad_(), normal(16, 128, seed=1), normal(2, 3, 16, seed=2) * 1e-12
        (gradient,) = torch.autograd.grad(products.product(x, weight), x, back)
        assert distance(gradient, back.double() @ weight.double()) < 5e-7


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("signs", [torch.positive, torch.abs], ids=["mixed signs", "one sign"])
@pytest.mark.parametrize(("columns", "width"), [(768, 768), (3072, 768), (768, 3072), (50_257, 768)])
def test_a_large_product_has_less_error_than_cublas(columns, width, signs, request):
    """With one sign, every rounding toward zero goes the same way."""
    if width == 3072 and signs is torch.abs:
        request.applymarker(pytest.mark.xfail(reason="cuBLAS has less error on this shape; see docs/speed.md"))
    x, weight = signs(normal(8192, width)), signs(normal(columns, width, seed=1))
    exact = x.double() @ weight.double().T
    with matmul_precision(x.device, "float32"):
        assert (products.product(x, weight) - exact).norm() < (x @ weight.T - exact).norm()
        assert products.quicker_routine(weight, 100) is products.quicker_routine(weight.half(), len(x)) is None
    with matmul_precision(x.device, "tf32"):
        assert products.quicker_routine(weight, len(x)) is None


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bloom"])
def test_measurements_made_of_split_products_agree_with_the_cpu(tiny_folder, mixed, kind, monkeypatch):
    on_cpu, on_gpu = (cc.load_model(tiny_folder(kind), device=device) for device in ("cpu", "cuda"))
    calls = []
    monkeypatch.setattr(products, "_FEWEST_SPLIT_ROWS", 1)
    monkeypatch.setattr(products, "_FEWEST_SPLIT_STEPS", 1)
    monkeypatch.setattr(products, "split_product", lambda *a, **k: calls.append(1) or split_product(*a, **k))
    for measure in (cc.patch_heads, cc.screen, cc.head_attribution, cc.log_prob):
        assert_close(measure(on_gpu, mixed), measure(on_cpu, mixed))
    assert len(calls) > 50


def exactly(x, weight, bias):
    return functional.linear(x.double(), weight.double(), bias.double()).float()


def without_a_compiler(x, weight, bias):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(("capability", "leads"), [((9, 0), True), ((8, 9), False), ((12, 0), False)])
def test_which_gpus_get_it(capability, leads, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(products, "split_product", exactly)
    assert products.tensor_cores_lead.__wrapped__(torch.device("cpu")) == leads


@pytest.mark.parametrize(
    ("routine", "cause"),
    [
        (without_a_compiler, "RuntimeError: Failed to find C compiler"),
        (lambda *operands: exactly(*operands) * (1 - 2e-6), "relative error was 2.0e-06"),
        (lambda *operands: exactly(*operands) * torch.nan, "relative error was nan"),
    ],
)
def test_one_that_fails_or_is_inexact_is_not_used(routine, cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(products, "split_product", routine)
    with pytest.warns(UserWarning, match=cause):
        assert not products.tensor_cores_lead.__wrapped__(torch.device("cpu"))
