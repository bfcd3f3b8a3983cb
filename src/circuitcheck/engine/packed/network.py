"""A model's weights, in the one shape that the packed forward pass needs.

Verdict records hold a checksum of these tensors in the order of the fields, so a new field must be None for the
families that were here before it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.tensors import tensors_in
from circuitcheck.engine.weights import Linear, Norm, Unembedding

FAMILIES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text")
# Other kinds of rotary embedding change with the longest prompt in the batch.
_ROTARY_KINDS = {"default", "linear", "llama3", "yarn"}
_MOST_COPIED_BYTES = 500_000_000

Rotary = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a tensor of the wanted precision and the positions; gives cosines and sines."""


class Unpackable(Exception):
    """Why the packed run cannot serve a model."""


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    q: Linear
    k: Linear
    v: Linear
    o: Linear
    mlp_norm: Norm
    up: Linear
    gate: Linear | None
    down: Linear
    q_norm: Norm | None
    """Over one head's width, as is `k_norm`."""
    k_norm: Norm | None
    after_attention: Norm | None
    after_mlp: Norm | None
    activation: Callable[[Tensor], Tensor] | None
    """None is GELU by tanh, which is taken together with its product."""
    rotary: Rotary | None
    score_scale: float
    score_cap: float | None
    window: int | None
    """How many tokens a query sees, itself included."""
    d_head: int

    def keeping_copies(self, keeps: bool) -> Layer:
        own: dict[str, Any] = {k: replace(v, keeps_copy=keeps) for k, v in vars(self).items() if isinstance(v, Linear)}
        return replace(self, **own)

    def with_only(self, heads: Sequence[int]) -> Layer:
        """Its queries, keys and values are those heads' alone, each with its own."""
        if len(heads) == (count := len(self.q.weight) // self.d_head):
            return self
        q, k, v = (each.for_heads(heads, count, self.d_head) for each in (self.q, self.k, self.v))
        return replace(self, q=q, k=k, v=v)

    def pick(self, x: Tensor, heads: Sequence[int]) -> Tensor:
        """From [..., head × d_head] for all its heads to the same for those, which ascend."""
        each = x.split(self.d_head, -1)
        return x if len(heads) == len(each) else torch.cat([each[head] for head in heads], -1)

    def spread(self, x: Tensor, heads: Sequence[int]) -> Tensor:
        """The reverse, with zeros for the others."""
        if len(heads) == (count := len(self.q.weight) // self.d_head):
            return x
        own, none = dict(zip(heads, x.split(self.d_head, -1), strict=True)), torch.zeros_like(x[..., : self.d_head])
        return torch.cat([own.get(head, none) for head in range(count)], -1)

    def neurons(self, x: Tensor) -> Tensor:
        x, first = self.mlp_norm(x), self.gate or self.up
        active = self.activation(first(x)) if self.activation else first.then_gelu(x)
        return active * self.up(x) if self.gate else active

    def heads_output(self, z: Tensor) -> Tensor:
        return self.after_attention(self.o(z)) if self.after_attention else self.o(z)

    def mlp_output(self, neurons: Tensor) -> Tensor:
        return self.after_mlp(self.down(neurons)) if self.after_mlp else self.down(neurons)


@dataclass(frozen=True)
class Network:
    embedding: Tensor
    position_embedding: Tensor | None
    layers: tuple[Layer, ...]
    final_norm: Norm
    unembedding: Unembedding
    embedding_scale: float
    n_heads: int
    parallel: bool
    """The MLP reads the layer's input, not the attention's output."""

    @property
    def windows(self) -> set[int | None]:
        return {layer.window for layer in self.layers}


def read_network(bridge: Any, anatomy: Anatomy) -> Network:
    """The matrices are the bridge's own, so the packed and the hooked run are one model."""
    if anatomy.family not in FAMILIES:
        raise Unpackable(f"the packed run does not cover {anatomy.family}")
    if len({parameter.device for parameter in bridge.parameters()}) > 1:
        raise Unpackable("the model is spread over several devices")
    config, embed = bridge.original_model.config.get_text_config(), bridge.embed.original_component
    is_rotary = bridge.cfg.positional_embedding_type == "rotary"
    rotaries = _rotaries(bridge.rotary_emb.original_component, config) if is_rotary else [None] * anatomy.n_layers
    read_layer = partial(_read_layer, anatomy, config)
    return Network(
        embedding=embed.weight.detach(),
        position_embedding=None if is_rotary else bridge.pos_embed.original_component.weight.detach(),
        layers=tuple(map(read_layer, range(anatomy.n_layers), bridge.blocks, rotaries, strict=True)),
        final_norm=_known(anatomy.final_norm),
        unembedding=anatomy.unembedding,
        embedding_scale=float(torch.as_tensor(getattr(embed, "embed_scale", 1)).to(anatomy.dtype)),
        n_heads=anatomy.n_heads,
        parallel=bool(bridge.cfg.parallel_attn_mlp),
    )


def _read_layer(anatomy: Anatomy, config: Any, index: int, block: Any, rotary: Rotary | None) -> Layer:
    q, k, v = (_known(anatomy.readers.get((kind, index))) for kind in "qkv")
    heads, neurons = (_known(anatomy.writers.get((kind, index))) for kind in ("z", "neuron"))
    attention, mlp = block.attn.original_component, block.mlp.original_component
    one_head = anatomy.zeros(anatomy.widths["q", index] // anatomy.n_heads)
    activation = mlp.act_fn if hasattr(mlp, "act_fn") else mlp.act
    is_tanh_gelu = type(activation).__name__ in ("NewGELUActivation", "GELUTanh")
    layer = Layer(
        attention_norm=_known(q.norm),
        q=q.projection,
        k=k.projection,
        v=v.projection,
        o=heads.projection,
        mlp_norm=_known(Norm.of(block.ln2, anatomy.zeros(anatomy.widths["resid", index]))),
        up=_known(Linear.of(getattr(block.mlp, "in"))),
        gate=Linear.of(block.mlp.submodules.get("gate")),
        down=neurons.projection,
        q_norm=Norm.of(block.attn.submodules.get("q_norm"), one_head),
        k_norm=Norm.of(block.attn.submodules.get("k_norm"), one_head),
        after_attention=heads.norm,
        after_mlp=neurons.norm,
        activation=None if is_tanh_gelu else activation,
        rotary=rotary,
        score_scale=attention.scaling,
        score_cap=getattr(attention, "attn_logit_softcapping", None) if anatomy.family == "gemma2" else None,
        window=config.sliding_window if anatomy.family == "mistral" else getattr(attention, "sliding_window", None),
        d_head=len(one_head),
    )
    return layer.keeping_copies(sum(each.nbytes for each in tensors_in(layer)) * anatomy.n_layers <= _MOST_COPIED_BYTES)


def _rotaries(module: Any, config: Any) -> list[Rotary]:
    """For each layer. Gemma 3 has one for its sliding layers and one for the others."""
    is_by_type = isinstance(module.rope_type, dict)
    if odd := set(module.rope_type.values() if is_by_type else [module.rope_type]) - _ROTARY_KINDS:
        raise Unpackable(f"its {min(odd)!r} rotary embedding depends on the batch")
    if not is_by_type:
        return [module] * config.num_hidden_layers
    by_type = {kind: partial(module, layer_type=kind) for kind in config.layer_types}
    return [by_type[kind] for kind in config.layer_types]


def _known[T](weights: T | None) -> T:
    if weights is None:
        raise Unpackable("its layers are not built as its family's usually are")
    return weights
