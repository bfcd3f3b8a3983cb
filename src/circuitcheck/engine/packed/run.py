"""Jobs on the packed forward pass. An edited pass resumes at the first edited layer and the first edited token."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from circuitcheck.core.graph import Graph
from circuitcheck.core.sequences import common_start
from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.edits import Editor
from circuitcheck.engine.jobs import Case, Job, Site
from circuitcheck.engine.noise import Noise
from circuitcheck.engine.packed.attention import LastPatterns
from circuitcheck.engine.packed.forward import ATTENDED, Rows, forward
from circuitcheck.engine.packed.memory import Fresh, Memory
from circuitcheck.engine.packed.network import Network
from circuitcheck.engine.packed.tree import Tree, elsewhere, new_tokens
from circuitcheck.engine.packed.unedited import UneditedPass, made_from
from circuitcheck.engine.run import Need, Recording, Run, Sources
from circuitcheck.engine.tensors import at_initialisation, map_tensors
from circuitcheck.prompts.tokens import Tokens


@dataclass(frozen=True)
class PackedRun(Run):
    name = "packed"
    can_fork = is_reentrant = True

    anatomy: Anatomy
    network: Network
    memory: Memory | None = None

    def remembering(self, limit: int) -> PackedRun:
        return replace(self, memory=Memory(self.anatomy, limit))

    def for_all_of(self, sequences: Collection[Tokens]) -> PackedRun:
        capacity = self.memory.capacity() if self.memory else 0
        fits = len(sequences) <= capacity and sum(new_tokens(sorted(sequences))) <= capacity
        return self if fits else replace(self, memory=None)

    @staticmethod
    def bucket(tokens: Tokens) -> int:
        return 0

    def rows_recorded(self, sequences: Sequence[Tokens]) -> list[int]:
        return new_tokens(sequences)

    def rows_rerun(self, cases: Sequence[Case]) -> list[int]:
        added = new_tokens([case.tokens for case in cases])
        return [min(new, len(case.tokens) - _first_change(case)) for new, case in zip(added, cases, strict=True)]

    def record(
        self, sequences: Sequence[Tokens], sites: Collection[Site], gradients: bool = False, needs: Sequence[Need] = ()
    ) -> Recording:
        tree = Tree()
        paths = [tree.add(tokens, share=not gradients) for tokens in sequences]
        resumed = [("resid", _depth(need.sites)) for need in needs]
        with self._unedited(tree, [*sites, *resumed], gradients) as unedited:
            # Rows that are kept go on together: a later measurement would finish them in small, slow products.
            stops_early = needs and isinstance(unedited.known, Fresh)
            unedited.deepen(_stops(tree, needs) if stops_early else np.full(len(tree), _depth(sites)))
            return Recording({site: unedited.read(site) for site in sites}, paths)

    def record_last(self, sequences: Sequence[Tokens], sites: Collection[Site]) -> dict[Site, Tensor]:
        tree = Tree()
        paths = [tree.add(tokens) for tokens in sequences]
        ends = [path[-1] for path in paths]
        last, patterns = self.anatomy.indices(ends), LastPatterns(self.anatomy, paths)

        def at_last(kind: str, layer: int) -> Tensor:
            if kind != "pattern":
                return unedited.read((kind, layer), last)[0]
            queries, keys = unedited.read(("queries", layer), last), unedited.read(("keys", layer))
            return patterns(self.network.layers[layer], queries[0], keys[0])

        with self._unedited(tree, sites) as unedited:
            unedited.deepen(np.full(len(tree), self.anatomy.n_layers), np.unique(ends))
            return {site: at_last(*site) for site in sites}

    @contextmanager
    def _unedited(self, tree: Tree, sites: Collection[Site], gradients: bool = False) -> Iterator[UneditedPass]:
        memory, needed = None if gradients else self.memory, made_from(sites)
        with memory.lend(tree, needed) if memory else nullcontext(Fresh(tree, needed)) as known:
            yield UneditedPass(self.anatomy, self.network, self.noise, tree, known, gradients)

    def needed_to_resume(self, cases: Sequence[Case], starts: set[int]) -> list[Need]:
        prefixes = {case.tokens[:first] for case in cases if (first := _first_change(case))}
        layers = range(min(starts), self.anatomy.n_layers) if prefixes else ()
        return [
            Need({("resid", start) for start in starts}, [case.tokens for case in cases]),
            Need({(kind, layer) for kind in ATTENDED for layer in layers}, prefixes),
        ]

    def rerun(
        self, cases: Sequence[Case], job: Job, sources: Sequence[Sources], unedited: Recording, share: bool = True
    ) -> _PackedRerun:
        """Rows are labelled by their sources, so prompts share a row only if it is edited alike in both."""
        tree, last = Tree(), []
        earlier: dict[tuple[int, ...], int] = {}
        columns = [0, *(1 + whole for whole in job.covering.values())]
        for case, positions in zip(cases, sources, strict=True):
            first = _first_change(case)
            labels = (tuple(row[at] for at in columns) for row in positions[:first])
            before = [earlier.setdefault(label, elsewhere(len(earlier))) for label in labels]
            last.append(tree.add(positions[first:], after=before, share=share)[-1])
        own, *theirs = self.anatomy.indices(np.reshape(list(earlier), (-1, len(columns))).T)
        layers = [layer for kind, layer in unedited.values if kind == "keys" and earlier]
        attended = {(kind, at): unedited.values[kind, at][:, own] for kind in ATTENDED for at in layers}
        rows = replace(Rows.of(self.anatomy, self.network, tree, last), earlier=attended)
        return _PackedRerun(
            self.network, rows, np.array(tree.labels), unedited, dict(zip(job.covering, theirs, strict=True))
        )

    @cached_property
    def graph(self) -> Graph:
        anatomy = self.anatomy
        return Graph(anatomy.n_layers, anatomy.n_heads, self.network.parallel, anatomy.widths[anatomy.state])

    @cached_property
    def noise(self) -> Noise:
        return Noise(self.network.embedding, self.network.embedding_scale)

    def randomised(self, seed: int) -> PackedRun:
        network = map_tensors(self.network, partial(at_initialisation, generator=torch.Generator().manual_seed(seed)))
        # It serves one measurement, which would not repay a second copy of its weights.
        network = replace(network, layers=tuple(layer.keeping_copies(False) for layer in network.layers))
        return PackedRun(replace(self.anatomy, unembedding=network.unembedding, final_norm=None), network)


@dataclass(frozen=True)
class _PackedRerun:
    network: Network
    rows: Rows
    sources: np.ndarray
    unedited: Recording
    earlier_donors: dict[int, Tensor]
    """For each slot that patches patterns, the donors' recorded rows for those that are not run again."""

    def states(self, editor: Editor) -> Tensor:
        start, unedited = editor.plan.start, editor.fills.unedited
        # In the first layer the heads still give what they gave unedited, unless their input is edited.
        is_edited = editor.edits_inside_heads(start) or ("resid", start) in editor.plan.masks
        known = ("z", start) if ("z", start) in self.unedited.values and not is_edited else None

        def tap(site: Site, value: Tensor, held: Tensor | slice) -> Tensor:
            if site == known:
                value = unedited(site)[:, held]
            return editor.edit(site, editor.enter(site[1], value) if site[0] == "resid" else value, held)

        def patterns(layer: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
            site = ("pattern", layer)
            for slot in editor.plan.masks.get(site, ()):
                yield *editor.patterns(slot, layer), self.unedited.values[site][:, self.earlier_donors[slot]]

        def heard(layer: int) -> Sequence[int] | None:
            if known == ("z", layer):
                return ()
            some = editor.heard(layer)
            # With most of them, copying their weights out costs more than the others would.
            return some if len(some) <= self.network.n_heads // 2 and not editor.edits_inside_heads(layer) else None

        x = forward(self.network, self.rows, unedited(("resid", start)), tap, start, patterns=patterns, heard=heard)
        return self.network.final_norm(x)


def _depth(sites: Collection[Site]) -> int:
    """How many layers must be run to reach them all."""
    return max((layer if kind in ("input", "resid", "state") else layer + 1 for kind, layer in sites), default=0)


def _stops(tree: Tree, needs: Sequence[Need]) -> np.ndarray:
    """How many layers each row must go through."""
    stops = np.zeros(len(tree), int)
    for need in sorted((need for need in needs if _depth(need.sites)), key=lambda need: _depth(need.sites)):
        stops[[row for tokens in need.sequences for row in tree.add(tokens)]] = _depth(need.sites)
    return stops


def _first_change(case: Case) -> int:
    """Until the donor differs, patching changes nothing. The last token is always run, as it gives the result."""
    first = len(case.tokens) - 1
    for positions, sources, donor, *_ in (each for each in case.placements if each.acts):
        same = common_start(donor, case.tokens)
        changed = (at for at, source in zip(positions, sources or positions, strict=True) if at >= same or source != at)
        first = min(first, next(changed, first))
    return first
