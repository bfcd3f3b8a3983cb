"""The one forward pass. Every measurement is a `Tap` on it."""

import torch
from torch import Tensor

from circuitcheck.engine.network import Network
from circuitcheck.engine.packing import Rows, Tree, indices

Site = tuple[str, int]
"""A kind of activation and its layer."""


class Tap:
    """Sees, and may replace, each activation: [variant, row, width].

    The kinds are "resid", "q", "k", "v", then "queries" and "keys" (as attention uses them, after any
    rotation), "z", "neuron" and "mlp". One more "resid" follows the last layer.
    """

    def __call__(self, kind: str, layer: int, value: Tensor) -> Tensor:
        return value

    def earlier(self, layer: int) -> tuple[Tensor, Tensor] | None:
        """Keys and values of any rows that come before the ones being run."""
        return None


class Recorder(Tap):
    def __init__(self, sites: set[Site]) -> None:
        self._sites = sites
        self.seen: dict[Site, Tensor] = {}

    def __call__(self, kind: str, layer: int, value: Tensor) -> Tensor:
        if (kind, layer) in self._sites:
            self.seen[kind, layer] = value
        return value


def embed(network: Network, tree: Tree, rows: Rows) -> Tensor:
    x = network.embedding[indices(network, tree.labels)]
    if network.position_embedding is not None:
        x = x + network.position_embedding[rows.positions]
    return x[None]


def forward(network: Network, rows: Rows, x: Tensor, tap: Tap, start: int = 0, stop: int | None = None) -> Tensor:
    """Run layers `start` to `stop`. If `rows.last` is set, only those rows leave the last layer."""
    stop = network.n_layers if stop is None else stop
    angles = network.rotary(x, rows.positions[None]) if network.rotary else None
    last = rows.last if stop == network.n_layers else None
    if start == stop and last is not None:
        x = x[:, last]
    for layer in range(start, stop):
        block, blocks = network.blocks[layer], rows.blocks
        x = tap("resid", layer, x)
        normed = block.attention_norm(x)
        k = tap("k", layer, network.per_head(block.k(normed)))
        v = tap("v", layer, network.per_head(block.v(normed)))
        k = tap("keys", layer, _rotate(network, k, angles))
        if layer == stop - 1 and last is not None and rows.last_blocks:
            x, normed, blocks = x[:, last], normed[:, last], rows.last_blocks
            angles = angles and (angles[0][:, last], angles[1][:, last])
        q = tap("queries", layer, _rotate(network, tap("q", layer, block.q(normed)), angles))
        z = tap("z", layer, blocks.attend(q, k, v, tap.earlier(layer), network.n_heads, block.score_scale))
        attended = x + block.o(z)
        neurons = tap("neuron", layer, block.neurons(x if network.parallel else attended))
        x = attended + tap("mlp", layer, block.down(neurons))
    return tap("resid", stop, x)


def is_narrowed(network: Network, kind: str, layer: int) -> bool:
    """Whether an activation has only the rows in `Rows.last`."""
    return layer >= network.n_layers - (kind in ("q", "queries", "z", "neuron", "mlp"))


def _rotate(network: Network, x: Tensor, angles: tuple[Tensor, Tensor] | None) -> Tensor:
    if angles is None:
        return x
    cos, sin = (angle[:, :, None] for angle in angles)
    heads = x.unflatten(-1, (network.n_heads, -1))
    turned, kept = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
    first, second = turned.chunk(2, -1)
    return torch.cat([turned * cos + torch.cat([-second, first], -1) * sin, kept], -1).flatten(-2)
