"""A set of prompts."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, overload

lazy import pandas as pd

from circuitcheck.core.circuit import Roles, role_names
from circuitcheck.core.design import Design
from circuitcheck.core.errors import PromptError
from circuitcheck.core.factors import design_of
from circuitcheck.core.halves import sides
from circuitcheck.core.numbers import is_count
from circuitcheck.core.prompt import Prompt, gist, show_answers
from circuitcheck.core.same_rows import SameRows

_MOST_NOISE = 100
_DESIGNS = SameRows()

Bos = bool | Literal["auto"]
"""Whether prompts start with the BOS token. With "auto" they start as the model's usually do."""


@dataclass(frozen=True)
class Noise:
    at: tuple[str, ...]
    scale: float
    seed: int

    def __str__(self) -> str:
        return f"the prompt with noise of {self.scale:g} standard deviations on its embeddings at {', '.join(self.at)}"


@dataclass(frozen=True)
class PromptSet:
    rows: tuple[Prompt, ...]
    name: str
    bos: Bos = "auto"
    breakdown: str | None = None
    """A column whose groups the report also shows one by one."""
    dropped: int = 0
    """Pairs left out by `drop_unpatchable`."""
    sampled: tuple[str, ...] | None = None
    """The factors that intervals treat as sampled, if not all that the prompts declare or share."""
    per_token: bool = False
    """Whether an answer's log-probability is divided by its number of tokens."""
    noise: Noise | None = None
    """If set, each prompt's twin is itself with this noise."""

    def __post_init__(self) -> None:
        if not self.rows:
            raise PromptError(f"{self.name}: no prompts")
        if self.bos not in (True, False, "auto"):
            raise PromptError(f"{self.name}: bos must be True, False or 'auto', found {self.bos!r}")

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self.rows)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> PromptSet: ...
    def __getitem__(self, index: int | slice) -> Prompt | PromptSet:
        return replace(self, rows=self.rows[index]) if isinstance(index, slice) else self.rows[index]

    @cached_property
    def texts(self) -> list[str]:
        return [row.text for row in self.rows]

    @cached_property
    def clusters(self) -> list[str]:
        """Each prompt's `cluster`, or else its text."""
        first: dict[str, Prompt] = {}
        for row in self.rows:
            earlier = first.setdefault(row.text, row)
            if earlier.cluster != row.cluster:
                raise PromptError(
                    f"{row.place}: repeats the prompt of {earlier.place} in another cluster, which would count it "
                    "as independent evidence; remove one, or give both the same cluster"
                )
        return [row.cluster or gist(row.text) for row in self.rows]

    @cached_property
    def design(self) -> Design:
        """What intervals treat as sampled, and what as fixed."""
        _ = self.clusters
        return _DESIGNS.once(self.rows, self.sampled, lambda: design_of(self.rows, self.sampled))

    @cached_property
    def identities(self) -> frozenset[str]:
        """What two sets have in common if a choice made on one says something of the other."""
        clusters = (f"cluster: {row.cluster}" for row in self.rows if row.cluster)
        return frozenset([*map(gist, self.texts), *clusters])

    @property
    def repeats(self) -> int:
        return len(self.rows) - len(set(map(gist, self.texts)))

    def column(self, name: str) -> list[str]:
        return [row[name] for row in self.rows]

    def take(self, indices: Iterable[int]) -> PromptSet:
        return replace(self, rows=tuple(self.rows[index] for index in indices))

    def where(self, test: Callable[[Prompt], bool] | None = None, /, **columns: str) -> PromptSet:
        """The prompts that pass `test` and have these values, as in `where(voice="passive")`."""
        rows = tuple(
            row
            for row in self.rows
            if (test is None or test(row)) and all(row[name] == value for name, value in columns.items())
        )
        if not rows:
            raise PromptError(f"{self.name}: no prompt matches {columns or 'the test'}")
        return replace(self, rows=rows)

    def map(self, change: Callable[[Prompt], Prompt]) -> PromptSet:
        return replace(self, rows=tuple(map(change, self.rows)))

    def named(self, name: str) -> PromptSet:
        return replace(self, name=name)

    def with_bos(self, bos: Bos) -> PromptSet:
        return replace(self, bos=bos)

    def sampling(self, *factors: str) -> PromptSet:
        """Treat only these columns or lists as sampled. `sampling("prompt")` takes the prompts as independent."""
        return replace(self, sampled=factors)

    def corrupted_by(self, column: str) -> PromptSet:
        """Use another column as the corrupted prompt."""
        return replace(self, noise=None).map(
            lambda row: replace(row, corrupted=row[column].strip() and row.twin_from(row[column].rstrip(" ")))
        )

    def noised(self, at: Roles, scale: float = 3, seed: int = 0) -> PromptSet:
        """Make each prompt's twin the prompt itself, with Gaussian noise on the embeddings at those roles (ROME).

        `scale` is in standard deviations of the embedding matrix. Each prompt gets one draw, fixed by its text.
        """
        if not 0.01 <= scale <= _MOST_NOISE:
            raise PromptError(f"the scale of the noise must be from 0.01 to {_MOST_NOISE}, found {scale}")
        return replace(self, noise=Noise(role_names(at), round(scale, 2), seed))

    def sample(self, count: int, seed: int = 0) -> PromptSet:
        """Random prompts. With one seed, a larger sample contains every smaller one."""
        if not is_count(count, len(self)):
            raise PromptError(f"{self.name}: cannot take {count!r} of {len(self)} prompts")
        return self.take(random.Random(seed).sample(range(len(self)), len(self))[:count])

    def shuffled_labels(self, seed: int = 0) -> PromptSet:
        """Deal the answers out at random, for a negative control."""
        donors = iter(random.Random(seed).sample(self.rows, len(self.rows)))
        return self.map(lambda row: replace(row, correct=(donor := next(donors)).correct, incorrect=donor.incorrect))

    def halves(self, seed: int = 0) -> tuple[PromptSet, PromptSet]:
        """Two sets that share no cluster or other sampled level. Prompts that would join the two are in neither."""
        groups = self.column(self.breakdown) if self.breakdown else [""] * len(self)
        side_of = sides(self.design, self.clusters, groups, seed)
        if not {0, 1} <= set(side_of):
            raise PromptError(f"{self.name} cannot be split in two sets with nothing in common. {self.design}")
        first, second = (self.take(at for at, side in enumerate(side_of) if side == half) for half in (0, 1))
        return first, second

    def in_clusters(self, clusters: Iterable[str]) -> PromptSet:
        wanted = set(clusters)
        return self.take(index for index, cluster in enumerate(self.clusters) if cluster in wanted)

    def to_frame(self) -> pd.DataFrame:
        def cells(row: Prompt) -> dict[str, Any]:
            answers = {"correct": show_answers(row.correct), "incorrect": show_answers(row.incorrect)}
            return {"prompt": row.text, **answers, "corrupted": row.corrupted, "cluster": row.cluster, **row.columns}

        return pd.DataFrame(map(cells, self.rows)).dropna(axis="columns", how="all")

    def __repr__(self) -> str:
        return f"<{self.name}: {len(self)} prompts in {len(set(self.clusters))} clusters>"

    def _repr_html_(self) -> str:
        return self.to_frame().to_html(max_rows=10, show_dimensions=True)
