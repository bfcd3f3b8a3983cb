"""The matrix product that nearly all the time goes to, by the quickest exact routine that this machine has."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from circuitcheck.engine import onednn
lazy from circuitcheck.engine.tensor_cores import split_product

# Below this, setting up oneDNN's routine for a new shape costs more than it saves.
_FEWEST_STEPS = 2**21
# Below these, splitting the weight costs more than it saves, or starting three kernels from Python does.
_FEWEST_SPLIT_ROWS = 512
_FEWEST_SPLIT_STEPS = 2**32
_CUBLAS_ERROR = 5e-7
_CACHED_FLOATS = 2**18
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, laid_out: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`. The weight gets no gradient. `laid_out` is from `onednn.lay_out`."""
    if not (routine := _routine_for(x, weight)):
        return functional.linear(x, weight, bias)
    ready = weight if laid_out is None else laid_out
    return _Differentiable.apply(x, weight, bias, ready, routine) if x.requires_grad else routine(x, ready, bias)


def gelu_of_product(x: Tensor, weight: Tensor, bias: Tensor | None, laid_out: Tensor | None) -> Tensor:
    """The tanh form of GELU. The quicker routines take it before the product has gone out to memory."""
    if not x.requires_grad and (routine := _routine_for(x, weight)):
        return routine(x, weight if laid_out is None else laid_out, bias, gelu=True)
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
    if onednn.suits(weights) and weights[0].numel() * x.shape[1] >= _FEWEST_STEPS:
        each = [onednn.product(own, weights[index], None) for own, index in zip(x, which, strict=True)]
        return torch.stack(each, out=out)
    if list(which) != list(range(len(weights))):
        weights = weights[torch.tensor(which).to(weights.device, non_blocking=True)]
    return torch.bmm(x, weights.mT, out=out)


def quicker_routine(weight: Tensor, rows: int) -> Callable[..., Tensor] | None:
    """Than torch's default, for so many rows of input."""
    if not weight.is_cuda:
        return onednn.product if onednn.suits(weight) else None
    is_large = rows >= _FEWEST_SPLIT_ROWS and rows * weight.numel() >= _FEWEST_SPLIT_STEPS
    is_float32 = weight.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return split_product if is_large and is_float32 and tensor_cores_lead(weight.device) else None


@cache
def tensor_cores_lead(device: torch.device) -> bool:
    """On Hopper they have 15 times the float32 rate. A desktop's GPU has too little lead to repay three products."""
    if torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0):
        return False
    if fault := _fault_of_split(device):
        warnings.warn(f"products on {device} take torch's slower routine, as Triton's failed: {fault}", stacklevel=1)
    return not fault


def _fault_of_split(device: torch.device) -> str:
    """It is compiled on the spot, by a Triton that could reorder its sums."""
    x, weight = torch.from_numpy(np.random.default_rng(0).standard_normal((2, 64, 1024), np.float32)).to(device)
    exact = functional.linear(x.double(), weight.double(), weight[:, 0].double())
    try:
        error = float((split_product(x, weight, weight[:, 0]) - exact).norm() / exact.norm())
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton needs a C compiler and Python's headers, and torch lacks it on Windows.
        return f"{type(failure).__name__}: {failure}"
    return "" if error <= _CUBLAS_ERROR else f"its relative error was {error:.1e}"


def _routine_for(x: Tensor, weight: Tensor) -> Callable[..., Tensor] | None:
    return quicker_routine(weight, x.numel() // x.shape[-1]) if x.dtype == weight.dtype and x.numel() else None


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, ready: Tensor, routine: Any) -> Tensor:
        context.weight, context.routine = weight, routine
        return routine(x, ready, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return context.routine(gradient, context.weight.T, None), None, None, None, None
