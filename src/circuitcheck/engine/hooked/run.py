"""The hooked run's batches, each of prompts of one length, and its unedited passes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.hooked.bridge import Bridge, Reached
from circuitcheck.engine.hooked.rerun import HookedRerun
from circuitcheck.engine.hooked.rows import as_activation, as_rows, patterns_as_rows
from circuitcheck.engine.hooked.skipping import Skipper
from circuitcheck.engine.jobs import Case, Job, Site
from circuitcheck.engine.run import Need, Recording, Rerun, Run, Sources
from circuitcheck.engine.store import Kept
from circuitcheck.engine.tensors import at_initialisation, copied
from circuitcheck.prompts.tokens import Tokens


@dataclass(frozen=True)
class HookedRun(Run):
    name = "hooked"
    can_fork = False  # The model shapes its masks and rotations for the batch that it starts with.
    is_reentrant = False  # Hooks go on the model itself.

    anatomy: Anatomy
    bridge: Bridge
    skipper: Skipper
    recordings: Kept = field(default_factory=lambda: Kept(0))

    def remembering(self, limit: int) -> HookedRun:
        return replace(self, recordings=Kept(limit))

    @staticmethod
    def bucket(tokens: Tokens) -> int:
        return len(tokens)

    def rows_recorded(self, sequences: Sequence[Tokens]) -> list[int]:
        return [len(tokens) for tokens in sequences]

    def rows_rerun(self, cases: Sequence[Case]) -> list[int]:
        return [len(case.tokens) for case in cases]

    def record(
        self, sequences: Sequence[Tokens], sites: Collection[Site], gradients: bool = False, needs: Sequence[Need] = ()
    ) -> Recording:
        record = partial(self._record, sequences, sites, gradients)
        return record() if gradients else self.recordings.once((sequences, sorted(sites)), record)

    def _record(self, sequences: Sequence[Tokens], sites: Collection[Site], gradients: bool) -> Recording:
        distinct = sorted(sequences if gradients else dict.fromkeys(sequences), key=len)
        starts = np.cumsum([0, *map(len, distinct)]).tolist()
        paths = [list(range(start, start + len(tokens))) for start, tokens in zip(starts, distinct, strict=False)]

        def keep(site: Site, activation: Tensor) -> Tensor:
            if site[0] == "pattern":
                return patterns_as_rows(self.anatomy, activation, len(distinct[-1]))
            rows = as_rows(self.anatomy, site, activation)
            return rows.requires_grad_() if gradients else rows

        batches = [self._watch(list(same), sites, keep, gradients) for _, same in groupby(distinct, len)]
        if gradients:
            (values,) = batches
            return Recording(values, paths)
        path_of = dict(zip(distinct, paths, strict=True))
        values = {site: torch.cat([batch.pop(site) for batch in batches], 1) for site in sites}
        return Recording(values, [path_of[tokens] for tokens in sequences])

    def record_last(self, sequences: Sequence[Tokens], sites: Collection[Site]) -> dict[Site, Tensor]:
        def at_last(site: Site, activation: Tensor) -> Tensor:
            if site[0] == "pattern":  # [sequence, head, query, key]
                return activation[:, :, -1].mT.flatten(0, 1).to(self.anatomy.device, copy=True)
            return as_rows(self.anatomy, site, activation[:, -1:])[0].clone()

        return self._watch(sequences, sites, at_last)

    def needed_to_resume(self, cases: Sequence[Case], starts: set[int]) -> list[Need]:
        streams = {("resid", start) for start in starts if self.skipper.first_layer(start)}
        return [Need(streams, [case.tokens for case in cases])]

    def rerun(self, cases: Sequence[Case], job: Job, sources: Sequence[Sources], unedited: Recording) -> Rerun:
        return HookedRerun(self.anatomy, self.bridge, self.skipper, cases, job, np.concatenate(sources))

    def randomised(self, seed: int) -> HookedRun:
        model, generator = copied(self.bridge.model), torch.Generator().manual_seed(seed)
        for parameter in model.parameters():
            parameter.data = at_initialisation(parameter.data, generator)
        unembedding = replace(self.anatomy.unembedding, weight=model.unembed.original_component.weight.detach())
        return HookedRun(replace(self.anatomy, unembedding=unembedding, final_norm=None), Bridge(model), self.skipper)

    def _watch(
        self,
        sequences: Sequence[Tokens],
        sites: Collection[Site],
        keep: Callable[[Site, Tensor], Tensor],
        goes_on_with_it: bool = False,
    ) -> dict[Site, Tensor]:
        seen: dict[Site, Tensor] = {}

        def watch(site: Site, activation: Tensor, hook: Any) -> Tensor | None:
            seen[site] = keep(site, activation)
            if len(seen) == len(sites):
                raise Reached
            return as_activation(activation, seen[site]) if goes_on_with_it else None

        if sites:
            self.bridge.run(sequences, [(self.bridge.point(site), partial(watch, site)) for site in sites])
        return seen
