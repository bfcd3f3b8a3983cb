"""Turns a request into pieces, and runs each piece that has not been measured before."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TextIO, TypeVar

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor
from tqdm.auto import tqdm

from circuitcheck.engine import readings, runs
from circuitcheck.engine.devices import batch_rows, matmul_precision
from circuitcheck.engine.jobs import Case, Item, Job
from circuitcheck.engine.network import Network
from circuitcheck.engine.packing import split_evenly
from circuitcheck.engine.readout import READOUTS
from circuitcheck.engine.runs import Workspace
from circuitcheck.engine.store import Store, digest
from circuitcheck.errors import ModelError
from circuitcheck.parts import Part
from circuitcheck.prompts.tokens import Answers, Tokens

_RUN_BYTES = 128_000_000
_LOGIT_ROWS = 256
# Tokens × variants in one stored piece: some seconds of work, which is the most that an interruption loses.
_PIECE = {"cpu": 40_000, "cuda": 1_000_000}

T = TypeVar("T")


class Piece(NamedTuple):
    cases: tuple[Case, ...]
    answers: tuple[Answers, ...]
    positions: tuple[Tokens, ...]


States = Callable[[Workspace, Piece], Tensor]
UserReadout = Callable[[Tensor, int], Any]
"""One prompt's logits and its index, to a number."""


