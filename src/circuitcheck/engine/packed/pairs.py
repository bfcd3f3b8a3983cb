"""Attention one pair of a query and a key at a time. On short prompts that is quicker than gathering them in tiles."""

import warnings
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from circuitcheck.engine.packed.network import Layer
from circuitcheck.engine.packed.tree import Visible, elsewhere, runs
from circuitcheck.engine.tensors import capped

_FILTERS = Lock()
"""Threads share the warning filters, and each would put back the other's."""


class _Layout(NamedTuple):
    pattern: Tensor
    """Sparse, [query, key], each counted by variant, row and head. The earlier keys come first."""
    query_of: Tensor
    """For each pair."""


class Pairs:
    """For the CPU, in float32 or float64. Its backward pass is slow."""

    def __init__(self, visible: Visible) -> None:
        self._visible = visible
        self._layouts: dict[tuple[int, ...], _Layout] = {}

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor, earlier: tuple[Tensor, Tensor] | None) -> Tensor:
        variants = max(len(q), len(k), len(v))
        shape = (variants, q.shape[2] // layer.d_head, k.shape[1], earlier[0].shape[1] if earlier else 0)
        if shape not in self._layouts:
            self._layouts[shape] = self._layout(*shape, q)
        pattern, query_of = self._layouts[shape]
        starts = pattern.crow_indices()

        queries, keys, values = (x.expand(variants, -1, -1).reshape(-1, layer.d_head) for x in (q, k, v))
        if earlier:
            keys, values = (
                torch.cat([before.reshape(-1, layer.d_head), own])
                for before, own in zip(earlier, (keys, values), strict=True)
            )
        products = torch.sparse.sampled_addmm(pattern, queries, keys.T, beta=0, alpha=layer.score_scale)
        scores = capped(products.values(), layer.score_cap)

        def by_query(x: Tensor, reduce: str) -> Tensor:
            return torch.segment_reduce(x, reduce, offsets=starts, unsafe=True).index_select(0, query_of)

        weights = (scores - by_query(scores, "max")).exp_()
        weights = weights / by_query(weights, "sum")
        z = functional.embedding_bag(pattern.col_indices(), values, starts[:-1], mode="sum", per_sample_weights=weights)
        return z.view(variants, *q.shape[1:])

    def _layout(self, variants: int, heads: int, own: int, earlier: int, like: Tensor) -> _Layout:
        counts, rows = self._visible
        sizes = np.repeat(counts, heads)
        seen = rows[runs(np.repeat(counts.cumsum() - counts, heads), sizes)]
        is_own, head = seen >= 0, np.repeat(np.tile(np.arange(heads), len(counts)), sizes)
        in_first_variant = np.where(is_own, earlier + seen, elsewhere(seen)) * heads + head
        keys = in_first_variant + np.outer(np.arange(variants) * own * heads, is_own)
        sizes = np.tile(sizes, variants)
        starts, columns, query_of = (
            torch.from_numpy(each.astype(np.int32))
            for each in (np.append(0, sizes.cumsum()), keys.ravel(), np.repeat(np.arange(len(sizes)), sizes))
        )
        shape = (len(sizes), (earlier + variants * own) * heads)
        with _FILTERS, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks are implicitly)")
            pattern = torch.sparse_csr_tensor(
                starts, columns, like.new_zeros(keys.size), shape, device=like.device, check_invariants=False
            )
        return _Layout(pattern, query_of)
