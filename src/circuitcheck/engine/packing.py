"""Packing prompts into rows: one row per distinct prefix, and none for padding.

A token's activations depend only on the tokens up to it, so prompts that begin alike share rows. Matrix products
see one flat list of rows; attention sees small blocks of them, each with the rows that it may look at.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from circuitcheck.engine.network import Network

_QUERIES_PER_BLOCK = 16


class Tree:
    """Distinct prefixes, numbered in the order they are met."""

    def __init__(self) -> None:
        self._rows: dict[tuple[int, Hashable], int] = {}
        self.labels: list[Hashable] = []
        self.positions: list[int] = []
        self.paths: list[list[int]] = []
        """For each row, the rows of a prompt that passes through it."""

    def __len__(self) -> int:
        return len(self.labels)

    def add(self, labels: Iterable[Hashable], after: Sequence[int] = (), share: bool = True) -> list[int]:
        """The rows of one more prompt. `after` is a prefix whose rows are kept elsewhere, numbered below zero."""
        path = list(after)
        for label in labels:
            row = self._rows.setdefault((path[-1] if path else -1, label), len(self)) if share else len(self)
            if row == len(self):
                self.labels.append(label)
                self.positions.append(len(path))
                self.paths.append(path)
            path.append(row)
        return path


@dataclass(frozen=True)
class Keys:
    """The rows that each block of queries may attend to."""

    rows: Tensor
    """[block × key]"""
    mask: Tensor
    """[block, 1, 1, query, key], added to the scores."""

    @classmethod
    def of(cls, network: Network, seen: Sequence[Sequence[int]], size: int) -> Keys:
        """`seen` lists the rows for each query, and `size` queries make a block."""
        blocks = []
        for start in range(0, len(seen), size):
            paths = seen[start : start + size]
            keys, columns = np.unique(np.fromiter(chain.from_iterable(paths), np.int64), return_inverse=True)
            blocks.append((keys, np.repeat(np.arange(size), [len(path) for path in paths]), columns))
        table = np.zeros((len(blocks), max(len(keys) for keys, _, _ in blocks)), np.int64)
        mask = np.full((len(blocks), 1, 1, size, table.shape[1]), -np.inf, np.float32)
        for block, (keys, queries, columns) in enumerate(blocks):
            table[block, : len(keys)] = keys
            mask[block, 0, 0, queries, columns] = 0
        return cls(indices(network, table.ravel()), upload(network, mask))


@dataclass(frozen=True)
class Blocks:
    own: Keys
    earlier: Keys
    """Rows before the first edit. They are the same in every variant, so they are never copied per variant."""

    @classmethod
    def of(cls, network: Network, tree: Tree, queries: Sequence[int]) -> Blocks:
        count = math.ceil(len(queries) / max(_QUERIES_PER_BLOCK, max(tree.positions) // 2))
        size = math.ceil(len(queries) / count)
        padded = [*queries, *[queries[-1]] * (count * size - len(queries))]
        seen = [tree.paths[row][: tree.positions[row] + 1] for row in padded]
        own = [[row for row in path if row >= 0] for path in seen]
        earlier = [[~row for row in path if row < 0] for path in seen]
        return cls(Keys.of(network, own, size), Keys.of(network, earlier, size))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, earlier: tuple[Tensor, Tensor] | None, n_heads: int, scale: float
    ) -> Tensor:
        """Each is [variant, row, head × d_head], with 1 for variants that do not differ yet."""
        count, *_, size, _ = self.own.mask.shape
        variants, queries = max(len(q), len(k), len(v)), q.shape[1]

        def by_block(x: Tensor) -> Tensor:
            """To [block, head, variant, row, d_head]."""
            return x.unflatten(1, (count, -1)).unflatten(-1, (n_heads, -1)).permute(1, 3, 0, 2, 4)

        def times(x: Tensor, y: Tensor) -> Tensor:
            if y.shape[2] > 1:
                return x @ y
            return (x.flatten(2, 3) @ y[:, :, 0]).unflatten(2, (variants, size))  # One product for all variants.

        q = by_block(functional.pad(q, (0, 0, 0, count * size - queries)).expand(variants, -1, -1)).contiguous()
        sources = [(self.own, k, v), *([(self.earlier, *earlier)] if earlier else [])]
        scores = [
            torch.add(keys.mask, times(q, by_block(k.index_select(1, keys.rows)).contiguous().mT), alpha=scale)
            for keys, k, _ in sources
        ]
        patterns = torch.cat(scores, -1).softmax(-1).split([each.shape[-1] for each in scores], -1)
        z, *rest = (
            times(pattern, by_block(v.index_select(1, keys.rows)))
            for pattern, (keys, _, v) in zip(patterns, sources, strict=True)
        )
        return sum(rest, z).permute(2, 0, 3, 1, 4).reshape(variants, count * size, -1)[:, :queries].contiguous()


@dataclass(frozen=True)
class Rows:
    """A tree, on the device."""

    positions: Tensor
    blocks: Blocks
    last: Tensor | None
    """Each prompt's last row, if nothing else is wanted from the last layer."""
    last_blocks: Blocks | None

    @classmethod
    def of(cls, network: Network, tree: Tree, last: Sequence[int] = ()) -> Rows:
        return cls(
            positions=indices(network, tree.positions),
            blocks=Blocks.of(network, tree, range(len(tree))),
            last=indices(network, last) if last else None,
            last_blocks=Blocks.of(network, tree, last) if last else None,
        )


def indices(network: Network, values: object) -> Tensor:
    return upload(network, np.asarray(values, np.int64))


def upload(network: Network, array: np.ndarray) -> Tensor:
    """To the device, without waiting for it to finish its work. Floats take the network's precision."""
    dtype = network.embedding.dtype if array.dtype.kind == "f" else None
    return torch.from_numpy(array).to(network.device, dtype, non_blocking=True)


def new_tokens(sequences: Sequence[Sequence[int]]) -> list[int]:
    """How many rows each of these sorted sequences adds to a tree."""

    def shared(a: Sequence[int], b: Sequence[int]) -> int:
        return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))

    return [len(b) - shared(a, b) for a, b in pairwise([(), *sequences])]


def split_evenly(weights: Sequence[float], limit: float) -> list[slice]:
    """Consecutive runs of about equal weight, near the limit, so that no batch is left tiny."""
    total = np.cumsum(weights)
    count = math.ceil(total[-1] / limit)
    cuts = np.searchsorted(total, total[-1] * np.arange(1, count) / count, side="right")
    return [slice(start, stop) for start, stop in pairwise(sorted({0, *cuts.tolist(), len(weights)}))]
