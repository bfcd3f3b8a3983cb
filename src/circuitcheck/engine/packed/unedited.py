"""The pass with no edits. Of a tree's rows it runs only those that are not known yet, and from where each stopped."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.jobs import Site
from circuitcheck.engine.noise import Noise
from circuitcheck.engine.packed.forward import ATTENDED, Rows, embed, forward
from circuitcheck.engine.packed.memory import NOT_RUN, Known
from circuitcheck.engine.packed.network import Network
from circuitcheck.engine.packed.tree import Tree

_MADE_FROM = {"state": ("resid",), "pattern": ("queries", "keys")}


def made_from(sites: Collection[Site]) -> set[Site]:
    """What a pass must write down for these sites to be read."""
    return {(source, layer) for kind, layer in sites for source in _MADE_FROM.get(kind, [kind])}


@dataclass(frozen=True)
class UneditedPass:
    anatomy: Anatomy
    network: Network
    noise: Noise
    tree: Tree
    known: Known
    gradients: bool = False

    def read(self, site: Site, rows: Tensor | None = None) -> Tensor:
        values = [self.known.read((kind, site[1]), rows) for kind in _MADE_FROM.get(site[0], site[:1])]
        if site[0] == "state":
            return self.network.final_norm(values[0])
        return torch.cat(values, -1) if site[0] == "pattern" else values[0]

    def deepen(self, stops: np.ndarray, last: np.ndarray | None = None) -> None:
        """Take each row through so many layers. With `last`, the others give the final one only keys and values."""
        depths = self.known.depths
        short = depths < stops
        for start, end in pairwise(np.union1d(depths[short], stops[short]).tolist()):
            chosen = (depths == start) & (stops > start)
            if not chosen.any():
                continue
            if last is None or end < stops.max():
                self._run(chosen, start, end)
                depths[chosen] = end
            elif len(unfinished := last[chosen[last]]):
                self._run(chosen, start, end, (chosen.cumsum() - 1)[unfinished].tolist())
                depths[chosen], depths[unfinished] = end - 1, end

    def _run(self, chosen: np.ndarray, depth: int, stop: int, last: Sequence[int] = ()) -> None:
        anatomy, known, start, ahead = self.anatomy, self.known, max(depth, 0), self.known.depths >= stop
        some = self.tree.only(chosen, ahead)
        own, others = (anatomy.indices(np.flatnonzero(each)) for each in (chosen, ahead))
        attended = [(kind, layer) for kind in ATTENDED for layer in range(start, stop) if len(others)]
        earlier = {site: known.read(site, others) for site in attended}
        rows = replace(Rows.of(anatomy, self.network, some, last), earlier=earlier)

        def tap(site: Site, value: Tensor, held: Tensor | slice) -> Tensor:
            known.write(site, own if isinstance(held, slice) else own[held], value)
            return value

        if depth == NOT_RUN:
            x = embed(anatomy, self.network, self.noise, some, rows, tap).requires_grad_(self.gradients)
        else:
            x = known.read(("resid", start), own)
        forward(self.network, rows, x, tap, start, stop)
