"""A pass in which each reader has its own input.

A variant names some edges. Every reader starts from one *stream*, and each named edge adds its writer's *change*:

    edges ablated:   the run's own stream,        + (replacement − output)
    edges spared:    the replacements' stream,    + (output − replacement)

So only the named edges cost anything, and a lone circuit computes only its own heads and MLPs.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from circuitcheck.core.parts import HEAD_INPUTS, Part
from circuitcheck.engine.edits import ALL_ROWS
from circuitcheck.engine.fills import Fills, Means, sources_of
from circuitcheck.engine.jobs import Case, Job, Site, Wiring
from circuitcheck.engine.lanes import Lanes, Pass
from circuitcheck.engine.packed.forward import Rows, Turn, angles_of, ready_to_attend, turn_at, with_positions
from circuitcheck.engine.packed.network import Layer
from circuitcheck.engine.packed.run import PackedRun
from circuitcheck.engine.products import product, products
from circuitcheck.engine.run import Workspace
from circuitcheck.engine.tensors import per_head
from circuitcheck.engine.weights import Norm

_CHANGES_PER_ROW = 2**15
"""Floats. A batch has fewer rows where its writers' changes are more than this."""
_SPARSE = 2
"""Up to this many edges for each reader and writer, adding them one by one is quicker than a product."""


@dataclass(frozen=True)
class Batch:
    """Recorded cases, from their first changed token on."""

    run: PackedRun
    rows: Rows
    fills: Fills
    are_twins: bool
    """Whether every row's replacements come from one real run, at the row's own position."""
    _read: dict[Site, Tensor] = field(default_factory=dict)

    @classmethod
    def of(
        cls, space: Workspace, cases: Sequence[Case], job: Job, means: Means, sites: set[Site], share: bool = True
    ) -> Batch:
        run = space.run
        assert isinstance(run, PackedRun)
        are_twins = all(each.donor and each.sources == each.positions for case in cases for each in case.placements)
        theirs = job.sites("donor")
        if are_twins and any(variant.wiring and variant.wiring.spares for variant in job.variants):
            theirs |= {(kind, layer) for kind in HEAD_INPUTS for layer in range(run.anatomy.n_layers)}
        unedited, paths = space.unedited(cases, sites, theirs, run.needed_to_resume(cases, {0}))
        rerun = run.rerun(cases, job, [sources_of(case, paths, means) for case in cases], unedited, share)
        return cls(run, rerun.rows, Fills(run.anatomy, job, rerun.sources, unedited.values, means), are_twins)

    def replacement(self, site: Site) -> Tensor:
        return self.fills(0, site).expand(-1, -1, self.run.anatomy.widths[site])

    def read(self, site: Site, stream: Tensor) -> Tensor:
        """Every head's query, key or value."""
        anatomy = self.run.anatomy
        layer = self.run.network.layers[site[1]]
        return per_head(getattr(layer, site[0])(layer.attention_norm(stream)), anatomy.n_heads, anatomy.widths[site])

    def from_replaced(self, site: Site) -> Tensor:
        if self.are_twins:
            return self.replacement(site)
        if site not in self._read:
            self._read[site] = self.read(site, self.replaced_stream[2 * site[1]])
        return self._read[site]

    @cached_property
    def replaced_stream(self) -> list[Tensor]:
        """With every writer replaced: as it enters each layer, after that layer's heads, and at the end."""
        found = [with_positions(self.run.network, self.rows, self.replacement(("input", 0)))]
        for index, layer in enumerate(self.run.network.layers):
            found.append(found[-1] + layer.heads_output(self.replacement(("z", index))))
            found.append(found[-1] + self.replacement(("mlp", index)))
        return found


