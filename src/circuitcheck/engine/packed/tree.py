"""One row for each distinct prefix. A token's activations depend only on the tokens up to it, so prompts share rows."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise


class Tree:
    """Distinct prefixes, numbered in the order they are met."""

    def __init__(self) -> None:
        self._rows: dict[tuple[int, Hashable], int] = {}
        self.labels: list[Hashable] = []
        self.positions: list[int] = []
        self._paths: list[list[int]] = []

    def __len__(self) -> int:
        return len(self.labels)

    def add(self, labels: Iterable[Hashable], after: Sequence[int] = (), share: bool = True) -> list[int]:
        """The rows of one more prompt. `after` is a prefix whose rows are kept elsewhere, from `elsewhere`."""
        path = list(after)
        for label in labels:
            row = self._rows.setdefault((path[-1] if path else -1, label), len(self)) if share else len(self)
            if row == len(self):
                self.labels.append(label)
                self.positions.append(len(path))
                self._paths.append(path)
            path.append(row)
        return path

    def visible(self, row: int, window: int | None) -> tuple[list[int], list[int]]:
        """The rows that it attends to: those of this tree, and those kept elsewhere."""
        stop = self.positions[row] + 1
        seen = self._paths[row][max(stop - (window or stop), 0) : stop]
        return [each for each in seen if each >= 0], [elsewhere(each) for each in seen if each < 0]


def elsewhere(row: int) -> int:
    """Rows kept outside a tree are numbered −1, −2, ... inside it. This converts in either direction."""
    return -1 - row


def new_tokens(sequences: Sequence[Sequence[int]]) -> list[int]:
    """How many rows each of these sorted sequences adds to a tree."""

    def shared(a: Sequence[int], b: Sequence[int]) -> int:
        return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))

    return [len(b) - shared(a, b) for a, b in pairwise([(), *sequences])]
