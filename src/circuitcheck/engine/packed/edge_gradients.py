"""Attribution patching for edges: (a writer's clean − corrupted output) · the gradient at a reader's own input.

One ordinary backward pass gives every head's gradient at its query, key and value. Each is carried back through its
projection and the layer's norm by hand, and that is linear, so the passes of integrated gradients are averaged first.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from circuitcheck.core.parts import HEAD_INPUTS
from circuitcheck.engine.fills import Means
from circuitcheck.engine.jobs import Case, Job, Site
from circuitcheck.engine.packed.edges import Batch, by_head
from circuitcheck.engine.packed.forward import forward
from circuitcheck.engine.packed.network import Layer
from circuitcheck.engine.packed.run import PackedRun
from circuitcheck.engine.products import products
from circuitcheck.engine.run import Workspace, split_evenly
from circuitcheck.engine.tensors import per_head, widened

Objective = Callable[[Tensor, Tensor, Sequence[Case]], Tensor]
"""From some runs' last states, [case, run, d_model], and the clean run's, [case, 1, d_model], to their metrics."""

_SAVED_PER_ROW = 4096
"""Layers × d_model. The backward pass keeps every layer's activations, so past this a batch has fewer rows."""


def edge_effects(
    space: Workspace, cases: Sequence[Case], job: Job, objective: Objective, fractions: Sequence[float]
) -> Tensor:
    """[case, edge]. The gradient is averaged over runs whose embeddings lie those fractions of the way to the clean."""
    run, found = space.run, []
    assert isinstance(run, PackedRun)
    anatomy, sizes = run.anatomy, [run.rows_rerun([case])[0] for case in cases]
    costs = np.multiply(sizes, max(anatomy.n_layers * anatomy.widths[anatomy.state] / _SAVED_PER_ROW, 1)).tolist()
    for some in space.batches([case.tokens for case in cases], costs):
        batch = Batch.of(space, cases[some], job, Means(), {anatomy.state, *job.writers}, share=False)
        gradients = _Gradients(batch)
        # Products of few rows are slow, so a small batch takes several fractions in one pass.
        for together in split_evenly([1] * len(fractions), max(space.rows // sum(costs[some]), 1)):
            gradients.add(fractions[together], objective, cases[some])
        changes = _changes(batch)
        case_of = anatomy.indices(np.repeat(np.arange(len(sizes[some])), sizes[some]))
        effects, reader = [], 0
        for at_readers in gradients.by_reader():
            per_row = widened(at_readers @ changes[: run.graph.fed_by[reader]].permute(1, 2, 0)).flatten(1)
            effects.append(per_row.new_zeros(len(sizes[some]), per_row.shape[1]).index_add_(0, case_of, per_row))
            reader += at_readers.shape[1]
        found.append(torch.cat(effects, 1) / len(fractions))
    return torch.cat(found)


def _changes(batch: Batch) -> Tensor:
    """[writer, row, d_model]: what a reader of the clean run loses if that writer alone is corrupted."""
    n_heads, unedited = batch.run.network.n_heads, batch.fills.unedited

    def gap(site: Site) -> Tensor:
        return unedited(site) - batch.replacement(site)

    first = gap(("input", 0))
    changes = first.new_empty(len(batch.run.graph.writers), *first.shape[1:])
    changes[0] = first[0]
    for index, layer in enumerate(batch.run.network.layers):
        own = changes[1 + index * (n_heads + 1) :]
        by_head(layer, gap(("z", index)), range(n_heads), own[:n_heads])
        if norm := layer.after_attention:
            whole = layer.o(unedited(("z", index)))
            own[:n_heads] = norm(whole) - norm(whole - own[:n_heads])
        own[n_heads] = gap(("mlp", index))[0]
    return changes


@dataclass
class _IntoHeads:
    """For one layer. Before the norm, a gradient g is (g − n (n·g) / d) / σ, with n the stream over its scale σ."""

    scaled: Tensor | float = 0.0
    """[row, reader, d_head]: the gradients at the queries, keys and values, over σ, summed over the passes."""
    along: list[Tensor] = field(default_factory=list)
    """For each pass, [row, reader]: n·g / (d σ)."""
    normalised: list[Tensor] = field(default_factory=list)
    """For each pass, [row, d_model]."""


class _Gradients:
    """Summed over passes."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._network = batch, batch.run.network
        self._heads = [_IntoHeads() for _ in self._network.layers]
        self._others: dict[Site, Tensor] = {}
        """At the MLPs' inputs and the final stream, each of which has one reader."""

    def add(self, fractions: Sequence[float], objective: Objective, cases: Sequence[Case]) -> None:
        batch, network, seen = self._batch, self._network, {}
        unedited, end = batch.fills.unedited, ("resid", len(network.layers))

        def tap(site: Site, value: Tensor, held: object) -> Tensor:
            if site[0] in ("resid", "into mlp", *HEAD_INPUTS):
                seen[site] = value = value.view_as(value)  # Its own node, so that its gradient is this reader's alone.
            return value

        first_stream, gap = unedited(("resid", 0)), unedited(("input", 0)) - batch.replacement(("input", 0))
        x = torch.cat([first_stream - (1 - fraction) * gap for fraction in fractions])
        with torch.enable_grad():
            final = forward(network, replace(batch.rows, last=None), x.requires_grad_(), tap)
            states, clean = (
                each[:, batch.rows.last].transpose(0, 1)
                for each in (network.final_norm(final), unedited(batch.run.anatomy.state))
            )
            sites = [site for site in seen if site[0] != "resid" or site == end]
            found = torch.autograd.grad(objective(states, clean, cases).sum(), [seen[site] for site in sites])
        gradients = dict(zip(sites, found, strict=True))

        for site in (site for site in sites if site[0] not in HEAD_INPUTS):
            self._others[site] = self._others.get(site, 0) + gradients[site].sum(0)
        for index, (layer, into) in enumerate(zip(network.layers, self._heads, strict=True)):
            values, gradient = (
                torch.cat([table[kind, index] for kind in HEAD_INPUTS], -1).unflatten(-1, (-1, layer.d_head))
                for table in (seen, gradients)
            )
            resid, norm = seen["resid", index], layer.attention_norm
            scale = norm.scale(resid).to(resid)[..., None]
            scaled = gradient / scale[..., None]
            into.scaled = into.scaled + scaled.sum(0)
            into.along.extend(((values - self._constants(layer)) * scaled).sum(-1) / resid.shape[-1])
            into.normalised.extend(norm.centred(resid) / scale)

    def by_reader(self) -> Iterator[Tensor]:
        """[row, reader, d_model], in the graph's order, for readers that have the same writers."""
        n_heads = self._network.n_heads
        for index, (layer, into) in enumerate(zip(self._network.layers, self._heads, strict=True)):
            by_output = [
                per_head(each.weight.T, n_heads, n_heads * layer.d_head) for each in (layer.q, layer.k, layer.v)
            ]
            weights = layer.attention_norm.pull_back(torch.cat(by_output, 1).T).to(by_output[0])
            assert isinstance(into.scaled, Tensor)
            lifted = products(
                into.scaled.transpose(0, 1), weights.unflatten(0, (-1, layer.d_head)).mT, range(3 * n_heads)
            )
            along, normalised = torch.stack(into.along, -1), torch.stack(into.normalised, 1)
            yield torch.baddbmm(lifted.transpose(0, 1), along, normalised, alpha=-1)
            yield self._others["into mlp", index][:, None]
        yield self._others["resid", len(self._heads)][:, None]

    def _constants(self, layer: Layer) -> Tensor:
        """[reader, d_head]: what the biases add to the queries, keys and values."""
        n_heads, empty = self._network.n_heads, layer.attention_norm(torch.zeros_like(layer.q.weight[0]))
        each = [per_head(linear(empty), n_heads, n_heads * layer.d_head) for linear in (layer.q, layer.k, layer.v)]
        return torch.cat(each).unflatten(0, (-1, layer.d_head))
