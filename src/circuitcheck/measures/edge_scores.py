"""Each edge's score, and the circuits that are chosen by them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral

import numpy as np
lazy import pandas as pd

from circuitcheck.core.circuit import Circuit
from circuitcheck.core.design import FEWEST_UNITS
from circuitcheck.core.edges import Edge, parse_edges
from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.graph import Graph
from circuitcheck.core.origins import Choice
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.measures.scoring import Metric
from circuitcheck.stats.samples import SEED
from circuitcheck.stats.sweeps import chosen_again

_NEARLY_ALWAYS = 0.95


@dataclass(frozen=True)
class Stability:
    """How often the top edges stay on top, when the prompts' clusters are resampled."""

    chosen: Mapping[Edge, float]
    """For each, the share of resamples."""
    kept: np.ndarray
    """For each resample, the share of the edges."""

    def __str__(self) -> str:
        low, high = np.quantile(self.kept, [0.025, 0.975])
        sure = sum(share >= _NEARLY_ALWAYS for share in self.chosen.values())
        return (
            f"Resampling the prompts that chose them keeps {self.kept.mean():.0%} of the {len(self.chosen):,} edges "
            f"({low:.0%} to {high:.0%} in 95% of resamples); {sure:,} stay in {_NEARLY_ALWAYS:.0%} or more."
        )

    __repr__ = __str__


@dataclass(frozen=True, eq=False)
class EdgeScores:
    """A score is positive if the edge helps: corrupting it would move the run away from the intact one."""

    graph: Graph
    numbers: np.ndarray
    """Of the edges that were scored."""
    sums: np.ndarray
    """[side, group, edge]. A group is some whole clusters, and side 0 has the prompts of `first_half`."""
    counts: np.ndarray
    """[side, group]"""
    prompts: PromptSet
    first_half: frozenset[str]
    method: str
    metric: Metric
    again: Callable[[PromptSet], EdgeScores]
    """The same scoring on other prompts."""

    @cached_property
    def values(self) -> np.ndarray:
        """[edge]: the means over prompts."""
        return self.sums.sum((0, 1), float) / self.counts.sum()

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, name: str | Edge) -> float:
        places = np.flatnonzero(np.isin(self.numbers, wanted := self.graph.numbers(parse_edges(name))))
        if len(wanted) != 1 or len(places) != 1:
            raise CircuitcheckError(f"{name} is not one of the edges that were scored")
        return float(self.values[places[0]])

    def top(self, count: int, *, signed: bool = False) -> Circuit:
        """The edges with the largest absolute or `signed` scores. For a verdict on them, see `discover`."""
        places = self._best(count, signed)
        edges = self.graph.edges(self.numbers[places])
        choice = Choice((f"{count} edges",), len(self), self.prompts.identities)
        return Circuit.of_edges(edges, self.graph, dict(zip(edges, self.values[places].tolist(), strict=True)), choice)

    def stability(self, count: int, seed: int = SEED) -> Stability | None:
        """Of `top(count)`. None if there are too few clusters to resample."""
        places, groups = self._best(count, False), self.counts.sum(0) > 0
        if groups.sum() < FEWEST_UNITS:
            return None
        again = chosen_again(self.sums.sum(0)[groups], places, seed)
        edges = self.graph.edges(self.numbers[places])
        return Stability(dict(zip(edges, again.mean(0).tolist(), strict=True)), again.mean(1))

    def on(self, prompts: PromptSet) -> EdgeScores:
        """The scores of those prompts that are also in another set. Any but the first half are scored again."""
        wanted = set(prompts.texts)
        if (some := self.prompts.where(lambda row: row.text in wanted)).rows == self.prompts.rows:
            return self
        if set(some.texts) != self.first_half:
            return self.again(some)
        return replace(self, sums=self.sums[:1], counts=self.counts[:1], prompts=some)

    def shuffled(self, seed: int = SEED) -> EdgeScores:
        """The same scores, dealt out to the edges at random, for a negative control."""
        return replace(
            self,
            numbers=np.random.default_rng(seed).permutation(self.numbers),
            method=f"shuffled {self.method}",
            again=lambda prompts: self.again(prompts).shuffled(seed),
        )

    def to_frame(self) -> pd.DataFrame:
        """One row per edge, the largest first."""
        scores = self.top(len(self)).scores
        return pd.DataFrame([(*map(str, edge), scores[edge]) for edge in scores], columns=["writer", "reader", "score"])

    def __repr__(self) -> str:
        best = ", ".join(f"{edge} {score:+.3g}" for edge, score in self.top(min(len(self), 3)).scores.items())
        return f"<{self.method} scores of {len(self):,} edges over {len(self.prompts)} prompts: {best}, …>"

    def _best(self, count: int, signed: bool) -> np.ndarray:
        if not isinstance(count, Integral) or not 0 < count <= len(self):
            raise CircuitcheckError(f"cannot take the top {count!r} of {len(self):,} edges")
        return np.argsort(-(self.values if signed else abs(self.values)), kind="stable")[:count]
