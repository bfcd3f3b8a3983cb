"""Attention over a tree's rows, in whichever way is quicker for them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.packed.network import Layer
from circuitcheck.engine.packed.pairs import Pairs
from circuitcheck.engine.packed.tiles import Tiles
from circuitcheck.engine.packed.tree import Tree
from circuitcheck.engine.tensors import capped

_FEW_KEYS = 32
"""For each query, on average. Up to this many, gathering tiles costs more than their products save."""
_PAIR_COST = 4
"""In places of a tile, which also holds the keys that only its other queries see."""


class Attention:
    def __init__(self, anatomy: Anatomy, tree: Tree, queries: Sequence[int], window: int | None) -> None:
        self._anatomy, self._visible = anatomy, tree.visible(queries, window)
        self._pairs, self._longest = Pairs(self._visible), max(tree.positions)

    def __call__(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor, earlier: tuple[Tensor, Tensor] | None) -> Tensor:
        """Each is [variant, row, head × d_head]. `earlier` is the keys and values of the rows kept elsewhere."""
        can_pair = q.is_cpu and q.element_size() > 2 and not q.requires_grad
        return (self._pairs if can_pair and self._is_sparse else self._tiles).attend(layer, q, k, v, earlier)

    @cached_property
    def _is_sparse(self) -> bool:
        keys = float(self._visible.counts.mean())
        return keys <= _FEW_KEYS or keys * _PAIR_COST < self._tiles.mask.shape[-1]

    @cached_property
    def _tiles(self) -> Tiles:
        return Tiles.of(self._anatomy, self._visible, self._longest)


class LastPatterns:
    """Attention from the last token of each path, which neither way holds in that form."""

    def __init__(self, anatomy: Anatomy, paths: Sequence[Sequence[int]]) -> None:
        lengths = [len(path) for path in paths]
        self._shape = (len(paths), max(lengths), anatomy.n_heads)
        self._rows = anatomy.indices(np.concatenate(paths))
        self._path = anatomy.indices(np.repeat(np.arange(len(paths)), lengths))
        self._position = anatomy.indices(np.concatenate([np.arange(length) for length in lengths]))
        self._steps_back = anatomy.indices(np.concatenate([np.arange(length)[::-1] for length in lengths]))

    def __call__(self, layer: Layer, queries: Tensor, keys: Tensor) -> Tensor:
        """From [path, width] and [row, width] to [token, head]."""
        products = queries.index_select(0, self._path).mul_(keys.index_select(0, self._rows))
        found = capped(products.unflatten(-1, (self._shape[-1], -1)).sum(-1) * layer.score_scale, layer.score_cap)
        if layer.window:
            found = found.masked_fill(self._steps_back[:, None] >= layer.window, -torch.inf)
        scores = found.new_full(self._shape, -torch.inf)
        scores[self._path, self._position] = found
        return scores.softmax(1)[self._path, self._position]
