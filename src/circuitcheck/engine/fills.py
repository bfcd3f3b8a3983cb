"""The values that edits put in: zeros, a pool's means, or a donor's activations."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.jobs import Case, Job, Site
from circuitcheck.prompts.tokens import Tokens

_UNEDITED = -1


@dataclass(frozen=True)
class Means:
    tables: dict[Site, Tensor] = field(default_factory=dict)
    """[1, mean, width], pool after pool."""
    starts: dict[str, int] = field(default_factory=dict)


def sources_of(case: Case, paths: Mapping[Tokens, list[int]], means: Means) -> list[tuple[int, ...]]:
    """For each position: its own recorded row, then for each slot its value's row there or among the means."""
    columns = [paths[case.tokens]]
    for placement in case.placements:
        rows = [_UNEDITED] * len(case.tokens)
        donor, start = paths[placement.donor] if placement.donor else None, means.starts.get(placement.pool, 0)
        for at, source in zip(placement.positions, placement.sources or placement.positions, strict=True):
            rows[at] = donor[source] if donor else start + source
        columns.append(rows)
    return list(zip(*columns, strict=True))


class Fills:
    def __init__(
        self, anatomy: Anatomy, job: Job, sources: np.ndarray, recorded: Mapping[Site, Tensor], means: Means
    ) -> None:
        """`sources` is [row, 1 + slot], from `sources_of`."""
        self._anatomy, self.job, self._tables = anatomy, job, {"donor": recorded, "mean": means.tables}
        columns = anatomy.indices(sources).T
        self._own_rows, self._sources = columns[0], columns[1:].clamp(min=0)
        self.edited = (columns[1:] != _UNEDITED)[..., None]
        """[slot, row, 1]"""
        self.everywhere = set(np.flatnonzero((sources[:, 1:] != _UNEDITED).all(0)).tolist())
        """The slots that edit every row."""
        self._made: dict[tuple[int, Site], Tensor] = {}

    def __call__(self, slot: int, site: Site) -> Tensor:
        """[1, row, width]"""
        if self.job.fills[slot] == "zero":
            return self._anatomy.zeros(1, len(self._own_rows), 1)
        if (slot, site) not in self._made:
            self._made[slot, site] = self._tables[self.job.fills[slot]][site][:, self._sources[slot]]
        return self._made[slot, site]

    def unedited(self, site: Site) -> Tensor:
        """[1, row, width]: what the rows held before any edit."""
        return self._tables["donor"][site][:, self._own_rows]
