"""Running a job: record the unedited pass, then run again from each plan's first edited layer."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor

from circuitcheck.engine.edits import Editor, Plan
from circuitcheck.engine.fills import Fills, Means, sources_of
from circuitcheck.engine.jobs import Case, Job, Pool, Site
from circuitcheck.engine.run import Run, Workspace, split_evenly
from circuitcheck.engine.tensors import widened

_ROWS_PER_VARIANT = 64
"""Fewer than this, and the unedited pass and the last layer become small, slow products."""


def edited_states(space: Workspace, cases: Sequence[Case], job: Job, means: Means) -> Tensor:
    """[case, variant, d_model]: what the unembedding reads at the last token."""
    run, sequences = space.run, [case.tokens for case in cases]
    rows = run.rows_rerun(cases)
    # Each variant gets enough of a pass's rows for its products to be quick, and for the longest prompt.
    wanted = max(sum(rows), sum(run.rows_recorded(sequences)) // 8)
    per_variant = max(min(_ROWS_PER_VARIANT, wanted), max(rows) // 4, 1)
    plans, at_once = _plans(run, job, max(space.rows // per_variant, 1))

    states = run.anatomy.zeros(len(cases), len(job.variants), run.anatomy.widths[run.anatomy.state])
    for batch in space.batches(sequences, [each * at_once for each in rows]):
        for plan, values in zip(plans, _run_batch(run, cases[batch], job, plans, means), strict=True):
            states[batch, plan.members] = values.transpose(0, 1)
    return states


def _plans(run: Run, job: Job, most: int) -> tuple[list[Plan], int]:
    """Variants that start in the same layer go together, up to `most` of them. Also, how many that can be."""

    def start(index: int) -> int:
        changed = job.variants[index].changed
        return 0 if job.has_hooks else min((part.layer for part, _ in changed), default=run.anatomy.n_layers)

    order = sorted(range(len(job.variants)), key=lambda index: job.variants[index].changed)
    groups = [list(same) for _, same in groupby(order, start)]
    at_once = 1 if job.has_hooks else min(max(map(len, groups)), most)  # A user's hook sees each prompt once.
    return [
        Plan.of(run.anatomy, {index: job.variants[index] for index in group[some]}, start(group[0]), run.can_fork)
        for group in groups
        for some in split_evenly([1] * len(group), at_once)
    ], at_once


def _run_batch(run: Run, cases: Sequence[Case], job: Job, plans: Sequence[Plan], means: Means) -> Iterator[Tensor]:
    sequences = [tokens for case in cases for tokens in case.sequences]
    unedited = run.record(sequences, run.needed_to_resume(cases, {plan.start for plan in plans}) | job.sites("donor"))
    paths = dict(zip(sequences, unedited.paths, strict=True))
    rerun = run.rerun(cases, job, [sources_of(case, paths, means) for case in cases], unedited)
    fills = Fills(run.anatomy, job, rerun.sources, unedited.values, means)
    for plan in plans:
        yield rerun.states(Editor(run.anatomy, plan, fills))[plan.branch_of]


def pool_means(space: Workspace, pools: Mapping[str, Pool], sites: set[Site]) -> Means:
    run, anatomy = space.run, space.run.anatomy
    *firsts, count = accumulate((len(pool[0].positions) for pool in pools.values()), initial=0)
    starts = dict(zip(pools, firsts, strict=True))
    members = sorted((member, starts[key]) for key, pool in pools.items() for member in pool)
    members.sort(key=lambda each: run.bucket(each[0].tokens))
    sums = {site: widened(anatomy.zeros(count, anatomy.widths[site])) for site in sites}

    sequences, sizes = [member.tokens for member, _ in members], [len(member.positions) for member, _ in members]
    for batch in Workspace(run, space.rows).batches(sequences, [size / 4 for size in sizes]):
        found, some = run.record(sequences[batch], sites), members[batch]
        rows = [np.take(path, member.positions) for path, (member, _) in zip(found.paths, some, strict=True)]
        sources = anatomy.indices(np.concatenate(rows))
        targets = anatomy.indices(np.concatenate([start + np.arange(len(member.positions)) for member, start in some]))
        shares = np.repeat([member.weight for member, _ in some], sizes[batch])
        weights = torch.from_numpy(shares)[:, None].to(next(iter(sums.values())), non_blocking=True)
        for site, total in sums.items():
            total.index_add_(0, targets, found.values[site][0, sources] * weights)
    return Means({site: total.to(anatomy.dtype)[None] for site, total in sums.items()}, starts)
