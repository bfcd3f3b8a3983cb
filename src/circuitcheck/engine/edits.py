"""Applying a batch of interventions during one forward pass.

Variants run as one until the first layer in which their edits differ, and fork there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from circuitcheck.core.parts import Part
from circuitcheck.engine.fills import Fills
from circuitcheck.engine.forward import Site, Tap, is_narrowed
from circuitcheck.engine.jobs import Variant
from circuitcheck.engine.network import Network
from circuitcheck.engine.packing import indices, upload

Masks = dict[Site, dict[int, Tensor]]
"""For each site and slot, in order, [branch, 1, width]: which units are meant."""


def changed_parts(variant: Variant) -> tuple[tuple[Part, int], ...]:
    return tuple((receiver, 0) for receiver in variant.receivers) or variant.parts


def first_layer(network: Network, variant: Variant) -> int:
    return min((part.layer for part, _ in changed_parts(variant)), default=network.n_layers)


@dataclass(frozen=True)
class Plan:
    """Some variants that start in the same layer, ready to run on any prompts."""

    members: Tensor
    """Their places in the job."""
    start: int
    forks: dict[int, Tensor]
    """For a layer, the earlier branch that each branch continues."""
    masks: Masks
    """What is replaced."""
    senders: Masks
    """For paths: whose change the receivers see."""
    branch_of: Tensor
    """The branch that each variant ends on."""

    @classmethod
    def of(cls, network: Network, members: Sequence[int], variants: Sequence[Variant]) -> Plan:
        chosen = [variants[member] for member in members]
        paths = any(variant.receivers for variant in chosen)
        branch_of = [0] * len(chosen)
        forks: dict[int, Tensor] = {}
        masks: Masks = {}
        layers = sorted({part.layer for variant in chosen for part, _ in changed_parts(variant)})
        for layer in layers:
            keys = [
                (index if paths else branch, tuple(each for each in changed_parts(variant) if each[0].layer == layer))
                for index, (branch, variant) in enumerate(zip(branch_of, chosen, strict=True))
            ]
            parents = dict(zip(keys, branch_of, strict=True))
            # A single branch needs no copies: it broadcasts against the masks.
            if max(branch_of) > 0 and list(parents.values()) != list(range(len(parents))):
                forks[layer] = indices(network, list(parents.values()))
            masks |= unit_masks(network, [parts for _, parts in parents])
            numbers = {key: number for number, key in enumerate(parents)}
            branch_of = [numbers[key] for key in keys]
        senders = unit_masks(network, [variant.parts for variant in chosen]) if paths else {}
        start = first_layer(network, chosen[0])
        return cls(indices(network, members), start, forks, masks, senders, indices(network, branch_of))


def unit_masks(network: Network, branches: Sequence[Iterable[tuple[Part, int]]]) -> Masks:
    chosen: dict[tuple[int, str, int], np.ndarray] = {}
    for branch, parts in enumerate(branches):
        for (layer, kind, unit), slot in parts:
            if (slot, kind, layer) not in chosen:
                chosen[slot, kind, layer] = np.zeros((len(branches), 1, network.units(kind)), bool)
            chosen[slot, kind, layer][branch, 0, unit] = True
    masks: Masks = {}
    for slot, kind, layer in sorted(chosen):
        mask = chosen[slot, kind, layer].repeat(network.width(kind) // network.units(kind), -1)
        masks.setdefault((kind, layer), {})[slot] = upload(network, mask)
    return masks


@dataclass
class Editor(Tap):
    network: Network
    plan: Plan
    fills: Fills
    last: Tensor
    unedited: Callable[[Site], Tensor]
    context: dict[Site, Tensor]
    """Keys and values of the rows before the first edit, which are not run again."""

    def __post_init__(self) -> None:
        self._resid = self._sent = torch.empty(0)
        if self.plan.senders:
            self._sent = sum(map(self._change_written, self.plan.senders), self.fills.edited.new_zeros(()))

    def __call__(self, kind: str, layer: int, value: Tensor) -> Tensor:
        site = (kind, layer)
        if kind == "resid":
            self._resid = value = value[self.plan.forks[layer]] if layer in self.plan.forks else value
        if site not in self.plan.masks:
            return value
        rows = self.last if is_narrowed(self.network, kind, layer) else slice(None)
        if not self.plan.senders:
            for slot, mask in self.plan.masks[site].items():
                value = torch.where(mask & self.fills.edited[slot, rows], self.fills(slot, site)[:, rows], value)
            return value
        if kind == "resid":
            return value + self._sent[:, rows]
        block = self.network.blocks[layer]
        received = getattr(block, kind)(block.attention_norm((self._resid + self._sent)[:, rows]))
        return torch.where(self.plan.masks[site][0], self.network.per_head(received), value)

    def earlier(self, layer: int) -> tuple[Tensor, Tensor] | None:
        return (self.context["keys", layer], self.context["v", layer]) if self.context else None

    def _change_written(self, site: Site) -> Tensor:
        """How the senders' output to the residual stream differs with the fill in place."""
        change, *rest = (
            (self.fills(slot, site) - self.unedited(site)) * (mask & self.fills.edited[slot])
            for slot, mask in self.plan.senders[site].items()
        )
        change = sum(rest, change)
        block = self.network.blocks[site[1]]
        return change if site[0] == "mlp" else change @ (block.o if site[0] == "z" else block.down).weight.T
