"""The means that mean ablation puts in. Each pool's is taken once at a site, whichever jobs and pieces ask for it."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, product

import numpy as np
import torch
from torch import Tensor

from circuitcheck.engine.fills import Means
from circuitcheck.engine.jobs import Pool, Site
from circuitcheck.engine.run import Workspace
from circuitcheck.engine.store import Kept
from circuitcheck.engine.tensors import widened


def pool_means(space: Workspace, pools: Mapping[str, Pool], sites: Collection[Site], kept: Kept) -> Means:
    found = {pair: known for pair in product(pools, sites) if (known := kept.get(pair)) is not None}
    if missing := [pair for pair in product(pools, sites) if pair not in found]:
        new = {key: pools[key] for key, _ in missing}
        for site, table in _averaged(space, list(new.values()), {site for _, site in missing}).items():
            for key, own in zip(new, table.split(_sizes(new.values())), strict=True):
                found[key, site] = kept.once((key, site), own.clone)
    tables = {site: torch.cat([found[key, site] for key in pools])[None] for site in sites if pools}
    return Means(tables, dict(zip(pools, accumulate(_sizes(pools.values()), initial=0), strict=False)))


def _sizes(pools: Collection[Pool]) -> list[int]:
    """How many means each has."""
    return [len(pool[0].positions) for pool in pools]


def _averaged(space: Workspace, pools: Sequence[Pool], sites: set[Site]) -> dict[Site, Tensor]:
    """[mean, width], pool after pool. They share their batches, as a pool may hold only a few prompts."""
    run, anatomy = space.run, space.run.anatomy
    *starts, count = accumulate(_sizes(pools), initial=0)
    members = sorted((member, start) for pool, start in zip(pools, starts, strict=True) for member in pool)
    members.sort(key=lambda each: run.bucket(each[0].tokens))
    sums = {site: widened(anatomy.zeros(count, anatomy.widths[site])) for site in sites}

    sequences, sizes = [member.tokens for member, _ in members], [len(member.positions) for member, _ in members]
    for batch in Workspace(run, space.rows).batches(sequences, [size / 4 for size in sizes]):
        found, some = run.record(sequences[batch], sites), members[batch]
        rows = [np.take(path, member.positions) for path, (member, _) in zip(found.paths, some, strict=True)]
        sources = anatomy.indices(np.concatenate(rows))
        targets = anatomy.indices(np.concatenate([start + np.arange(len(member.positions)) for member, start in some]))
        shares = np.repeat([member.weight for member, _ in some], sizes[batch])
        weights = torch.from_numpy(shares)[:, None].to(next(iter(sums.values())), non_blocking=True)
        for site, total in sums.items():
            total.index_add_(0, targets, found.values[site][0, sources] * weights)
    return {site: total.to(anatomy.dtype) for site, total in sums.items()}
