"""oneDNN's float32 product, for the processors on which it is quicker than torch's default."""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor

# Below this, setting up oneDNN's routine for a new shape costs more than it saves.
_FEWEST_WEIGHTS = 2**16
_USUAL_ROWS = 1024


@cache
def leads() -> bool:
    """MKL, torch's default, keeps its AVX-512 routines for Intel's processors. A rule, as timing varies by run."""
    name = torch.cpu.get_capabilities().get("cpu_name", "")
    has_routine = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return has_routine and name.startswith("AMD") and torch.backends.cpu.get_cpu_capability() == "AVX512"


if leads():
    # oneDNN and torch each keep the code for their last 1,024 shapes, up to 500 MB. A pass needs far fewer.
    for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(_name, "128")


def suits(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _FEWEST_WEIGHTS and leads()


def lay_out(weight: Tensor) -> Tensor | None:
    """A copy in the order that oneDNN reads, if it serves. Without one, each product reorders the weight anew."""
    return torch.ops.mkldnn._reorder_linear_weight(_dense(weight), _USUAL_ROWS) if suits(weight) else None


def product(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    """`x @ weight.T + bias`, and then the tanh form of GELU if asked."""
    bias = None if bias is None else bias.contiguous()
    then: tuple[Any, ...] = ("gelu", [], "tanh") if gelu else ("none", [], "")
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), _dense(weight), bias, *then)


def _dense(weight: Tensor) -> Tensor:
    """oneDNN reads a matrix in either order, but is very slow on a slice of one, as GPT-2's queries are."""
    return weight if weight.is_mkldnn else weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
