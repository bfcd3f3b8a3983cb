"""One row for each distinct prefix. A token's activations depend only on the tokens up to it, so prompts share rows."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from circuitcheck.core.sequences import common_start


class Visible(NamedTuple):
    """What some queries attend to."""

    counts: np.ndarray
    """For each query."""
    rows: np.ndarray
    """Query after query, in the order of their tokens."""


class Tree:
    """Distinct prefixes, numbered in the order they are met."""

    def __init__(self) -> None:
        self._rows: dict[tuple[int, Hashable], int] = {}
        self.labels: list[Hashable] = []
        self.positions: list[int] = []
        self._paths: list[int] = []
        """One after another."""
        self._starts: list[int] = []
        """For each row, where its path starts among them."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def links(self) -> Iterable[tuple[int, Hashable]]:
        """For each row of a tree whose prompts share theirs: the row before it, or −1, and its label."""
        return self._rows.keys()

    def add(self, labels: Sequence[Hashable], after: Sequence[int] = (), share: bool = True) -> list[int]:
        """The rows of one more prompt. `after` is a prefix whose rows are kept elsewhere, from `elsewhere`."""
        path, row = list(after), after[-1] if after else -1
        for label in labels if share else ():
            if (known := self._rows.get((row, label))) is None:
                break
            path.append(row := known)
        # Once a prompt has left the tree, all the rest of it is new.
        new = labels[len(path) - len(after) :]
        rows = range(len(self), len(self) + len(new))
        self._rows.update(zip(zip([row, *rows], new, strict=False), rows, strict=True))
        self.labels += new
        self.positions += range(len(path), len(path) + len(new))
        self._starts += [len(self._paths)] * len(new)
        path += rows
        self._paths += path
        return path

    def only(self, chosen: np.ndarray, kept: np.ndarray) -> Tree:
        """The `chosen` rows, to be run and not added to. Any other that they follow is among those `kept` elsewhere."""
        if chosen.all():
            return self
        some, rows = Tree(), np.flatnonzero(chosen).tolist()
        some.labels = [self.labels[row] for row in rows]
        some.positions, some._starts = (np.take(each, rows).tolist() for each in (self.positions, self._starts))
        some._paths = np.where(chosen, chosen.cumsum() - 1, elsewhere(kept.cumsum() - 1))[self._paths].tolist()
        return some

    def visible(self, queries: Sequence[int], window: int | None) -> Visible:
        stops = np.take(self.positions, queries) + 1
        counts = np.minimum(stops, window or stops)
        firsts = np.take(self._starts, queries) + stops - counts
        return Visible(counts, np.take(self._paths, runs(firsts, counts)))


def runs(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """From each of `firsts`, so many consecutive numbers."""
    return np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())


def elsewhere[Row: (int, np.ndarray)](row: Row) -> Row:
    """Rows kept outside a tree are numbered −1, −2, ... inside it. This converts in either direction."""
    return -1 - row


def new_tokens(sequences: Sequence[tuple[int, ...]]) -> list[int]:
    """How many rows each of these sorted sequences adds to a tree."""
    return [len(b) - common_start(a, b) for a, b in pairwise([(), *sequences])]
