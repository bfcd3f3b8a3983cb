"""Small operations on tensors that the whole engine uses."""

import copy
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """Half precision overflows in sums, and rounds a difference of large logits away."""
    return x.float() if x.element_size() == 2 else x


def capped(x: Tensor, cap: float | None) -> Tensor:
    """Gemma 2's soft cap."""
    return x if cap is None else (x / cap).tanh() * cap


def per_head(x: Tensor, n_heads: int, width: int) -> Tensor:
    """Widen keys or values that a group shares, so that each query head has its own copy."""
    group = width // x.shape[-1]
    return x if group == 1 else x.unflatten(-1, (n_heads // group, -1)).repeat_interleave(group, -2).flatten(-2)


def distance(found: Tensor, truth: Tensor) -> float:
    """The largest error of a vector along the last axis, relative to its size. NaN if either has overflowed."""
    found, truth = widened(found), widened(truth).to(found.device)
    return float(((found - truth).norm(dim=-1) / truth.norm(dim=-1).clamp(min=1e-20)).max())


def matches(found: Tensor, truth: Tensor) -> bool:
    """Whether two ways to take one short step differ by no more than rounding."""
    return found.shape == truth.shape and distance(found, truth) <= max(8 * torch.finfo(truth.dtype).eps, 1e-4)


def margins(x: Tensor) -> Tensor:
    """Exact sums of a matrix's bits, along each row and each column: small, and changed by any likely edit."""
    if x.ndim < 2:
        return x
    bits = x.detach().flatten(1).view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])
    return torch.cat([bits.sum(0), bits.sum(1)])


def map_tensors[T](value: T, change: Callable[[Tensor], Tensor]) -> T:
    """A copy of nested dataclasses, tuples and dicts with each tensor changed, in the order of their fields."""
    found: Any = value
    if isinstance(value, Tensor):
        found = change(value)
    elif isinstance(value, tuple):
        found = tuple(map_tensors(item, change) for item in value)
    elif isinstance(value, dict):
        found = {key: map_tensors(item, change) for key, item in value.items()}
    elif is_dataclass(value) and not isinstance(value, type):
        found = replace(value, **{f.name: map_tensors(getattr(value, f.name), change) for f in fields(value)})
    return found


def tensors_in(value: object) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def copied(model: Any) -> Any:
    """Some modules keep a tensor from their last pass, which `deepcopy` refuses if autograd made it."""
    kept = (each for module in model.modules() for each in vars(module).values() if isinstance(each, Tensor))
    return copy.deepcopy(model, {id(each): each.detach().clone() for each in kept if not each.is_leaf})


def at_initialisation(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """A matrix drawn from N(0, 0.02²), as at the start of training. Vectors stay as they are."""
    if tensor.ndim < 2:
        return tensor
    room = torch.from_numpy(np.empty(tensor.shape, np.float32))  # NumPy's huge pages are quicker to touch.
    return room.normal_(0, 0.02, generator=generator).to(tensor)
