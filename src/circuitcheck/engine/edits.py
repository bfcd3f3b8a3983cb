"""What an edit does to an activation, on either run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from circuitcheck.core.parts import HEAD_INPUTS, Part
from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.fills import Fills
from circuitcheck.engine.jobs import Change, Job, Site
from circuitcheck.engine.tensors import per_head, widened

Masks = dict[Site, dict[int, Tensor]]
"""For each site and slot, in order, [branch, 1, width]: which units are meant."""
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class Plan:
    """Variants that go through the model in one pass. Those that have not differed yet are one *branch*."""

    members: Tensor
    """Their places in the job."""
    start: int
    """The first layer that is run."""
    forks: dict[int, Tensor]
    """For a layer, the earlier branch that each branch continues."""
    masks: Masks
    """What is replaced."""
    vectors: dict[tuple[Site, int], Tensor]
    """For a site and slot that act along directions, [branch, row, width]. Other branches have zeros."""
    common: set[Change]
    """What every variant changes."""
    senders: Masks
    """For paths: whose change the receivers see."""
    branch_of: Tensor
    """The branch that each variant ends on."""
    n_branches: int

    @classmethod
    def of(cls, anatomy: Anatomy, job: Job, members: Sequence[int], start: int, can_fork: bool) -> Plan:
        chosen = [job.variants[member] for member in members]
        has_paths = any(variant.receivers for variant in chosen)
        kept_apart = has_paths or not can_fork
        branch_of = [0] * len(chosen)
        forks: dict[int, Tensor] = {}
        masks: Masks = {}
        vectors: dict[tuple[Site, int], Tensor] = {}
        for layer in sorted({change.part.layer for variant in chosen for change in variant.changed}):
            # Variants stay on one branch if they came on one, and have the same edits in this layer.
            keys = [
                (index if kept_apart else branch, tuple(each for each in variant.changed if each.part.layer == layer))
                for index, (branch, variant) in enumerate(zip(branch_of, chosen, strict=True))
            ]
            parents = dict(zip(keys, branch_of, strict=True))
            # A single branch needs no copies: it broadcasts against the masks.
            if max(branch_of) > 0 and list(parents.values()) != list(range(len(parents))):
                forks[layer] = anatomy.indices(list(parents.values()))
            masks |= _unit_masks(anatomy, [changes for _, changes in parents])
            vectors |= _vectors(anatomy, job, [changes for _, changes in parents])
            numbers = {key: number for number, key in enumerate(parents)}
            branch_of = [numbers[key] for key in keys]
        senders = _unit_masks(anatomy, [variant.changes for variant in chosen]) if has_paths else {}
        return cls(
            anatomy.indices(members),
            start,
            forks,
            masks,
            vectors,
            set(chosen[0].changed).intersection(*(variant.changed for variant in chosen)),
            senders,
            anatomy.indices(branch_of),
            max(branch_of) + 1,
        )


def _unit_masks(anatomy: Anatomy, branches: Sequence[Iterable[Change]]) -> Masks:
    chosen: dict[tuple[int, Site], np.ndarray] = {}
    for branch, changes in enumerate(branches):
        for (layer, kind, unit), slot, _ in changes:
            if (key := (slot, (kind, layer))) not in chosen:
                chosen[key] = np.zeros((len(branches), 1, anatomy.units((kind, layer))), bool)
            chosen[key][branch, 0, unit] = True
    masks: Masks = {}
    for (slot, site), units in sorted(chosen.items()):
        masks.setdefault(site, {})[slot] = anatomy.upload(units.repeat(anatomy.widths[site] // units.shape[-1], -1))
    return masks


def _vectors(anatomy: Anatomy, job: Job, branches: Sequence[Iterable[Change]]) -> dict[tuple[Site, int], Tensor]:
    found: dict[tuple[Site, int], np.ndarray] = {}
    for branch, changes in enumerate(branches):
        for (layer, kind, _), slot, along in (change for change in changes if change.along):
            if (key := ((kind, layer), slot)) not in found:
                found[key] = np.zeros((len(branches), *job.vectors[along].shape))
            found[key][branch] = job.vectors[along]
    fine = widened(anatomy.zeros())
    return {key: torch.from_numpy(rows).to(fine, non_blocking=True) for key, rows in found.items()}


class Editor:
    """Carries out one plan. A run shows it each activation, and goes on with what it returns."""

    def __init__(self, anatomy: Anatomy, plan: Plan, fills: Fills) -> None:
        self._anatomy, self.plan, self.fills = anatomy, plan, fills
        self._resid = self._sent = anatomy.zeros()
        for site in plan.senders:
            self._sent = self._sent + self._change_written(site)

    def edits_inside_heads(self, layer: int) -> bool:
        return any((kind, layer) in self.plan.masks for kind in (*HEAD_INPUTS, "pattern"))

    def heard(self, layer: int) -> list[int]:
        """The heads whose own output is left in place, at any row of any variant."""
        return [
            head
            for head in range(self._anatomy.n_heads)
            if self.plan.common.isdisjoint(Change(Part(layer, "z", head), slot) for slot in self.fills.everywhere)
        ]

    def enter(self, layer: int, resid: Tensor) -> Tensor:
        """At the start of a layer, branches fork."""
        self._resid = resid[self.plan.forks[layer]] if layer in self.plan.forks else resid
        return self._resid

    def edit(self, site: Site, value: Tensor, rows: Tensor | slice = ALL_ROWS) -> Tensor:
        """`rows` are those that `value` holds."""
        for slot in self.plan.masks.get(site, ()):
            value = self.edit_slot(slot, site, value, rows)
        return value

    def edit_slot(self, slot: int, site: Site, value: Tensor, rows: Tensor | slice = ALL_ROWS) -> Tensor:
        mask = self.plan.masks[site][slot]
        if (site, slot) in self.plan.vectors:
            return self._along(slot, site, value, rows)
        if not self.plan.senders:
            return self._filled(slot, site, mask, value, rows)
        if site[0] == "resid":
            return value + self._sent[:, rows]
        received = self._anatomy.readers[site]((self._resid + self._sent)[:, rows])
        return torch.where(mask, per_head(received, self._anatomy.n_heads, mask.shape[-1]), value)

    def patterns(self, slot: int, layer: int) -> tuple[Tensor, Tensor]:
        """Which rows of which heads' patterns are replaced, [branch, row, head], and the donors' recorded patterns."""
        site = ("pattern", layer)
        return self.plan.masks[site][slot] & self.fills.edited[slot], self.fills(self.fills.job.covering[slot], site)

    def _along(self, slot: int, site: Site, value: Tensor, rows: Tensor | slice) -> Tensor:
        change = vectors = self.plan.vectors[site, slot]
        if self.fills.job.fills[slot] != "steer":
            change = (widened(self.fills(slot, site)[:, rows]) - widened(value)) @ vectors.mT @ vectors
        return (value + change * self.fills.edited[slot, rows]).to(value.dtype)

    def _filled(self, slot: int, site: Site, mask: Tensor, value: Tensor, rows: Tensor | slice) -> Tensor:
        return torch.where(mask & self.fills.edited[slot, rows], self.fills(slot, site)[:, rows], value)

    def _change_written(self, site: Site) -> Tensor:
        """How the senders' output to the residual stream differs with the fill in place."""
        before = after = self.fills.unedited(site)
        for slot, mask in self.plan.senders[site].items():
            after = self._filled(slot, site, mask, after, ALL_ROWS)
        return after - before if site[0] == "mlp" else self._anatomy.writers[site].change(before, after)
