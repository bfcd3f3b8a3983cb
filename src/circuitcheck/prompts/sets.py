"""A prompt, and a set of them."""

from __future__ import annotations

import random
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from circuitcheck.errors import PromptError

if TYPE_CHECKING:
    import pandas as pd

Answer = str | int
"""Text exactly as it follows the prompt, or a token id."""


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    correct: tuple[Answer, ...]
    incorrect: tuple[Answer, ...]
    place: str
    """File and row, for error messages."""
    corrupted: str | None = None
    cluster: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    """The row's other cells. Any that holds a word of the prompt can be used as a role."""
    token_roles: Mapping[str, int] = field(default_factory=dict)
    """Roles given as a token index, BOS not counted."""

    def __getitem__(self, column: str) -> str:
        try:
            return self.columns[column_key(column)]
        except KeyError:
            found = ", ".join([*self.columns, *self.token_roles]) or "none"
            raise PromptError(f"{self.place}: no column {column!r} (other columns: {found})") from None


def as_it_looks(text: str) -> str:
    """No-break spaces, and accents stored as two code points, look like the plain forms but tokenise differently."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ")


def column_key(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").replace('"', " ").split())


@dataclass(frozen=True)
class PromptSet:
    rows: tuple[Prompt, ...]
    name: str
    bos: bool = True
    breakdown: str | None = None
    """A column whose groups the report also shows one by one."""
    dropped: int = 0
    """Pairs left out by `drop_unpatchable`."""

    def __post_init__(self) -> None:
        if not self.rows:
            raise PromptError(f"{self.name}: no prompts")

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self.rows)

    def __getitem__(self, index: int) -> Prompt:
        return self.rows[index]

    @cached_property
    def texts(self) -> list[str]:
        return [row.text for row in self.rows]

    @cached_property
    def clusters(self) -> list[str]:
        """The unit each prompt is resampled in. Repeats of a prompt share one, so they add no false precision."""
        first: dict[str, Prompt] = {}
        for row in self.rows:
            earlier = first.setdefault(row.text, row)
            if earlier.cluster != row.cluster:
                raise PromptError(
                    f"{row.place}: repeats the prompt of {earlier.place} in another cluster, which would count it "
                    "as independent evidence; remove one, or give both the same cluster"
                )
        return [row.cluster or row.text for row in self.rows]

    @property
    def repeats(self) -> int:
        return len(self.rows) - len(set(self.texts))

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

    def with_bos(self, bos: bool) -> PromptSet:
        return replace(self, bos=bos)

    def corrupted_by(self, column: str) -> PromptSet:
        """Use another column as the corrupted prompt."""
        return self.map(lambda row: replace(row, corrupted=row[column].rstrip(" ")))

    def sample(self, count: int, seed: int = 0) -> PromptSet:
        """Random prompts. With one seed, a larger sample contains every smaller one."""
        if not 0 < count <= len(self):
            raise PromptError(f"{self.name}: cannot take {count} of {len(self)} prompts")
        return self.take(random.Random(seed).sample(range(len(self)), len(self))[:count])

    def shuffled_labels(self, seed: int = 0) -> PromptSet:
        """Deal the answers out at random, for a negative control."""
        donors = iter(random.Random(seed).sample(self.rows, len(self.rows)))
        return self.map(lambda row: replace(row, correct=(donor := next(donors)).correct, incorrect=donor.incorrect))

    def halves(self, seed: int = 0) -> tuple[PromptSet, PromptSet]:
        """Two sets that share no cluster, each with half the clusters of every breakdown group."""
        groups = self.column(self.breakdown) if self.breakdown else [""] * len(self)
        group_of = dict(sorted(zip(self.clusters, groups, strict=True)))
        if len(group_of) < 2:
            raise PromptError(f"{self.name}: one cluster cannot be split in two")
        shuffled = random.Random(seed).sample(list(group_of), len(group_of))
        first = set(sorted(shuffled, key=group_of.__getitem__)[::2])
        return self.in_clusters(first), self.in_clusters(group_of.keys() - first)

    def in_clusters(self, clusters: Iterable[str]) -> PromptSet:
        wanted = set(clusters)
        return self.take(index for index, cluster in enumerate(self.clusters) if cluster in wanted)

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        def cells(row: Prompt) -> dict[str, Any]:
            answers = {"correct": show_answers(row.correct), "incorrect": show_answers(row.incorrect)}
            return {"prompt": row.text, **answers, "corrupted": row.corrupted, "cluster": row.cluster, **row.columns}

        return pd.DataFrame(map(cells, self.rows)).dropna(axis="columns", how="all")

    def __repr__(self) -> str:
        return f"<{self.name}: {len(self)} prompts in {len(set(self.clusters))} clusters>"

    def _repr_html_(self) -> str:
        return self.to_frame().to_html(max_rows=10, show_dimensions=True)


def show_answers(answers: tuple[Answer, ...]) -> str:
    shown = [answer if isinstance(answer, str) else f"token {answer}" for answer in answers]
    return "|".join(shown if len(shown) <= 4 else [*shown[:2], "…", shown[-1]])