class Executor:
    def __init__(self, build: Callable[[], Network], identity: str, device: str, precision: str, store: Store) -> None:
        """`identity` must change whenever the network's outputs could. `build` is called on first need."""
        self._build, self._identity, self._store = build, identity, store
        self._device, self._precision = torch.device(device), precision
        self._runs: LRUCache[str, Any] = LRUCache(_RUN_BYTES, getsizeof=_size)
        self._rows: int | None = None
        self.progress_stream: TextIO | None = None

    @cached_property
    def network(self) -> Network:
        return self._build()

    def randomised(self, seed: int) -> Executor:
        identity = digest(self._identity, "random weights", seed)
        return Executor(
            lambda: self.network.randomised(seed), identity, str(self._device), self._precision, self._store
        )

    def scores(self, items: Sequence[Item], job: Job | States | None, readout: str | UserReadout) -> np.ndarray:
        """[item, variant]. Nothing that passes through a user's function is stored: its code cannot be keyed."""
        variants = len(job.variants) if isinstance(job, Job) else 1
        job_key = None if callable(job) else digest(job)
        order = iter(_sorted(items))

        def compute(space: Workspace, piece: Piece) -> Tensor:
            network, step = space.network, max(_LOGIT_ROWS // variants, 1)
            states = job(space, piece) if callable(job) else self._states(space, piece, job, job_key)
            chunks = [(states[at : at + step], piece.answers[at : at + step]) for at in range(0, len(states), step)]
            if isinstance(readout, str):
                return torch.cat([READOUTS[readout](network, *chunk) for chunk in chunks])
            prompts = (logits for chunk, _ in chunks for logits in network.unembedding(chunk))
            numbered = zip(prompts, order, strict=False)
            return torch.tensor(
                [[float(readout(row, i)) for row in logits] for logits, i in numbered], dtype=torch.double
            )

        request = (job_key, readout) if job_key and isinstance(readout, str) else None
        return self._measure(request, items, compute, variants)

    def attribution(self, items: Sequence[Item], scaled: bool) -> np.ndarray:
        def compute(space: Workspace, piece: Piece) -> Tensor:
            found = self._survey(space, piece)
            return found.written / found.scale[:, None, None] if scaled else found.written

        return self._measure(("attribution", scaled), items, compute)

    def attention(self, items: Sequence[Item]) -> np.ndarray:
        def compute(space: Workspace, piece: Piece) -> Tensor:
            return readings.sum_at(space.network, self._survey(space, piece).attention, piece.cases, piece.positions)

        return self._measure(("attention",), items, compute)

    def written_from(self, items: Sequence[Item], head: Part, toward_source: bool, attended: bool) -> np.ndarray:
        """Summed over the positions and weighted by attention, or else averaged over them."""

        def compute(space: Workspace, piece: Piece) -> Tensor:
            found = self._survey(space, piece)
            written = self._once(
                ("written", piece.cases, piece.answers, head, toward_source),
                lambda: readings.written_per_source(space, piece.cases, piece.answers, head, toward_source),
            )
            total = partial(readings.sum_at, space.network, cases=piece.cases, positions=piece.positions)
            if attended:
                return total(written * found.attention[:, head.layer, head.unit]) / found.scale
            return total(written) / total(torch.ones_like(written)) / found.scale

        return self._measure(("written", head, toward_source, attended), items, compute)

    def linear_effects(self, items: Sequence[Item], kind: str) -> np.ndarray:
        def compute(space: Workspace, piece: Piece) -> Tensor:
            return readings.linear_effects(space, piece.cases, piece.answers, kind)

        return self._measure(("linear effects", kind), items, compute, cost=16)

    def _survey(self, space: Workspace, piece: Piece) -> readings.Survey:
        key = ("survey", piece.cases, piece.answers)
        return self._once(key, lambda: readings.survey(space, piece.cases, piece.answers))

    def _states(self, space: Workspace, piece: Piece, job: Job | None, job_key: str | None) -> Tensor:
        if job is None:
            return self._survey(space, piece).states[:, None]

        def run() -> Tensor:
            key = ("means", job.reference, sorted(runs.edited_sites(job)))
            means = self._once(key, lambda: runs.mean_activations(space, job)) if job.fill == "mean" else {}
            return runs.edited_states(space, piece.cases, job, means)

        return self._once(("states", piece.cases, job_key), run)

    def _once(self, key: object, run: Callable[[], T]) -> T:
        """Runs stay on the device, so that another metric or another claim does not repeat them."""
        name = digest(key)
        if name in self._runs:
            return self._runs[name]
        result = run()
        if _size(result) <= _RUN_BYTES:
            self._runs[name] = result
        return result

    def _measure(
        self, request: object, items: Sequence[Item], compute: Callable[[Workspace, Piece], Tensor], cost: int = 1
    ) -> np.ndarray:
        # Sorting brings like prompts together, and makes the result independent of the order they came in.
        order = _sorted(items)
        limit = _PIECE.get(self._device.type, _PIECE["cpu"])
        found, done = [], 0
        with tqdm(
            total=len(items), unit="prompt", delay=2, leave=False, disable=None, file=self.progress_stream
        ) as bar:
            for some in split_evenly([len(items[index].case.tokens) * max(cost, 4) for index in order], limit):
                piece = Piece(*zip(*(items[index] for index in order[some]), strict=True))
                run = partial(self._fitting_memory, partial(compute, piece=piece), bar.update)  # type: ignore[call-arg]
                found.append(self._store.get(digest(self._identity, request, piece), run) if request else run())
                done += len(piece.cases)
                bar.n = done
        return np.concatenate(found)[np.argsort(order)]

    def _fitting_memory(self, compute: Callable[[Workspace], Tensor], advance: Callable[[int], object]) -> np.ndarray:
        self._rows = self._rows or batch_rows(self.network)
        while True:
            try:
                with torch.no_grad(), matmul_precision(self._device, self._precision):
                    values = compute(Workspace(self.network, self._rows, advance)).cpu()
                return (values.float() if values.element_size() == 2 else values).numpy()
            except torch.OutOfMemoryError:
                if self._rows == 1:
                    raise ModelError(f"{self._device} has too little free memory to run even one prompt") from None
            self._rows //= 2
            self._runs.clear()
            torch.cuda.empty_cache()


def _sorted(items: Sequence[Item]) -> list[int]:
    return sorted(range(len(items)), key=items.__getitem__)


def _size(result: Any) -> int:
    return sum(tensor.nbytes for tensor in result.values()) if isinstance(result, dict) else result.nbytes
