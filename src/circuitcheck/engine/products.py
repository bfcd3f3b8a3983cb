"""The matrix product that nearly all the time goes to, by the quickest exact routine that torch has here."""

import math
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Below this, setting up oneDNN's routine for a new shape costs more than it saves.
_FEWEST_WEIGHTS = 2**16
_FEWEST_STEPS = 2**21
_USUAL_ROWS = 1024
_CACHED_FLOATS = 2**18
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, laid_out: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`. The weight gets no gradient. `laid_out` is from `lay_out`."""
    if not _goes_to_onednn(x, weight):
        return functional.linear(x, weight, bias)
    ready = weight if laid_out is None else laid_out
    return _Differentiable.apply(x, weight, bias, ready) if x.requires_grad else _by_onednn(x, ready, bias)


def gelu_of_product(x: Tensor, weight: Tensor, bias: Tensor | None, laid_out: Tensor | None) -> Tensor:
    """The tanh form of GELU. oneDNN takes it before the product has left the CPU's cache."""
    if _goes_to_onednn(x, weight) and not x.requires_grad:
        return _by_onednn(x, weight if laid_out is None else laid_out, bias, ("gelu", [], "tanh"))
    x = product(x, weight, bias, laid_out)
    if x.requires_grad or not x.is_cpu or x.dtype != torch.float32:
        return functional.gelu(x, approximate="tanh")
    # The same function, as (1 + tanh u) / 2 = sigmoid 2u; torch's CPU tanh takes over three times as long.
    # It works in place, on slices that stay in the CPU's cache.
    scale = x.new_tensor(_GELU_SCALE)
    for some in x.view(-1).split(_CACHED_FLOATS):
        some.mul_(torch.addcmul(scale, some, some, value=0.044715 * _GELU_SCALE).mul_(some).sigmoid_())
    return x


def products(x: Tensor, weights: Tensor, which: Sequence[int], out: Tensor | None = None) -> Tensor:
    """[i, row, out]: each `x[i] @ weights[which[i]].T`, as for heads that have an input of their own."""
    if suits_onednn(weights) and weights[0].numel() * x.shape[1] >= _FEWEST_STEPS:
        each = [_by_onednn(own, weights[index], None) for own, index in zip(x, which, strict=True)]
        return torch.stack(each, out=out)
    if list(which) != list(range(len(weights))):
        weights = weights[torch.tensor(which).to(weights.device, non_blocking=True)]
    return torch.bmm(x, weights.mT, out=out)


def lay_out(weight: Tensor) -> Tensor | None:
    """A copy in the order that oneDNN reads, if it serves. Without one, each product reorders the weight anew."""
    return torch.ops.mkldnn._reorder_linear_weight(_dense(weight), _USUAL_ROWS) if suits_onednn(weight) else None


@cache
def onednn_leads() -> bool:
    """MKL, torch's default, keeps its AVX-512 routines for Intel's processors. A rule, as timing varies by run."""
    name = torch.cpu.get_capabilities().get("cpu_name", "")
    has_routine = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return has_routine and name.startswith("AMD") and torch.backends.cpu.get_cpu_capability() == "AVX512"


if onednn_leads():
    # oneDNN and torch each keep the code for their last 1,024 shapes, up to 500 MB. A pass needs far fewer.
    for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(_name, "128")


def suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _FEWEST_WEIGHTS and onednn_leads()


def _goes_to_onednn(x: Tensor, weight: Tensor) -> bool:
    return suits_onednn(weight) and x.dtype == weight.dtype and x.numel() > 0


def _dense(weight: Tensor) -> Tensor:
    """oneDNN reads a matrix in either order, but is very slow on a slice of one, as GPT-2's queries are."""
    return weight if weight.is_mkldnn else weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None, then: tuple[Any, ...] = ("none", [], "")) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), _dense(weight), bias, *then)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, ready: Tensor) -> Tensor:
        context.weight = weight
        return _by_onednn(x, ready, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _by_onednn(gradient, context.weight.T, None), None, None, None
