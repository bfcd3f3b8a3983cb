"""What a way of running a model must offer. Everything else in the engine is written once, against this.

A run lays prompts out as *rows*, one for each token that it computes, and shows every activation as
[variant, row, width], with 1 for variants that do not differ yet.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.edits import Editor
from circuitcheck.engine.jobs import Case, Job, Site
from circuitcheck.prompts.tokens import Tokens

Sources = list[tuple[int, ...]]
"""For each position of a case: its own row in a recording, then the row that each slot takes its value from."""


class Need(NamedTuple):
    """Some sites that will be read, and at whose tokens."""

    sites: set[Site]
    sequences: Collection[Tokens]
    """Recorded ones, or their beginnings."""


@dataclass(frozen=True)
class Recording:
    """Activations of an unedited pass."""

    values: dict[Site, Tensor]
    paths: list[list[int]]
    """For each sequence, the row of each token."""

    @property
    def nbytes(self) -> int:
        """With its paths, or one that holds no site would never be evicted."""
        return sum(values.nbytes for values in self.values.values()) + 8 * sum(map(len, self.paths))


class Rerun(Protocol):
    """Recorded cases, laid out to be run again with edits."""

    @property
    def sources(self) -> np.ndarray:
        """[row, 1 + slot]: the `Sources` of the rows that are run again."""

    def states(self, editor: Editor) -> Tensor:
        """[branch, case, d_model]: what the unembedding reads at the last token."""


class Run(ABC):
    name: ClassVar[str]
    can_fork: ClassVar[bool]
    """Whether variants can share their rows until the layer in which they differ."""
    is_reentrant: ClassVar[bool]
    """Whether two threads can rerun at once."""
    anatomy: Anatomy

    @abstractmethod
    def remembering(self, limit: int) -> Run:
        """The same, but it keeps up to `limit` bytes of its unedited passes, and does not repeat those."""

    def for_all_of(self, sequences: Collection[Tokens]) -> Run:
        """The one to serve a measurement of these. Keeping more than fits would only push out what came first."""
        return self

    @staticmethod
    @abstractmethod
    def bucket(tokens: Tokens) -> int:
        """Only sequences of one bucket share a batch."""

    @abstractmethod
    def rows_recorded(self, sequences: Sequence[Tokens]) -> list[int]:
        """How many rows each of these sorted sequences adds to an unedited pass."""

    @abstractmethod
    def rows_rerun(self, cases: Sequence[Case]) -> list[int]:
        """The same for one variant's edited pass."""

    @abstractmethod
    def record(
        self, sequences: Sequence[Tokens], sites: Collection[Site], gradients: bool = False, needs: Sequence[Need] = ()
    ) -> Recording:
        """Run no further than the sites need. With `gradients` no rows are shared, and autograd follows the pass.

        If `needs` are given, what they do not ask for may be left unrun, as zeros.
        """

    @abstractmethod
    def record_last(self, sequences: Sequence[Tokens], sites: Collection[Site]) -> dict[Site, Tensor]:
        """For one batch, [sequence, width] at the last token. A pattern is [token, head], sequence after sequence."""

    @abstractmethod
    def needed_to_resume(self, cases: Sequence[Case], starts: set[int]) -> list[Need]:
        """What `rerun` must find in the recording, to start at these layers."""

    @abstractmethod
    def rerun(self, cases: Sequence[Case], job: Job, sources: Sequence[Sources], unedited: Recording) -> Rerun:
        """For one batch."""

    @abstractmethod
    def randomised(self, seed: int) -> Run:
        """The same shape with untrained weights. It gives scores only."""


@dataclass(frozen=True)
class Workspace:
    """A run, and how much goes through it at once."""

    run: Run
    rows: int
    """About how many rows go through a layer at once."""
    advance: Callable[[int], object] = bool
    """Told how many more prompts are done."""

    def unedited(
        self, cases: Sequence[Case], ours: set[Site], theirs: set[Site], to_resume: Sequence[Need]
    ) -> tuple[Recording, dict[Tokens, list[int]]]:
        """`ours` of the cases and `theirs` of their donors, and each one's rows."""
        donors = {tokens for case in cases for tokens in case.sequences[1:]}
        needs = [Need(ours, [case.tokens for case in cases]), Need(theirs, donors), *to_resume]
        sequences = sorted(donors.union(case.tokens for case in cases))
        found = self.run.record(sequences, {site for need in needs for site in need.sites}, needs=needs)
        return found, dict(zip(sequences, found.paths, strict=True))

    def batches(self, sequences: Sequence[Tokens], weights: Sequence[float] | None = None) -> Iterator[slice]:
        """`sequences` are sorted by bucket. `weights` are their costs in rows, where those are higher than usual."""
        # Shared rows are free to compute, but attention still gathers them for each prompt.
        costs = np.maximum(self.run.rows_recorded(sequences), [len(tokens) / 4 for tokens in sequences])
        costs = costs if weights is None else np.maximum(costs, weights)
        start = 0
        for _, same in groupby(sequences, self.run.bucket):
            stop = start + len(list(same))
            for batch in split_evenly(costs[start:stop].tolist(), self.rows):
                yield slice(start + batch.start, start + batch.stop)
                self.advance(batch.stop - batch.start)
            start = stop


def split_evenly(weights: Sequence[float], limit: float) -> list[slice]:
    """Consecutive stretches of about equal weight, near the limit, so that no batch is left tiny."""
    total = np.cumsum(weights)
    count = math.ceil(total[-1] / limit)
    cuts = np.searchsorted(total, total[-1] * np.arange(1, count) / count, side="right")
    return [slice(start, stop) for start, stop in pairwise(sorted({0, *cuts.tolist(), len(weights)}))]
