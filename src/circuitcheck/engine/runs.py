"""Runs under intervention. They resume from the unedited run, at the first edited layer and the first edited token."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from torch import Tensor

from circuitcheck.engine.edits import Editor, Plan, changed_parts, first_layer
from circuitcheck.engine.fills import Fills, Means, source_rows
from circuitcheck.engine.forward import Recorder, Site, embed, forward
from circuitcheck.engine.jobs import Case, Job
from circuitcheck.engine.network import Network
from circuitcheck.engine.packing import Rows, Tree, indices, new_tokens, split_evenly
from circuitcheck.engine.workspace import Workspace

_ROWS_PER_VARIANT = 64
"""Fewer than this, and the unedited pass and the last layer become small, slow products."""


def edited_states(space: Workspace, cases: Sequence[Case], job: Job, means: Means) -> Tensor:
    """[case, variant, d_model]: what the unembedding reads at the last token."""
    network = space.network
    order = sorted(range(len(job.variants)), key=lambda index: changed_parts(job.variants[index]))
    groups = [list(same) for _, same in groupby(order, key=lambda index: first_layer(network, job.variants[index]))]

    sequences = [case.tokens for case in cases]
    added = new_tokens(sequences)
    live = [min(new, len(case.tokens) - _first_change(case)) for new, case in zip(added, cases, strict=True)]
    per_variant = max(min(_ROWS_PER_VARIANT, max(sum(live), sum(added) // 8)), max(live) // 4, 1)
    at_once = min(max(map(len, groups)), max(space.rows // per_variant, 1))
    plans = [
        Plan.of(network, group[some], job.variants)
        for group in groups
        for some in split_evenly([1] * len(group), at_once)
    ]

    states = network.embedding.new_empty(len(cases), len(job.variants), network.embedding.shape[1])
    for batch in space.batches(sequences, [rows * at_once for rows in live]):
        for plan, values in zip(plans, _run_batch(network, cases[batch], job, plans, means), strict=True):
            states[batch, plan.members] = values.transpose(0, 1)
    return states


def _first_change(case: Case) -> int:
    """Until the donor differs, patching changes nothing. The last token is always run, as it gives the result."""
    first = len(case.tokens) - 1
    for positions, sources, donor, _ in case.placements:
        same = len(case.tokens) - new_tokens([donor, case.tokens])[1]
        changed = (at for at, source in zip(positions, sources or positions, strict=True) if at >= same or source != at)
        first = min(first, next(changed, first))
    return first


def _run_batch(
    network: Network, cases: Sequence[Case], job: Job, plans: Sequence[Plan], means: Means
) -> Iterator[Tensor]:
    base, live = Tree(), Tree()
    earlier: dict[int, int] = {}
    last = []
    for case in cases:
        own, first = base.add(case.tokens), _first_change(case)
        labels = list(zip(own, *source_rows(case, base, means), strict=True))
        before = [earlier.setdefault(row, ~len(earlier)) for row in own[:first]]
        last.append(live.add(labels[first:], after=before)[-1])

    starts = {plan.start for plan in plans}
    sites = {("resid", start) for start in starts}
    attended = {(kind, layer) for kind in ("keys", "v") for layer in range(min(starts), network.n_layers) if earlier}
    sites |= attended | job.sites("donor")
    recorder, base_rows = Recorder(sites), Rows.of(network, base)
    depth = max(layer + (kind != "resid") for kind, layer in sites)
    forward(network, base_rows, embed(network, base, base_rows), recorder, stop=depth)

    sources = np.array(live.labels)
    own_rows, fills = indices(network, sources[:, 0]), Fills(network, job, sources[:, 1:], recorder.seen, means)
    earlier_rows = indices(network, list(earlier))
    context = {site: recorder.seen[site][:, earlier_rows] for site in attended}

    def unedited(site: Site) -> Tensor:
        return recorder.seen[site][:, own_rows]

    rows, last_rows = Rows.of(network, live, last), indices(network, last)
    for plan in plans:
        editor = Editor(network, plan, fills, last_rows, unedited, context)
        x = forward(network, rows, unedited(("resid", plan.start)), editor, start=plan.start)
        yield network.final_norm(x)[plan.branch_of]
