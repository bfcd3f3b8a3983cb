"""Running a job: record the unedited pass, then run again from each plan's first edited layer."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from circuitcheck.engine.edits import Editor, Plan
from circuitcheck.engine.fills import Fills, Means, sources_of
from circuitcheck.engine.jobs import Case, Job, Placement
from circuitcheck.engine.lanes import Lanes, Pass
from circuitcheck.engine.run import Rerun, Run, Workspace, split_evenly

Slots = frozenset[int]

_ROWS_PER_VARIANT = 64
"""Fewer than this, and the unedited pass and the last layer become small, slow products."""
_FEW_GPU_ROWS = 2048
"""Up to this many, a GPU waits on Python, so fewer passes save more than fewer rows would."""


def edited_states(space: Workspace, cases: Sequence[Case], job: Job, means: Means) -> Tensor:
    """[case, variant, d_model]: what the unembedding reads at the last token."""
    run, sequences = space.run, [case.tokens for case in cases]
    rows = run.rows_rerun(cases)
    # Each variant gets enough of a pass's rows for its products to be quick, and for the longest prompt.
    wanted = max(sum(rows), sum(run.rows_recorded(sequences)) // 8)
    per_variant = max(min(_ROWS_PER_VARIANT, wanted), max(rows) // 4, 1)
    together = run.anatomy.device.type == "cuda" and sum(rows) <= _FEW_GPU_ROWS
    groups = {slots: _by_start(run, job, members) for slots, members in _by_slots(job, together).items()}
    largest = max(len(members) for some in groups.values() for members in some.values())
    # A user's hook sees each prompt once in a batch.
    at_once = 1 if job.has_hooks else min(largest, max(space.rows // per_variant, 1))
    plans = {slots: list(_plans(run, job, some, at_once)) for slots, some in groups.items()}

    states = run.anatomy.zeros(len(cases), len(job.variants), run.anatomy.widths[run.anatomy.state])
    lanes = Lanes(run)
    for batch in space.batches(sequences, [each * at_once for each in rows]):
        _add_batch(lanes, space, cases[batch], job, plans, means, out=states[batch])
    lanes.finish()
    return states


def _by_slots(job: Job, together: bool) -> dict[Slots, list[int]]:
    """Variants that each use one slot, as in a trace, are run apart: a later role leaves more rows as they were."""
    used = [frozenset(change.slot for change in variant.changes) for variant in job.variants]
    if together or job.covering or any(len(slots) > 1 for slots in used) or len(job.fills) < 2:
        return {frozenset(range(len(job.fills))): list(range(len(used)))}
    return {slots: [index for index, own in enumerate(used) if own == slots] for slots in dict.fromkeys(used)}


def _by_start(run: Run, job: Job, members: Sequence[int]) -> dict[int, list[int]]:
    """By the first layer that they need, with like variants next to each other."""
    groups: dict[int, list[int]] = {}
    for index in sorted(members, key=lambda index: job.variants[index].changed):
        layers = [change.part.layer for change in job.variants[index].changed]
        groups.setdefault(0 if job.has_hooks else min(layers, default=run.anatomy.n_layers), []).append(index)
    return groups


def _plans(run: Run, job: Job, by_start: dict[int, list[int]], at_once: int) -> Iterator[Plan]:
    for start, members in by_start.items():
        for some in split_evenly([1] * len(members), at_once):
            yield Plan.of(run.anatomy, job, members[some], start, run.can_fork)


def _add_batch(
    lanes: Lanes,
    space: Workspace,
    cases: Sequence[Case],
    job: Job,
    plans: dict[Slots, list[Plan]],
    means: Means,
    out: Tensor,
) -> None:
    run, sites = space.run, job.sites("donor")

    def carry_out(plan: Plan, rerun: Rerun, fills: Fills) -> None:
        out[:, plan.members] = rerun.states(Editor(run.anatomy, plan, fills))[plan.branch_of].transpose(0, 1)

    def cost(plan: Plan, rerun: Rerun) -> int:
        return len(rerun.sources) * plan.n_branches * (run.anatomy.n_layers + 1 - plan.start)

    narrowed = {slots: [_with_only(case, slots) for case in cases] for slots in plans}
    starts = {slots: {plan.start for plan in some} for slots, some in plans.items()}
    to_resume = [need for slots, some in narrowed.items() for need in run.needed_to_resume(some, starts[slots])]
    # The prompts' own values serve as a path's senders, and as the heads of the layer that a pass starts at.
    latest = max(map(max, starts.values()))
    unedited, paths = space.unedited(cases, {site for site in sites if site[1] <= latest}, sites, to_resume)
    for slots, some in narrowed.items():
        rerun = run.rerun(some, job, [sources_of(case, paths, means) for case in some], unedited)
        fills = Fills(run.anatomy, job, rerun.sources, unedited.values, means)
        passes = [Pass(partial(carry_out, plan, rerun, fills), cost(plan, rerun)) for plan in plans[slots]]
        lanes.add(passes, unedited.nbytes)


def _with_only(case: Case, slots: Slots) -> Case:
    return case._replace(
        placements=tuple(each if at in slots else Placement(()) for at, each in enumerate(case.placements))
    )
