"""The forward pass, on one flat list of rows with no padding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.edits import ALL_ROWS
from circuitcheck.engine.jobs import Site
from circuitcheck.engine.noise import Noise
from circuitcheck.engine.packed.attention import Attention
from circuitcheck.engine.packed.network import Layer, Network
from circuitcheck.engine.packed.tree import Tree
from circuitcheck.engine.tensors import per_head
from circuitcheck.engine.weights import Norm
from circuitcheck.prompts.noise import plain

Tap = Callable[[Site, Tensor, Tensor | slice], Tensor]
"""Sees each activation and the rows that it holds, and returns the one to go on with.

Besides the engine's kinds it sees "queries" and "keys": "q" and "k" as attention uses them, normalised and rotated.
And "into mlp" is the stream as the MLP reads it.
"""
Patterns = Callable[[int], Iterable[tuple[Tensor, Tensor, Tensor]]]
"""For a layer: which rows and heads attend as a donor does; the donor's "queries" and "keys", side by side; and the
same for the earlier rows.
"""
ATTENDED = ("keys", "v")
"""What later rows need of earlier ones."""


@dataclass(frozen=True)
class Rows:
    """A tree, on the device."""

    positions: Tensor
    attention: dict[int | None, Attention]
    """For each size of sliding window."""
    last: Tensor | None
    """Each prompt's last row, if nothing else is wanted from the last layer."""
    last_attention: Attention | None
    earlier: Mapping[Site, Tensor] = field(default_factory=dict)
    """The "keys" and "v" of the rows that come before the tree's, which are not run again."""

    @classmethod
    def of(cls, anatomy: Anatomy, network: Network, tree: Tree, last: Sequence[int] = ()) -> Rows:
        return cls(
            positions=anatomy.indices(tree.positions),
            attention={window: Attention(anatomy, tree, range(len(tree)), window) for window in network.windows},
            last=anatomy.indices(last) if last else None,
            last_attention=Attention(anatomy, tree, last, network.layers[-1].window) if last else None,
        )


def untapped(site: Site, value: Tensor, held: Tensor | slice) -> Tensor:
    return value


def embed(anatomy: Anatomy, network: Network, noise: Noise, tree: Tree, rows: Rows, tap: Tap) -> Tensor:
    ids = np.array(tree.labels)
    tokens = noise.added_to(network.embedding[anatomy.indices(plain(ids))] * network.embedding_scale, ids)[None]
    return with_positions(network, rows, tap(("input", 0), tokens, ALL_ROWS))


def with_positions(network: Network, rows: Rows, x: Tensor) -> Tensor:
    return x if network.position_embedding is None else x + network.position_embedding[rows.positions]


def angles_of(layers: Sequence[Layer], like: Tensor, rows: Rows) -> list[tuple[Tensor, Tensor] | None]:
    """Each layer's rotary cosines and sines."""
    angles = {rotary: rotary(like, rows.positions[None]) for rotary in {layer.rotary for layer in layers} if rotary}
    return [angles[layer.rotary] if layer.rotary else None for layer in layers]


def forward(
    network: Network,
    rows: Rows,
    x: Tensor,
    tap: Tap,
    start: int = 0,
    stop: int | None = None,
    patterns: Patterns = lambda layer: (),
) -> Tensor:
    """Run layers `start` to `stop`. If `rows.last` is set, only those rows leave the last layer."""
    stop = len(network.layers) if stop is None else stop
    angles = angles_of(network.layers[start:stop], x, rows)
    held: Tensor | slice = ALL_ROWS
    if start == stop and rows.last is not None:
        x, held = x[:, rows.last], rows.last
    for index, layer in enumerate(network.layers[start:stop], start):
        attend, width, turn = rows.attention[layer.window], len(layer.q.weight), angles[index - start]
        earlier = (rows.earlier["keys", index], rows.earlier["v", index]) if rows.earlier else None

        x = tap(("resid", index), x, held)
        normed = layer.attention_norm(x)
        k = tap(("k", index), per_head(layer.k(normed), network.n_heads, width), held)
        v = tap(("v", index), per_head(layer.v(normed), network.n_heads, width), held)
        k = tap(("keys", index), ready_to_attend(layer, k, layer.k_norm, turn), held)
        if index == stop - 1 and rows.last is not None and rows.last_attention:
            held, attend = rows.last, rows.last_attention
            x, normed, turn = x[:, held], normed[:, held], turn and (turn[0][:, held], turn[1][:, held])
        q = tap(("q", index), layer.q(normed), held)
        q = tap(("queries", index), ready_to_attend(layer, q, layer.q_norm, turn), held)
        z = attend(layer, q, k, v, earlier)
        for chosen, donors, earlier_donors in patterns(index):
            before = earlier and (earlier_donors[..., width:], earlier[1])
            theirs = attend(layer, donors[:, held, :width], donors[..., width:], v, before)
            z = torch.where(chosen[:, held].repeat_interleave(width // network.n_heads, -1), theirs, z)
        z = tap(("z", index), z, held)
        attended = x + layer.heads_output(z)
        neurons = layer.neurons(tap(("into mlp", index), x if network.parallel else attended, held))
        x = attended + tap(("mlp", index), layer.mlp_output(tap(("neuron", index), neurons, held)), held)
    return tap(("resid", stop), x, held)


def ready_to_attend(layer: Layer, x: Tensor, norm: Norm | None, turn: tuple[Tensor, Tensor] | None) -> Tensor:
    heads = x.unflatten(-1, (-1, layer.d_head))
    heads = norm(heads) if norm else heads
    if turn:
        cos, sin = (each[:, :, None] for each in turn)
        turned, kept = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
        first, second = turned.chunk(2, -1)
        heads = torch.cat([turned * cos + torch.cat([-second, first], -1) * sin, kept], -1)
    return heads.flatten(-2)