def rewired_states(space: Workspace, cases: Sequence[Case], job: Job, means: Means) -> Tensor:
    """[case, variant, d_model]: what the unembedding reads at the last token."""
    run, wirings = space.run, [variant.wiring for variant in job.variants if variant.wiring]
    assert isinstance(run, PackedRun)
    width, layers = run.anatomy.widths[run.anatomy.state], range(run.anatomy.n_layers + 1)
    resumed = {*job.writers, *(("resid", layer) for layer in layers)}
    sites = {("input", 0)} if all(wiring.spares for wiring in wirings) else resumed
    writers = min(max(len(wiring.edges) for wiring in wirings), len(run.graph.writers))
    costs = np.multiply(run.rows_rerun(cases), max(writers * width / _CHANGES_PER_ROW, 1)).tolist()

    states, lanes = run.anatomy.zeros(len(cases), len(wirings), width), Lanes(run)
    rooms = deque([run.anatomy.zeros(0)] * 2)  # Fresh memory is slow to touch, so each lane's is used again.

    def carry_out(batch: Batch, some: slice, index: int) -> None:
        room, shape = rooms.pop(), (writers, len(batch.rows.positions), width)
        if len(room) < (size := math.prod(shape)):
            room = room.new_empty(size + size // 8)
        states[some, index] = _Rewired(batch, wirings[index], room[:size].view(shape)).final_state()
        rooms.append(room)

    # A lone circuit of n edges runs about √n heads and MLPs. With edges ablated, all of them run.
    lengths = [math.sqrt(len(wiring.edges) + 1 if wiring.spares else len(run.graph)) for wiring in wirings]
    for some in space.batches([case.tokens for case in cases], costs):
        batch = Batch.of(space, cases[some], job, means, sites)
        lanes.add([Pass(partial(carry_out, batch, some, index), length) for index, length in enumerate(lengths)])
        lanes.finish()  # A batch grows as its passes read it, so two are never held at once.
    return states


def by_head(layer: Layer, z: Tensor, heads: Sequence[int], out: Tensor) -> None:
    """From those heads' [1, row, head × d_head] to what each writes, [head, row, d_model], less biases and norms."""
    z, weights = (each.unflatten(-1, (-1, layer.d_head)).transpose(0, 1) for each in (z[0], layer.o.weight))
    products(z, weights, heads, out)


class _Rewired:
    def __init__(self, batch: Batch, wiring: Wiring, room: Tensor) -> None:
        self._batch, self._spares = batch, wiring.spares
        self._anatomy, self._network, graph = batch.run.anatomy, batch.run.network, batch.run.graph
        # What only twins' values reach gives the twin's value, which its readers have already.
        numbers = graph.connected(wiring.edges, from_input=batch.are_twins) if wiring.spares else wiring.edges
        readers, writers = graph.ends(numbers)
        used, places = np.unique(writers, return_inverse=True)
        self._named = np.zeros((len(graph.readers), len(used)), bool)
        """[reader, writer that has a named edge]"""
        self._named[readers, places] = True
        self._writers: dict[Site, list[int]] = {}
        for layer, kind, unit in map(graph.writers.__getitem__, used):
            self._writers.setdefault((kind, max(layer, 0)), []).append(unit)
        self._attended = graph.attended(numbers)
        """Of all other writers, only the last token matters."""
        self._first_reader = graph.readers[readers.min(initial=len(graph.readers) - 1)]

        self._changes, self._written = room[: len(used)], 0
        self._normed: list[tuple[slice, Tensor, Norm]] = []
        """For heads whose sum is normalised: their places among the changes, the sum in the stream, and the norm."""
        self._held: Tensor | slice = ALL_ROWS

    def final_state(self) -> Tensor:
        layers, unedited = self._network.layers, self._batch.fills.unedited
        start = 0 if self._spares else min(self._first_reader.layer, len(layers))
        for site in (site for site in self._writers if site[0] == "input" or site[1] < start):
            self._write(site, unedited(site))
        x = self._batch.replaced_stream[0] if self._spares else unedited(("resid", start))
        angles = angles_of(layers[start:], x, self._batch.rows)
        for index in range(start, len(layers)):
            x = self._layer(index, x, angles[index - start])
        if self._held is ALL_ROWS:
            self._keep_last_rows()
            x = x[:, self._held]
        return self._network.final_norm(self._read(self._named[-1:], x)[0])

    def _layer(self, index: int, x: Tensor, turn: Turn) -> Tensor:
        layer, n_heads, rows = self._network.layers[index], self._network.n_heads, self._batch.rows
        named = self._named[index * (3 * n_heads + 1) :]
        heads = self._writers.get(("z", index), []) if self._spares else list(range(n_heads))
        attend, is_last = rows.attention[layer.window], index == len(self._network.layers) - 1

        def read(kind: str) -> Tensor:
            return self._project((kind, index), heads, named[HEAD_INPUTS.index(kind) * n_heads :][heads], x)

        if heads:
            k, v = ready_to_attend(layer, read("k"), layer.k_norm, turn), read("v")
        if is_last:
            self._keep_last_rows()
            x, attend, turn = x[:, self._held], rows.last_attention[layer.window], turn_at(turn, self._held)
        if heads:
            q = ready_to_attend(layer, read("q"), layer.q_norm, turn)
            z = attend(layer, q, k, v, rows.earlier_for(index, layer, heads))
            self._write(("z", index), z)

        stream = self._batch.replaced_stream[2 * index + 1 :] if self._spares else []
        attended = stream[0][:, self._held] if stream else x + layer.heads_output(z)
        if not self._spares or ("mlp", index) in self._writers:
            into_mlp = self._read(named[3 * n_heads :][:1], x if self._network.parallel else attended)
            if self._held is ALL_ROWS and self._spares and Part(index, "mlp") not in self._attended:
                output = self._batch.replacement(("mlp", index)).clone(memory_format=torch.contiguous_format)
                output[:, rows.last] = layer.mlp_output(layer.neurons(into_mlp[:, rows.last]))
            else:
                output = layer.mlp_output(layer.neurons(into_mlp))
            self._write(("mlp", index), output)
        return stream[1][:, self._held] if stream else attended + output

    def _read(self, named: np.ndarray, stream: Tensor) -> Tensor:
        """[reader, row, d_model], or the stream itself if none of these readers has a named edge."""
        if not named.any():
            return stream
        linear = named[:, : self._written].copy()
        for some, before, norm in self._normed:
            if linear[:, some].any():
                stream = stream + norm(self._added(before, linear[:, some], some)) - norm(before)
                linear[:, some] = False
        if not len(used := np.flatnonzero(linear.any(0))):
            return stream
        some = slice(used[0], used[-1] + 1)
        return self._added(stream, linear[:, some], some)

    def _added(self, stream: Tensor, named: np.ndarray, some: slice) -> Tensor:
        changes = self._changes[some]
        if named.sum() <= _SPARSE * sum(named.shape):
            total = stream.expand(len(named), -1, -1).clone(memory_format=torch.contiguous_format)
            for reader, writer in np.argwhere(named).tolist():
                total[reader].add_(changes[writer])
            return total
        total = product(self._anatomy.upload(named.astype(np.float32)), changes.flatten(1).T, stream.flatten())
        return total.unflatten(1, changes.shape[1:])

    def _project(self, site: Site, heads: list[int], named: np.ndarray, stream: Tensor) -> Tensor:
        """[1, row, head × d_head]: those heads' queries, keys or values. One with no named edge reads the stream."""
        layer, n_heads = self._network.layers[site[1]], self._network.n_heads
        linear, own = getattr(layer, site[0]), np.flatnonzero(named.any(1))
        if len(own) < len(heads):
            usual = self._batch.from_replaced(site)[:, self._held] if self._spares else self._batch.read(site, stream)
            usual = layer.pick(usual, heads)
            if not len(own):
                return usual
        inputs = layer.attention_norm(self._read(named[own], stream))
        found = linear.of_heads(inputs, [heads[at] for at in own], n_heads, layer.d_head).transpose(0, 1)
        if len(own) < len(heads):
            found = usual[0].unflatten(-1, (len(heads), -1)).index_copy(1, self._anatomy.indices(own), found)
        return found.flatten(1)[None]

    def _write(self, site: Site, output: Tensor) -> None:
        """Keep the changes of that site's writers that have named edges. A lone circuit computes no others."""
        if site not in self._writers:
            return
        replacement = self._batch.replacement(site)[:, self._held]
        layer = self._network.layers[site[1]]
        named = partial(layer.pick, heads=self._writers[site]) if site[0] == "z" else lambda x: x
        change = output - named(replacement) if self._spares else named(replacement - output)
        some = slice(self._written, self._written + len(self._writers[site]))
        self._written = some.stop
        if site[0] != "z":
            self._changes[some] = change
            return
        by_head(layer, change, self._writers[site], self._changes[some])
        if layer.after_attention:
            self._normed.append((some, layer.o(replacement if self._spares else output), layer.after_attention))

    def _keep_last_rows(self) -> None:
        last = self._batch.rows.last
        assert last is not None
        self._held, self._changes = last, self._changes[:, last]
        self._normed = [(some, before[:, last], norm) for some, before, norm in self._normed]
