"""Runs under intervention. They resume from the unedited run, at the first edited layer and the first edited token."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from circuitcheck.engine.edits import Editor, Plan, changed_parts, first_layer
from circuitcheck.engine.forward import Recorder, Site, Tap, embed, forward
from circuitcheck.engine.jobs import Case, Job
from circuitcheck.engine.network import Network
from circuitcheck.engine.packing import Rows, Tree, indices, new_tokens, split_evenly, upload

_ROWS_PER_VARIANT = 64
"""Fewer than this, and the unedited pass and the last layer become small, slow products."""
_UNEDITED = -1


@dataclass(frozen=True)
class Workspace:
    network: Network
    rows: int
    """About how many rows go through a layer at once."""
    advance: Callable[[int], object]
    """Told how many more prompts are done."""

    def batches(self, cases: Sequence[Case], weights: Sequence[float] | None = None) -> Iterator[slice]:
        added = new_tokens([case.tokens for case in cases])
        # Shared rows are free to compute, but attention still gathers them for each prompt.
        least = [max(new, len(case.tokens) / 4) for new, case in zip(added, cases, strict=True)]
        for batch in split_evenly(least if weights is None else np.maximum(least, weights).tolist(), self.rows):
            yield batch
            self.advance(batch.stop - batch.start)


def edited_sites(job: Job) -> set[Site]:
    return {(part.kind, part.layer) for variant in job.variants for part in variant.parts}


def mean_activations(space: Workspace, job: Job) -> dict[Site, Tensor]:
    """For each site, [2, width]: the mean at the first token, and the mean over the other edited positions."""
    network, sites = space.network, edited_sites(job)
    sums = {site: torch.zeros(2, network.width(site[0]), device=network.device) for site in sites}
    totals = np.zeros((2, 1))

    class Summer(Tap):
        def __call__(self, kind: str, layer: int, value: Tensor) -> Tensor:
            if (kind, layer) in sums:
                sums[kind, layer] = sums[kind, layer] + weights @ value[0]
            return value

    for batch in Workspace(network, space.rows, lambda _: None).batches(job.reference):
        tree = Tree()
        paths = [tree.add(case.tokens) for case in job.reference[batch]]
        counts = np.zeros((2, len(tree)), np.float32)
        for case, path in zip(job.reference[batch], paths, strict=True):
            for position in case.edited:
                counts[min(position, 1), path[position]] += 1
        totals += counts.sum(1, keepdims=True)
        weights, rows = upload(network, counts), Rows.of(network, tree)
        forward(network, rows, embed(network, tree, rows), Summer(), stop=max(layer for _, layer in sites) + 1)
    # If the reference has no edited token of one sort, the other sort's mean stands in.
    source = [0 if totals[0] else 1, 1 if totals[1] else 0]
    divisor = torch.from_numpy(totals[source]).float().to(network.device)
    return {site: (total[source] / divisor).to(network.embedding) for site, total in sums.items()}


def edited_states(space: Workspace, cases: Sequence[Case], job: Job, means: dict[Site, Tensor]) -> Tensor:
    """[case, variant, d_model]: what the unembedding reads at the last token."""
    network = space.network
    order = sorted(range(len(job.variants)), key=lambda index: changed_parts(job.variants[index]))
    groups = [list(same) for _, same in groupby(order, key=lambda index: first_layer(network, job.variants[index]))]

    added = new_tokens([case.tokens for case in cases])
    live = [min(new, len(case.tokens) - _first_change(case)) for new, case in zip(added, cases, strict=True)]
    per_variant = max(min(_ROWS_PER_VARIANT, max(sum(live), sum(added) // 8)), max(live) // 4, 1)
    at_once = min(max(map(len, groups)), max(space.rows // per_variant, 1))
    plans = [
        Plan.of(network, group[some], job.variants)
        for group in groups
        for some in split_evenly([1] * len(group), at_once)
    ]

    states = network.embedding.new_empty(len(cases), len(job.variants), network.embedding.shape[1])
    for batch in space.batches(cases, [rows * at_once for rows in live]):
        for plan, values in zip(plans, _run_batch(network, cases[batch], job, plans, means), strict=True):
            states[batch, plan.members] = values.transpose(0, 1)
    return states


def _first_change(case: Case) -> int:
    """Until the donor differs, patching changes nothing. The last token is always run, as it gives the result."""
    same = len(case.tokens) - new_tokens([case.donor, case.tokens])[1]
    changed = (at for at in case.edited if at >= same or case.donor_position(at) != at)
    return next(changed, len(case.tokens) - 1)


def _run_batch(
    network: Network, cases: Sequence[Case], job: Job, plans: Sequence[Plan], means: dict[Site, Tensor]
) -> Iterator[Tensor]:
    base, live = Tree(), Tree()
    earlier: dict[int, int] = {}
    last = []
    for case in cases:
        own, donor, edited, first = base.add(case.tokens), base.add(case.donor), set(case.edited), _first_change(case)
        sources = [
            _UNEDITED if at not in edited else donor[case.donor_position(at)] if donor else min(at, 1)
            for at in range(first, len(own))
        ]
        before = [earlier.setdefault(row, ~len(earlier)) for row in own[:first]]
        last.append(live.add(zip(own[first:], sources, strict=True), after=before)[-1])

    starts = {plan.start for plan in plans}
    sites = {("resid", start) for start in starts}
    attended = {(kind, layer) for kind in ("keys", "v") for layer in range(min(starts), network.n_layers) if earlier}
    sites |= attended
    if job.fill == "donor":
        sites |= edited_sites(job)
    recorder, base_rows = Recorder(sites), Rows.of(network, base)
    depth = max(layer + (kind != "resid") for kind, layer in sites)
    forward(network, base_rows, embed(network, base, base_rows), recorder, stop=depth)

    own_rows, source_rows = indices(network, live.labels).T
    is_edited, source_rows = (source_rows != _UNEDITED)[:, None], source_rows.clamp(min=0)
    earlier_rows = indices(network, list(earlier))
    context = {site: recorder.seen[site][:, earlier_rows] for site in attended}

    def unedited(site: Site) -> Tensor:
        return recorder.seen[site][:, own_rows]

    @cache
    def fill(site: Site) -> Tensor:
        if job.fill == "zero":
            return network.embedding.new_zeros(1, len(live), 1)
        return (recorder.seen[site] if job.fill == "donor" else means[site][None])[:, source_rows]

    rows, last_rows = Rows.of(network, live, last), indices(network, last)
    for plan in plans:
        editor = Editor(network, plan, is_edited, last_rows, fill, unedited, context)
        x = forward(network, rows, unedited(("resid", plan.start)), editor, start=plan.start)
        yield network.final_norm(x)[plan.branch_of]
