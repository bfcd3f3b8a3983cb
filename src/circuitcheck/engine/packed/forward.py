"""The forward pass, on one flat list of rows with no padding."""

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
Turn = tuple[Tensor, Tensor] | None
"""A layer's rotary cosines and sines."""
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
    last_attention: dict[int | None, Attention]
    earlier: Mapping[Site, Tensor] = field(default_factory=dict)
    """The "keys" and "v" of the rows that come before the tree's, which are not run again."""

    @classmethod
    def of(cls, anatomy: Anatomy, network: Network, tree: Tree, last: Sequence[int] = ()) -> Rows:
        return cls(
            positions=anatomy.indices(tree.positions),
            attention={window: Attention(anatomy, tree, range(len(tree)), window) for window in network.windows},
            last=anatomy.indices(last) if last else None,
            last_attention={window: Attention(anatomy, tree, last, window) for window in network.windows if last},
        )

    def earlier_for(self, index: int, layer: Layer, heads: Sequence[int]) -> tuple[Tensor, Tensor] | None:
        if not self.earlier:
            return None
        return layer.pick(self.earlier["keys", index], heads), layer.pick(self.earlier["v", index], heads)


def untapped(site: Site, value: Tensor, held: Tensor | slice) -> Tensor:
    return value


def embed(anatomy: Anatomy, network: Network, noise: Noise, tree: Tree, rows: Rows, tap: Tap) -> Tensor:
    ids = np.array(tree.labels)
    tokens = noise.added_to(network.embedding[anatomy.indices(plain(ids))] * network.embedding_scale, ids)[None]
    return with_positions(network, rows, tap(("input", 0), tokens, ALL_ROWS))


def with_positions(network: Network, rows: Rows, x: Tensor) -> Tensor:
    return x if network.position_embedding is None else x + network.position_embedding[rows.positions]


def angles_of(layers: Sequence[Layer], like: Tensor, rows: Rows) -> list[Turn]:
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
    heard: Callable[[int], Sequence[int] | None] = lambda layer: None,
) -> Tensor:
    """Run layers `start` to `stop`. Where only some heads are `heard`, the tap gives the output of all the others.

    If `rows.last` is set, only those rows go on once no head is left to read the others.
    """
    stop = len(network.layers) if stop is None else stop
    heads = {index: range(network.n_heads) if (some := heard(index)) is None else some for index in range(start, stop)}
    final = max((index for index in heads if heads[index]), default=None)
    angles = angles_of(network.layers[start:stop], x, rows)
    held: Tensor | slice = ALL_ROWS
    if final is None and rows.last is not None:
        x, held = x[:, rows.last], rows.last
    for index, layer in enumerate(network.layers[start:stop], start):
        x = tap(("resid", index), x, held)
        last = rows.last if index == final else None
        z = _heads(network, rows, index, heads[index], x, angles[index - start], last, tap, patterns)
        if last is not None:
            x, held = x[:, last], last
        attended = x + layer.heads_output(tap(("z", index), z, held))
        neurons = layer.neurons(tap(("into mlp", index), x if network.parallel else attended, held))
        x = attended + tap(("mlp", index), layer.mlp_output(tap(("neuron", index), neurons, held)), held)
    return tap(("resid", stop), x, held)


def _heads(
    network: Network,
    rows: Rows,
    index: int,
    heads: Sequence[int],
    x: Tensor,
    turn: Turn,
    last: Tensor | None,
    tap: Tap,
    patterns: Patterns,
) -> Tensor:
    """The output of those heads, and zeros for the others; at every row, or at the `last` alone."""
    whole, held = network.layers[index], ALL_ROWS if last is None else last
    if not heads:
        return x.new_zeros(()).expand(1, x.shape[1], len(whole.q.weight))
    layer = whole.with_only(heads)
    attend, width = (rows.attention if last is None else rows.last_attention)[layer.window], len(layer.q.weight)
    earlier = rows.earlier_for(index, whole, heads)

    normed = layer.attention_norm(x)
    k = tap(("k", index), per_head(layer.k(normed), len(heads), width), ALL_ROWS)
    v = tap(("v", index), per_head(layer.v(normed), len(heads), width), ALL_ROWS)
    k = tap(("keys", index), ready_to_attend(layer, k, layer.k_norm, turn), ALL_ROWS)
    q = tap(("q", index), layer.q(normed[:, held]), held)
    q = tap(("queries", index), ready_to_attend(layer, q, layer.q_norm, turn_at(turn, held)), held)
    z = attend(layer, q, k, v, earlier)
    for chosen, donors, earlier_donors in patterns(index):
        before = earlier and (earlier_donors[..., width:], earlier[1])
        theirs = attend(layer, donors[:, held, :width], donors[..., width:], v, before)
        z = torch.where(chosen[:, held].repeat_interleave(layer.d_head, -1), theirs, z)
    return whole.spread(z, heads)


def turn_at(turn: Turn, rows: Tensor | slice) -> Turn:
    return turn and (turn[0][:, rows], turn[1][:, rows])


def ready_to_attend(layer: Layer, x: Tensor, norm: Norm | None, turn: Turn) -> Tensor:
    heads = x.unflatten(-1, (-1, layer.d_head))
    heads = norm(heads) if norm else heads
    if turn:
        cos, sin = (each[:, :, None] for each in turn)
        turned, kept = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
        first, second = turned.chunk(2, -1)
        heads = torch.cat([turned * cos + torch.cat([-second, first], -1) * sin, kept], -1)
    return heads.flatten(-2)
