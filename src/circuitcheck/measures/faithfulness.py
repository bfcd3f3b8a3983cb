"""How much of the behaviour the best edges keep, as there are more of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from circuitcheck.core.circuit import Circuit
from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.interventions import Intervention, Reference, only
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.measures.arguments import takes_model_and_prompts
from circuitcheck.measures.edge_scores import EdgeScores
from circuitcheck.measures.predictions import measure_each
from circuitcheck.measures.scoring import Metric
from circuitcheck.stats.samples import Statistic, absolute_share, ratio
lazy from circuitcheck.engine.model import Model

MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
_TRAPEZOID = np.asarray(np.trapezoid(np.eye(len(MIB_SHARES)), MIB_SHARES))
"""What each point adds to the area under MIB's curve."""

Gains = Callable[[tuple[int, ...], bool], tuple[Measurement, Measurement]]
"""From sizes, and whether edges rank by signed score, to [prompt, size] of circuit − empty, and intact − empty."""


@dataclass(frozen=True, eq=False, repr=False)
class Curve:
    scores: EdgeScores
    sizes: tuple[int, ...]
    _gains: Gains

    @cached_property
    def shares(self) -> dict[int, Statistic]:
        """For each size, the `sufficiency` of `scores.top(size)`."""
        gains, whole = self._gains(self.sizes, False)
        return {
            size: replace(
                ratio(gains[:, at], whole), label=f"share kept by the top {size:,} edges by {self.scores.method}"
            )
            for at, size in enumerate(self.sizes)
        }

    @property
    def cpr(self) -> Statistic:
        """MIB's circuit performance ratio: the area under the curve by signed score. More is better."""
        gains, whole = self._gains(self._mib_sizes(), True)
        area = (gains @ _TRAPEZOID).labelled(f"area of circuit − empty by {self.scores.method}", whole.unit)
        return replace(ratio(area, whole), label=f"CPR of {self.scores.method}")

    @property
    def cmd(self) -> Statistic:
        """MIB's circuit–model distance: the area between 1 and the curve by absolute score. Less is better."""
        gains, whole = self._gains(self._mib_sizes(), False)
        distance = absolute_share(gains - whole, whole, _TRAPEZOID)
        return replace(distance, label=f"CMD of {self.scores.method}")

    def __repr__(self) -> str:
        gains, whole = self._gains(self.sizes, False)
        points = ", ".join(
            f"{size:,}: {gain / whole.mean():.2f}" for size, gain in zip(self.sizes, gains.mean(), strict=True)
        )
        return f"<share kept by the top edges: {points}. See .shares, .cpr and .cmd>"

    def _mib_sizes(self) -> tuple[int, ...]:
        if len(self.scores) < len(self.scores.graph):
            raise CircuitcheckError("CPR and CMD need a score for every edge")
        return _mib_sizes(self.scores)


@takes_model_and_prompts
def faithfulness_curve(
    model: Model,
    prompts: PromptSet,
    scores: EdgeScores,
    method: str = "corrupt",
    *,
    sizes: Iterable[int] | None = None,
    reference: Reference = None,
    metric: Metric | None = None,
) -> Curve:
    """The share of the behaviour that the top edges keep alone, at each of `sizes`, or at MIB's ten shares of them.

    The metric is the scores' own unless you give one. For a verdict, use prompts that had no say in the scores.
    """
    if not isinstance(scores, EdgeScores):
        raise CircuitcheckError(f"expected the result of score_edges(...), found {scores!r:.60}")
    alone, nothing = only(scores.top(1), method, reference=reference), Circuit.of(())
    intact = Intervention((replace(alone.edits[0], circuit=nothing, all_other=()),))

    def run_of(size: int, ranked: Circuit) -> Intervention:
        return intact if size == len(scores.graph) else alone.on(ranked.with_edges(ranked.edges[:size]))

    @cache
    def gains(sizes: Sequence[int], signed: bool) -> tuple[Measurement, Measurement]:
        ranked = scores.top(max([1, *(size for size in sizes if size != len(scores.graph))]), signed=signed)
        runs = [run_of(size, ranked) for size in (0, len(scores.graph), *sizes)]
        values = measure_each(model, prompts, metric or scores.metric, runs)
        found = (values - values[:, 0]).labelled("circuit − empty")
        return found[:, 2:], found[:, 1].labelled("intact − empty")

    chosen = sorted(set(_mib_sizes(scores) if sizes is None else sizes))
    if not chosen or chosen[0] < 0:
        raise CircuitcheckError(f"expected numbers of edges, found {chosen}")
    curve = Curve(scores, tuple(chosen), gains)
    _ = curve.shares
    return curve


def _mib_sizes(scores: EdgeScores) -> tuple[int, ...]:
    return tuple(int(share * len(scores)) for share in MIB_SHARES)
