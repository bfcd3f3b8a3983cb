"""Views of a model's projections and norms, in one form for every architecture."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from circuitcheck.engine import onednn
from circuitcheck.engine.products import gelu_of_product, product, products
from circuitcheck.engine.tensors import capped, matches, widened

_WORDS_AT_ONCE = 2048
_EPS_NAMES = ("eps", "variance_epsilon", "epsilon", "norm_eps")


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    """[out, in]. In a model that is spread over devices, it stays where it is and the input comes to it."""
    bias: Tensor | None
    keeps_copy: bool = field(default=False, kw_only=True)
    """Whether it may hold the weight a second time, for quicker products."""

    @classmethod
    def of(cls, component: Any) -> Linear | None:
        """From a part of a TransformerLens model, if that is a plain projection."""
        return cls.of_module(getattr(component, "original_component", None))

    @classmethod
    def of_module(cls, module: Any) -> Linear | None:
        if not isinstance(module, torch.nn.Linear | Conv1D):
            return None
        weight = module.weight.detach()
        return cls(weight if isinstance(module, torch.nn.Linear) else weight.T, _vector(module, "bias"))

    def __call__(self, x: Tensor) -> Tensor:
        return product(x.to(self.weight.device), self.weight, self.bias, self._laid_out).to(x.device)

    def then_gelu(self, x: Tensor) -> Tensor:
        return gelu_of_product(x, self.weight, self.bias, self._laid_out)

    def without_bias(self, x: Tensor) -> Tensor:
        return product(x.to(self.weight.device), self.weight, None, self._laid_out).to(x.device)

    def pull_back(self, direction: Tensor) -> Tensor:
        """The direction before the projection that reads what `direction` reads after it."""
        return product(direction.to(self.weight), self.weight.T).to(direction.device)

    def of_heads(self, x: Tensor, heads: Sequence[int], n_heads: int, d_head: int) -> Tensor:
        """[head, row, d_head], from an input for each."""
        own = self._groups(heads, n_heads, d_head)
        found = products(x, self.weight.unflatten(0, (-1, d_head)), own)
        return found if self.bias is None else found.add_(self.bias.view(-1, 1, d_head)[own])

    def for_heads(self, heads: Sequence[int], n_heads: int, d_head: int) -> Linear:
        """The projection to those heads alone, from one input."""

        def rows(x: Tensor) -> Tensor:
            return torch.cat([x.narrow(0, own * d_head, d_head) for own in self._groups(heads, n_heads, d_head)])

        return Linear(rows(self.weight), None if self.bias is None else rows(self.bias))

    def _groups(self, heads: Sequence[int], n_heads: int, d_head: int) -> list[int]:
        """Heads that share their keys or values use their group's."""
        return [head // (n_heads * d_head // len(self.weight)) for head in heads]

    @cached_property
    def _laid_out(self) -> Tensor | None:
        return onednn.lay_out(self.weight) if self.keeps_copy else None


@dataclass(frozen=True)
class Unembedding(Linear):
    scale: float = 1.0
    """Cohere and Granite multiply their logits by a constant."""
    cap: float | None = None

    def logits(self, states: Tensor) -> Tensor:
        """In float32 at least. Some words at a time if they must be widened, or go to MKL, which is slow on so many."""
        weight = self.weight
        if weight.element_size() > 2 and (onednn.suits(weight) or not weight.is_cpu):
            return self.finish(self(states))
        found = torch.cat([widened(states) @ widened(words).T for words in weight.split(_WORDS_AT_ONCE)], -1)
        return self.finish(found if self.bias is None else found.add_(self.bias))

    def finish(self, products: Tensor) -> Tensor:
        return capped(products if self.scale == 1 else products * self.scale, self.cap)


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    centres: bool
    """LayerNorm subtracts the mean; RMSNorm does not."""

    @classmethod
    def of(cls, component: Any, like: Tensor) -> Norm | None:
        """Each family has its own class, so try the known forms on a vector of the width and precision of `like`."""
        if (module := getattr(component, "original_component", None)) is None:
            return None
        weight, bias = _vector(module, "weight"), _vector(module, "bias")
        weight = like.new_ones(like.shape[-1]) if weight is None else weight
        if weight.shape != like.shape[-1:]:
            return None
        eps = next((getattr(module, name) for name in _EPS_NAMES if getattr(module, name, None) is not None), 1e-5)
        sample = torch.linspace(-1, 3, len(weight)).to(weight)[None]
        # Gemma stores its weights less one.
        for gain, centres in itertools.product([weight, widened(weight) + 1], [False, True]):
            norm = cls(gain.to(like.device), None if bias is None else bias.to(like.device), eps, centres)
            if matches(norm(sample.to(like)), module(sample)):
                return norm
        return None

    def __call__(self, x: Tensor) -> Tensor:
        wide = x.to(self.weight.dtype)
        bias = None if self.bias is None else self.bias.to(wide)
        if self.centres:
            return functional.layer_norm(wide, self.weight.shape, self.weight, bias, self.eps).to(x.dtype)
        normed = functional.rms_norm(wide, self.weight.shape, self.weight, self.eps)
        return (normed if bias is None else normed + bias).to(x.dtype)

    def scale(self, x: Tensor) -> Tensor:
        return (self.centred(widened(x)).square().mean(-1) + self.eps).sqrt()

    def pull_back(self, direction: Tensor) -> Tensor:
        """The direction before the norm that reads what `direction` reads after it, up to the scale."""
        return self.centred(direction * self.weight)

    def centred(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centres else x


@dataclass(frozen=True)
class Reader:
    """From the residual stream to a layer's queries, keys or values."""

    norm: Norm | None
    projection: Linear

    def __call__(self, resid: Tensor) -> Tensor:
        return self.projection(self.norm(resid) if self.norm else resid)


@dataclass(frozen=True)
class Writer:
    """From a layer's heads or neurons to what it adds to the residual stream."""

    projection: Linear
    norm: Norm | None
    """Gemma 2 and OLMo 2 normalise what they write."""
    scale: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        written = self.projection(x)
        return (self.norm(written) if self.norm else written) * self.scale

    def change(self, before: Tensor, after: Tensor) -> Tensor:
        if self.norm:
            return self(after) - self(before)
        return self.projection.without_bias(after - before) * self.scale

    def pull_back(self, direction: Tensor, x: Tensor) -> Tensor:
        """What reads `direction` among the heads or neurons, with the norm's scale held at that of `x`."""
        if self.norm:
            direction = self.norm.pull_back(direction) / self.norm.scale(self.projection(x))[..., None]
        return self.projection.pull_back(direction * self.scale)


def _vector(module: Any, name: str) -> Tensor | None:
    found = getattr(module, name, None)
    return found.detach() if isinstance(found, Tensor) else None
