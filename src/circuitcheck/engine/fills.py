"""The values that edits put in: zeros, a pool's means, or a donor's activations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from circuitcheck.engine.forward import Site, Tap, embed, forward
from circuitcheck.engine.jobs import Case, Job, Pool
from circuitcheck.engine.network import Network, widened
from circuitcheck.engine.packing import Rows, Tree, indices
from circuitcheck.engine.workspace import Workspace

UNEDITED = -1


@dataclass(frozen=True)
class Means:
    tables: dict[Site, Tensor] = field(default_factory=dict)
    """[1, mean, width], pool after pool."""
    starts: dict[str, int] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.tables.values())


def pool_means(space: Workspace, pools: Mapping[str, Pool], sites: set[Site]) -> Means:
    network = space.network
    *firsts, count = accumulate((len(pool[0].positions) for pool in pools.values()), initial=0)
    starts = dict(zip(pools, firsts, strict=True))
    members = sorted((member, starts[key]) for key, pool in pools.items() for member in pool)
    sums = {site: widened(network.embedding.new_zeros(count, network.width(site[0]))) for site in sites}

    class Summer(Tap):
        def __call__(self, kind: str, layer: int, value: Tensor) -> Tensor:
            if (kind, layer) in sums:
                sums[kind, layer].index_add_(0, targets, value[0, sources] * weights)
            return value

    sizes = [len(member.positions) / 4 for member, _ in members]
    for batch in Workspace(network, space.rows).batches([member.tokens for member, _ in members], sizes):
        tree, some = Tree(), members[batch]
        sources = indices(network, np.concatenate([np.take(tree.add(m.tokens), m.positions) for m, _ in some]))
        targets = indices(network, np.concatenate([start + np.arange(len(m.positions)) for m, start in some]))
        shares = np.repeat([m.weight for m, _ in some], [len(m.positions) for m, _ in some])
        weights = torch.from_numpy(shares)[:, None].to(next(iter(sums.values())), non_blocking=True)
        rows = Rows.of(network, tree)
        forward(network, rows, embed(network, tree, rows), Summer(), stop=max(layer for _, layer in sites) + 1)
    return Means({site: total.to(network.embedding)[None] for site, total in sums.items()}, starts)


def source_rows(case: Case, donors: Tree, means: Means) -> list[list[int]]:
    """For each slot and position: its value's row in `donors` or among the means, or else UNEDITED."""
    found = []
    for placement in case.placements:
        path, start = donors.add(placement.donor), means.starts.get(placement.pool, 0)
        rows = [UNEDITED] * len(case.tokens)
        for at, source in zip(placement.positions, placement.sources or placement.positions, strict=True):
            rows[at] = path[source] if path else start + source
        found.append(rows)
    return found


class Fills:
    def __init__(
        self, network: Network, job: Job, sources: np.ndarray, donors: Mapping[Site, Tensor], means: Means
    ) -> None:
        """`sources` is [row, slot], from `source_rows`."""
        self._network, self._kinds, self._tables = network, job.fills, {"donor": donors, "mean": means.tables}
        by_slot = indices(network, sources).T
        self.edited = (by_slot != UNEDITED)[..., None]
        """[slot, row, 1]"""
        self._sources = by_slot.clamp(min=0)
        self._made: dict[tuple[int, Site], Tensor] = {}

    def __call__(self, slot: int, site: Site) -> Tensor:
        """[1, row, width]"""
        if self._kinds[slot] == "zero":
            return self._network.embedding.new_zeros(1, self._sources.shape[1], 1)
        if (slot, site) not in self._made:
            self._made[slot, site] = self._tables[self._kinds[slot]][site][:, self._sources[slot]]
        return self._made[slot, site]
