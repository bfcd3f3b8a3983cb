"""Views of a TransformerLens model's weights, in the one shape that the forward pass needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.parts import Part

_CACHED_FLOATS = 2**18
_WIDENED_ROWS = 8192
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)

T = TypeVar("T")


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    """[out, in]"""
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def precisely(self, x: Tensor) -> Tensor:
        """In float32 at least. Weights of half precision are widened a few rows at a time."""
        if self.weight.element_size() > 2:
            return self(x)
        found = torch.cat([x.float() @ rows.float().T for rows in self.weight.split(_WIDENED_ROWS)], -1)
        return found if self.bias is None else found + self.bias


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    centres: bool
    """LayerNorm subtracts the mean; RMSNorm does not."""

    def __call__(self, x: Tensor) -> Tensor:
        if self.centres:
            return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
        return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)

    def scale(self, x: Tensor) -> Tensor:
        return (self._centred(widened(x)).square().mean(-1) + self.eps).sqrt()

    def pull_back(self, direction: Tensor) -> Tensor:
        """The direction before the norm that reads what `direction` reads after it, up to the scale."""
        return self._centred(direction * self.weight)

    def _centred(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centres else x


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    q: Linear
    k: Linear
    v: Linear
    o: Linear
    score_scale: float
    mlp_norm: Norm
    up: Linear
    gate: Linear | None
    activation: Callable[[Tensor], Tensor]
    down: Linear

    def neurons(self, x: Tensor) -> Tensor:
        x = self.mlp_norm(x)
        return self.activation(self.gate(x)) * self.up(x) if self.gate else self.activation(self.up(x))


@dataclass(frozen=True)
class Network:
    embedding: Tensor
    position_embedding: Tensor | None
    rotary: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None
    blocks: tuple[Block, ...]
    final_norm: Norm
    unembedding: Linear
    n_heads: int
    parallel: bool
    """The MLP reads the block's input, not the attention's output."""

    @property
    def n_layers(self) -> int:
        return len(self.blocks)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def units(self, kind: str) -> int:
        return {"mlp": 1, "neuron": self.blocks[0].up.weight.shape[0]}.get(kind, self.n_heads)

    def width(self, kind: str) -> int:
        block = self.blocks[0]
        return {"mlp": block.down, "neuron": block.up}.get(kind, block.q).weight.shape[0]

    def check(self, part: Part) -> None:
        if part.layer >= self.n_layers:
            raise CircuitcheckError(f"{part} does not exist: this model has layers 0 to {self.n_layers - 1}")
        if part.unit >= (units := self.units(part.kind)):
            what = "neurons" if part.kind == "neuron" else "heads"
            raise CircuitcheckError(f"{part} does not exist: each layer has {what} 0 to {units - 1}")

    def per_head(self, x: Tensor) -> Tensor:
        """Give each query head its own copy of keys or values that a group shares."""
        group = self.width("q") // x.shape[-1]
        if group == 1:
            return x
        return x.unflatten(-1, (self.n_heads // group, -1)).repeat_interleave(group, -2).flatten(-2)

    def tensors(self) -> Iterator[Tensor]:
        found: list[Tensor] = []
        _map_tensors(self, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
        return iter(found)

    def map(self, change: Callable[[Tensor], Tensor]) -> Network:
        return _map_tensors(self, change)

    def randomised(self, seed: int) -> Network:
        """The same shape, with every matrix drawn from N(0, 0.02²) as at the start of training."""
        generator = torch.Generator().manual_seed(seed)
        return self.map(
            lambda tensor: (
                torch.empty(tensor.shape).normal_(0, 0.02, generator=generator).to(tensor)
                if tensor.ndim == 2
                else tensor
            )
        )


def read_network(bridge: Any) -> Network:
    """No weight is copied, so the engine and the bridge are one model."""
    config = bridge.cfg

    def linear(component: Any) -> Linear:
        module = component.original_component
        weight, bias = module.weight.detach(), _bias(module)
        return Linear(weight if isinstance(module, torch.nn.Linear) else weight.T, bias)  # GPT-2's Conv1D is [in, out].

    def norm(component: Any) -> Norm:
        module = component.original_component
        centres = isinstance(module, torch.nn.LayerNorm)
        return Norm(module.weight.detach(), _bias(module), module.eps if centres else module.variance_epsilon, centres)

    def block(source: Any) -> Block:
        attention, mlp = source.attn, source.mlp
        activation = getattr(mlp.original_component, "act_fn" if config.gated_mlp else "act")
        return Block(
            attention_norm=norm(source.ln1),
            q=linear(attention.q),
            k=linear(attention.k),
            v=linear(attention.v),
            o=linear(attention.o),
            score_scale=attention.original_component.scaling,
            mlp_norm=norm(source.ln2),
            up=linear(getattr(mlp, "in")),
            gate=linear(mlp.gate) if config.gated_mlp else None,
            activation=_tanh_gelu if config.act_fn in ("gelu_new", "gelu_pytorch_tanh") else activation,
            down=linear(mlp.out),
        )

    rotary = config.positional_embedding_type == "rotary"
    return Network(
        embedding=bridge.embed.original_component.weight.detach(),
        position_embedding=None if rotary else bridge.pos_embed.original_component.weight.detach(),
        rotary=bridge.rotary_emb.original_component if rotary else None,
        blocks=tuple(map(block, bridge.blocks)),
        final_norm=norm(bridge.ln_final),
        unembedding=linear(bridge.unembed),
        n_heads=config.n_heads,
        parallel=bool(config.parallel_attn_mlp),
    )


def fold_value_biases(network: Network) -> None:
    """Move the constant part of each head's value into the layer's output bias, in place.

    Attention sums to one, so the logits do not change. But "zero a head" and a head's DLA do: this is the convention
    of TransformerLens's processed weights, which published figures use. The bridge shares the weights, so hooks agree.
    """
    for block in network.blocks:
        if block.v.bias is None or block.o.bias is None:
            continue
        constant = block.v.bias.cpu().double()
        if block.attention_norm.bias is not None:
            constant = constant + block.v.weight.cpu().double() @ block.attention_norm.bias.cpu().double()
        block.o.bias.add_((block.o.weight.cpu().double() @ network.per_head(constant)).to(block.o.bias))
        block.v.bias.sub_(constant.to(block.v.bias))


def widened(x: Tensor) -> Tensor:
    """Half precision overflows in sums, and rounds a difference of large logits away."""
    return x.float() if x.element_size() == 2 else x


def converted(weights: T, dtype: torch.dtype) -> T:
    return _map_tensors(weights, lambda tensor: tensor.to(dtype))


def _bias(module: Any) -> Tensor | None:
    bias = getattr(module, "bias", None)
    return None if bias is None else bias.detach()


def _tanh_gelu(x: Tensor) -> Tensor:
    if x.requires_grad or x.device.type != "cpu" or x.dtype != torch.float32:
        return functional.gelu(x, approximate="tanh")
    # The same function, as (1 + tanh u) / 2 = sigmoid 2u; torch's CPU tanh takes over three times as long.
    # It works in place, on slices that stay in the CPU's cache.
    scale = x.new_tensor(_GELU_SCALE)
    for some in x.view(-1).split(_CACHED_FLOATS):
        some.mul_(torch.addcmul(scale, some, some, value=0.044715 * _GELU_SCALE).mul_(some).sigmoid_())
    return x


def _map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple):
        return tuple(_map_tensors(item, change) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: _map_tensors(getattr(value, f.name), change) for f in fields(value)})
    return value
