"""The questions that the engine answers. Each gives an array with one row for each case."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TextIO

import numpy as np
import torch
from torch import Tensor

from circuitcheck.core.origins import Origin
from circuitcheck.core.parts import Part
from circuitcheck.engine import edited, readings
from circuitcheck.engine.devices import matmul_precision
from circuitcheck.engine.jobs import Case, Job
from circuitcheck.engine.means import pool_means
from circuitcheck.engine.packed.edge_gradients import edge_effects
from circuitcheck.engine.packed.edges import rewired_states
from circuitcheck.engine.run import Workspace
from circuitcheck.engine.schedule import Compute, Scheduler
from circuitcheck.engine.scores import UserScore, objective, scores_of
from circuitcheck.engine.store import digest


@dataclass(frozen=True)
class Executor:
    """Some cases, and the scheduler of the run that was chosen for them."""

    cases: Sequence[Case]
    job: Job | None
    origin: Origin
    """For the measurement that is made of an answer."""
    scheduler: Scheduler
    progress: TextIO | None

    def scores(self, score: str | UserScore, lens: bool = False) -> np.ndarray:
        """[case, variant, ...], or with `lens` [case, layer, ...].

        Nothing that passes through a user's function is stored, since its code cannot be keyed.
        """
        job = self.job

        def compute(space: Workspace, cases: Sequence[Case]) -> Tensor:
            if lens:
                states = readings.lens_states(space, cases)
            else:
                states = self._edited_states(job, space, cases) if job else self._survey(space, cases).states[:, None]
            if score == "kl":
                states = torch.cat([self._baseline_states(space, cases)[:, None], states], 1)
            with matmul_precision(states.device, "float32"):  # TF32 would round large logits by whole units.
                return scores_of(space.run.anatomy, states, cases, score, space.rows)

        is_keyed = isinstance(score, str) and not (job and job.has_hooks)
        request = digest(job and (job.variants, job.fills), score, lens) if is_keyed else None
        return self._measure(request, compute, len(job.variants) if job else 1)

    def attribution(self, scaled: bool) -> np.ndarray:
        """[case, layer, head]"""

        def compute(space: Workspace, cases: Sequence[Case]) -> Tensor:
            found = self._survey(space, cases, with_answers=True)
            return found.written / found.scale[:, None, None] if scaled else found.written

        return self._measure(("attribution", scaled), compute)

    def attention(self) -> np.ndarray:
        """[case, layer, head]"""

        def compute(space: Workspace, cases: Sequence[Case]) -> Tensor:
            return _totals(space, cases)(self._survey(space, cases).attention)

        return self._measure(("attention",), compute)

    def written_from(self, head: Part, toward_source: bool, attended: bool) -> np.ndarray:
        """[case]: summed over the positions and weighted by attention, or else averaged over them."""

        def compute(space: Workspace, cases: Sequence[Case]) -> Tensor:
            found, total = self._survey(space, cases), _totals(space, cases)
            key = ("written", [(case.tokens, case.answers) for case in cases], head, toward_source)
            written = self.scheduler.kept.once(
                key, lambda: readings.written_per_source(space, cases, head, toward_source)
            )
            if attended:
                return total(written * found.attention[:, head.layer, head.unit]) / found.scale
            return total(written) / total(torch.ones_like(written)) / found.scale

        return self._measure(("written", head, toward_source, attended), compute)

    def activations(self, part: Part) -> np.ndarray:
        """[case, width]"""
        return self._measure(("activations", part), partial(readings.activations, part=part))

    def linear_effects(self, kind: str) -> np.ndarray:
        """[case, layer that has this kind, unit]"""
        return self._measure(("linear effects", kind), partial(readings.linear_effects, kind=kind), cost=16)

    def edge_effects(self, metric: str, fractions: tuple[float, ...]) -> np.ndarray:
        """[case, edge]"""

        def compute(space: Workspace, cases: Sequence[Case]) -> Tensor:
            assert self.job
            in_float32 = matmul_precision(space.run.anatomy.device, "float32")
            return edge_effects(
                space, cases, self.job, partial(in_float32(objective), space.run.anatomy, metric), fractions
            )

        return self._measure(("edge effects", metric, fractions), compute, cost=4 * len(fractions))

    def _survey(self, space: Workspace, cases: Sequence[Case], with_answers: bool = False) -> readings.Survey:
        """Only `written` depends on the answers, so for all else any survey of these tokens will do."""
        once, key = self.scheduler.surveys.once, [case.tokens for case in cases]
        compute, answers = partial(readings.survey, space, cases), [case.answers for case in cases]
        found = once(key, compute)
        return once((key, answers), compute) if with_answers and found.answers != answers else found

    def _baseline_states(self, space: Workspace, cases: Sequence[Case]) -> Tensor:
        order = sorted(range(len(cases)), key=lambda at: (space.run.bucket(cases[at].baseline), cases[at].baseline))
        states = self._survey(space, [cases[at]._replace(tokens=cases[at].baseline) for at in order]).states
        return states[space.run.anatomy.indices(np.argsort(order))]

    def _edited_states(self, job: Job, space: Workspace, cases: Sequence[Case]) -> Tensor:
        def compute() -> Tensor:
            pools = {key: job.pools[key] for key in sorted({key for case in cases for key in case.pools})}
            means = pool_means(space, pools, sorted(job.sites("mean")), self.scheduler.kept)
            return (rewired_states if job.writers else edited.edited_states)(space, cases, job, means)

        key = ([(case.tokens, case.placements) for case in cases], job.variants, job.fills)
        return compute() if job.has_hooks else self.scheduler.kept.once(key, compute)

    def _measure(self, request: object, compute: Compute, cost: int = 1) -> np.ndarray:
        return self.scheduler.measure(request, self.cases, compute, cost, self.progress)


def _totals(space: Workspace, cases: Sequence[Case]) -> Callable[[Tensor], Tensor]:
    return partial(readings.sum_at, space.run.anatomy, cases=cases, positions=[case.read_at for case in cases])
