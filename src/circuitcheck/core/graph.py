"""All the edges of a model of one shape, numbered reader by reader."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from circuitcheck.core.edges import INPUT, LOGITS, Edge
from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.parts import HEAD_INPUTS, Part

MOST_EDGES = 5_000_000


@dataclass(frozen=True)
class Graph:
    n_layers: int
    n_heads: int
    parallel: bool
    """A layer's heads do not feed its own MLP."""
    d_model: int = field(default=0, compare=False)
    """Only written out: some files give a wrong one."""

    @cached_property
    def writers(self) -> list[Part]:
        """In the order that they write, as `readers` are in the order that they read."""
        return [INPUT, *self._by_layer("z")]

    @cached_property
    def readers(self) -> list[Part]:
        return [*self._by_layer(*HEAD_INPUTS), LOGITS]

    @cached_property
    def fed_by(self) -> np.ndarray:
        """[reader]: how many writers come before it."""
        earlier = np.array([1 + min(reader.layer, self.n_layers) * (self.n_heads + 1) for reader in self.readers])
        return earlier + [self.n_heads * (reader.kind == "mlp" and not self.parallel) for reader in self.readers]

    @cached_property
    def node_of(self) -> np.ndarray:
        """[reader]: the writer that it belongs to. The logits come after the last."""
        return np.array([self._writer_at.get(Edge(INPUT, each).node, len(self.writers)) for each in self.readers])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __str__(self) -> str:
        return f"{self.n_layers} {'parallel ' * self.parallel}layers of {self.n_heads} heads"

    def numbers(self, edges: Iterable[Edge]) -> np.ndarray:
        edges = list(edges)
        ends = [(self._reader_at.get(reader, -1), self._writer_at.get(writer, -1)) for writer, reader in edges]
        readers, writers = np.array(ends, np.int64).reshape(-1, 2).T
        if (absent := (readers < 0) | (writers < 0) | (writers >= self.fed_by[readers])).any():
            raise CircuitcheckError(f"{edges[absent.argmax()]} does not exist in a model with {self}")
        return self.number(readers, writers)

    def number(self, readers: Any, writers: Any) -> np.ndarray:
        return self._starts[readers] + writers

    def ends(self, numbers: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each edge's reader and writer."""
        numbers = np.asarray(numbers, np.int64)
        readers = np.searchsorted(self._starts, numbers, side="right") - 1
        return readers, numbers - self._starts[readers]

    def edges(self, numbers: Any) -> tuple[Edge, ...]:
        readers, writers = (each.tolist() for each in self.ends(numbers))
        return tuple(Edge(self.writers[start], self.readers[end]) for start, end in zip(writers, readers, strict=True))

    def connected(self, numbers: Any, from_input: bool = True) -> np.ndarray:
        """Those edges that lie on a path to the logits, and `from_input`."""
        numbers = np.asarray(numbers, np.int64)
        while True:
            readers, writers = self.ends(numbers)
            nodes = self.node_of[readers]
            is_read, is_fed = np.zeros((2, len(self.writers) + 1), bool)
            is_read[writers] = is_read[-1] = is_fed[nodes] = is_fed[0] = True
            if (kept := is_read[nodes] & (is_fed[writers] | (not from_input))).all():
                return numbers
            numbers = numbers[kept]

    def attended(self, numbers: Any) -> set[Part]:
        """The writers that those edges lead from, by any path, to a key or a value."""
        readers, writers = self.ends(numbers)
        is_found, count = np.zeros(len(self.writers) + 1, bool), -1
        while count < (count := int(is_found.sum())):
            is_found[writers[self._is_attended[readers] | is_found[self.node_of[readers]]]] = True
        return {self.writers[at] for at in np.flatnonzero(is_found)}

    @cached_property
    def _is_attended(self) -> np.ndarray:
        return np.array([reader.kind in ("k", "v") for reader in self.readers])

    def _by_layer(self, *kinds: str) -> list[Part]:
        units = [*((kind, head) for kind in kinds for head in range(self.n_heads)), ("mlp", 0)]
        return [Part(layer, kind, unit) for layer in range(self.n_layers) for kind, unit in units]

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *self.fed_by])

    @cached_property
    def _writer_at(self) -> dict[Part, int]:
        return {writer: at for at, writer in enumerate(self.writers)}

    @cached_property
    def _reader_at(self) -> dict[Part, int]:
        return {reader: at for at, reader in enumerate(self.readers)}
