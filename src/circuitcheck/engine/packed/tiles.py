"""Attention by dense products. Queries go in *tiles*, each with the rows that it may look at."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.packed.network import Layer
from circuitcheck.engine.packed.tree import Visible, elsewhere, runs
from circuitcheck.engine.tensors import capped

_QUERIES_PER_TILE = 16
_FUSED_FROM = 64
"""From this many keys in a tile, torch's fused routine is as quick; on hundreds, several times quicker."""


class Gather:
    """Rows into tiles, head by head, in one copy."""

    def __init__(self, anatomy: Anatomy, rows: np.ndarray) -> None:
        """`rows` is [tile, row]."""
        self._rows, self._arange = anatomy.indices(rows), partial(torch.arange, device=anatomy.device)
        self._places: dict[tuple[int, ...], Tensor] = {}
        self.width = rows.shape[1]

    def __call__(self, x: Tensor, d_head: int) -> Tensor:
        """From [variant, row, head × d_head] to [tile, head, variant, row, d_head]."""
        variants, rows, heads = shape = (*x.shape[:2], x.shape[2] // d_head)
        if shape not in self._places:
            of_rows = self._arange(variants)[:, None] * rows + self._rows[:, None, None]
            self._places[shape] = of_rows * heads + self._arange(heads)[:, None, None]
        return _picked(x, self._places[shape], d_head)

    def back(self, z: Tensor, rows: int) -> Tensor:
        """The reverse, for tiles that hold the first `rows` rows in order."""
        if (shape := (*z.shape, rows)) not in self._places:
            places = self._arange(z[..., 0].numel()).view(z.shape[:-1])
            self._places[shape] = places.permute(2, 0, 3, 1).flatten(1, 2)[:, :rows].contiguous()
        return _picked(z, self._places[shape], z.shape[-1]).flatten(2)


def _picked(x: Tensor, places: Tensor, d_head: int) -> Tensor:
    return x.reshape(-1, d_head).index_select(0, places.view(-1)).view(*places.shape, d_head)


class Seen(NamedTuple):
    """What tiles attend to. Keys and values are [tile, head, variant, key, d_head]."""

    mask: Tensor
    """[tile, 1, 1, query, key], added to the scores."""
    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Tiles:
    queries: Gather
    own: Gather
    earlier: Gather
    """Rows that are not run again, and so are the same in every variant."""
    mask: Tensor
    """For a tile's own keys, and then its earlier ones."""

    @classmethod
    def of(cls, anatomy: Anatomy, visible: Visible, longest: int) -> Tiles:
        counts, rows = visible
        count = math.ceil(len(counts) / max(_QUERIES_PER_TILE, longest // 2))
        size = math.ceil(len(counts) / count)
        padded = np.arange(count * size).clip(max=len(counts) - 1)
        seeing = np.repeat(np.arange(len(padded)), counts[padded])
        seen = rows[runs((counts.cumsum() - counts)[padded], counts[padded])]
        is_own = seen >= 0
        own, own_mask = _keys(seeing[is_own], seen[is_own], count, size)
        earlier, earlier_mask = _keys(seeing[~is_own], elsewhere(seen[~is_own]), count, size)
        if earlier.shape[1] <= own.shape[1]:  # So few are copied for each variant, into room that is left for them.
            own = np.pad(own, ((0, 0), (0, earlier.shape[1])))
        gather, mask = partial(Gather, anatomy), np.concatenate([own_mask, earlier_mask], -1)
        return cls(gather(padded.reshape(count, size)), gather(own), gather(earlier), anatomy.upload(mask))

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor, earlier: tuple[Tensor, Tensor] | None) -> Tensor:
        width, variants = self.own.width, max(len(q), len(k), len(v))
        seen = [Seen(self.mask[..., :width], self.own(k, layer.d_head), self.own(v, layer.d_head))]
        if earlier and self.earlier.width:
            keys, values = (self.earlier(x, layer.d_head) for x in earlier)
            if width < self.mask.shape[-1]:
                seen.append(Seen(self.mask[..., width:], keys, values))
            else:
                room = slice(-self.earlier.width, None)
                seen[0].keys[..., room, :], seen[0].values[..., room, :] = keys, values
        is_long = len(seen) == 1 and width >= _FUSED_FROM
        way = _fused if is_long and q.is_cpu and not layer.score_cap else _stepwise
        return self.queries.back(way(layer, self.queries(q.expand(variants, -1, -1), layer.d_head), seen), q.shape[1])


def _keys(queries: np.ndarray, rows: np.ndarray, count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each tile's rows, and its mask, from pairs of a query and a row that it sees. `size` queries make a tile."""
    tiles, span = queries // size, rows.max(initial=0) + 1
    distinct, which = np.unique(tiles * span + rows, return_inverse=True)
    tile_of, keys = np.divmod(distinct, span)
    columns = np.arange(len(distinct)) - np.searchsorted(tile_of, tile_of)
    table = np.zeros((count, columns.max(initial=-1) + 1), np.int64)
    table[tile_of, columns] = keys
    mask = np.full((count, 1, 1, size, table.shape[1]), -np.inf, np.float32)
    mask[tiles, 0, 0, queries % size, columns[which]] = 0
    return table, mask


def _stepwise(layer: Layer, q: Tensor, seen: Sequence[Seen]) -> Tensor:
    def times(x: Tensor, y: Tensor) -> Tensor:
        if y.shape[2] > 1:
            return x @ y
        return (x.flatten(2, 3) @ y[:, :, 0]).unflatten(2, q.shape[2:4])  # One product for all variants.

    def scores(some: Seen) -> Tensor:
        products = times(q, some.keys.mT)
        if layer.score_cap:
            return some.mask + capped(products * layer.score_scale, layer.score_cap)
        return torch.add(some.mask, products, alpha=layer.score_scale)

    every = list(map(scores, seen))
    joined = torch.cat(every, -1) if len(every) > 1 else every[0]
    patterns = joined.softmax(-1).split([each.shape[-1] for each in every], -1)
    z, *rest = (times(pattern, some.values) for pattern, some in zip(patterns, seen, strict=True))
    return sum(rest, z)


def _fused(layer: Layer, q: Tensor, seen: Sequence[Seen]) -> Tensor:
    ((mask, keys, values),) = seen
    queries, keys, values = (x.expand(*q.shape[:3], -1, -1).flatten(1, 2) for x in (q, keys, values))
    z = functional.scaled_dot_product_attention(queries, keys, values, mask[:, 0].to(q), scale=layer.score_scale)
    return z.unflatten(1, q.shape[1:3])
