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

from circuitcheck.core.errors import ModelError
from circuitcheck.core.parts import Part
from circuitcheck.engine import readings, runs
from circuitcheck.engine.devices import batch_rows, matmul_precision
from circuitcheck.engine.fills import Means, pool_means
from circuitcheck.engine.jobs import Case, Item, Job
from circuitcheck.engine.network import Network
from circuitcheck.engine.packing import split_evenly
from circuitcheck.engine.readout import READOUTS
from circuitcheck.engine.store import Store, digest
from circuitcheck.engine.workspace import Workspace
from circuitcheck.prompts.tokens import Answers, Tokens

_RUN_BYTES = 128_000_000
_LOGIT_ROWS = 256
# Tokens × variants in one stored piece: some seconds of work, which is the most that an interruption loses.
_PIECE = {"cpu": 40_000, "cuda": 1_000_000}

T = TypeVar("T", Tensor, Means, readings.Survey)


class Piece(NamedTuple):
    cases: tuple[Case, ...]
    answers: tuple[Answers, ...]
    positions: tuple[Tokens, ...]
    members: list[int]
    """Their places in the request, which have no bearing on their values."""


Work = Callable[[Workspace, Piece], Tensor]
Run = Callable[[Workspace, Sequence[Case], Job, Means], Tensor]
UserReadout = Callable[[Tensor, int], float]
"""One prompt's logits and its index, to a number."""


class Executor:
    def __init__(self, build: Callable[[], Network], identity: str, device: str, precision: str, store: Store) -> None:
        """`identity` must change whenever the network's outputs could. `build` is called on first need."""
        self._build, self._identity, self._store = build, identity, store
        self._device, self._precision = torch.device(device), precision
        self._runs: LRUCache[str, Any] = LRUCache(_RUN_BYTES, getsizeof=lambda run: run.nbytes)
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

    def scores(
        self, items: Sequence[Item], job: Job | None, readout: str | UserReadout, hooked: Run | None = None
    ) -> np.ndarray:
        """[item, variant, ...]. Nothing that passes through a user's function is stored: its code cannot be keyed."""
        variants = len(job.variants) if job else 1
        states_of = self._edited_states(job, hooked) if job else self._intact_states

        def compute(space: Workspace, piece: Piece) -> Tensor:
            network, states, step = space.network, states_of(space, piece), max(_LOGIT_ROWS // variants, 1)
            chunks = [slice(at, at + step) for at in range(0, len(states), step)]
            if isinstance(readout, str):
                return torch.cat([READOUTS[readout](network, states[some], piece.answers[some]) for some in chunks])
            unembed = network.unembedding.precisely
            values = [
                [readout(logits, member) for logits in per_variant]
                for some in chunks
                for per_variant, member in zip(unembed(states[some]), piece.members[some], strict=True)
            ]
            return torch.tensor(values, dtype=torch.double)

        request = None if hooked or callable(readout) else digest(job and (job.variants, job.fills), readout)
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

    def _intact_states(self, space: Workspace, piece: Piece) -> Tensor:
        return self._survey(space, piece).states[:, None]

    def _edited_states(self, job: Job, hooked: Run | None) -> Work:
        job_key, sites = digest(job.variants, job.fills), job.sites("mean")

        def run(space: Workspace, piece: Piece) -> Tensor:
            pools = {key: job.pools[key] for key in sorted({key for case in piece.cases for key in case.pools})}
            means = self._once((*pools, sorted(sites)), lambda: pool_means(space, pools, sites)) if pools else Means()
            return (hooked or runs.edited_states)(space, piece.cases, job, means)

        return run if hooked else lambda space, piece: self._once((piece.cases, job_key), partial(run, space, piece))

    def _once(self, key: object, run: Callable[[], T]) -> T:
        """Runs stay on the device, so that another metric or another claim does not repeat them."""
        name = digest(key)
        if name in self._runs:
            return self._runs[name]
        result = run()
        if result.nbytes <= _RUN_BYTES:
            self._runs[name] = result
        return result

    def _measure(self, request: object, items: Sequence[Item], compute: Work, cost: int = 1) -> np.ndarray:
        # Sorting brings like prompts together, and makes the result independent of the order they came in.
        order = sorted(range(len(items)), key=lambda index: (items[index].case.pools, items[index]))
        limit = _PIECE.get(self._device.type, _PIECE["cpu"])
        found, done = [], 0
        with tqdm(
            total=len(items), unit="prompt", delay=2, leave=False, disable=None, file=self.progress_stream
        ) as bar:
            for some in split_evenly([len(items[index].case.tokens) * max(cost, 4) for index in order], limit):
                order[some] = sorted(order[some], key=items.__getitem__)
                cases, answers, positions = zip(*(items[index] for index in order[some]), strict=True)
                run = partial(self._fitting_memory, compute, Piece(cases, answers, positions, order[some]), bar.update)
                key = digest(self._identity, request, cases, answers, positions)
                found.append(self._store.get(key, run) if request else run())
                done += len(cases)
                bar.n = done
        return np.concatenate(found)[np.argsort(order)]

    def _fitting_memory(self, compute: Work, piece: Piece, advance: Callable[[int], object]) -> np.ndarray:
        self._rows = self._rows or batch_rows(self.network)
        while True:
            try:
                with torch.no_grad(), matmul_precision(self._device, self._precision):
                    values = compute(Workspace(self.network, self._rows, advance), piece).cpu()
                return (values.float() if values.element_size() == 2 else values).numpy()
            except torch.OutOfMemoryError:
                if self._rows == 1:
                    raise ModelError(f"{self._device} has too little free memory to run even one prompt") from None
            self._rows //= 2
            self._runs.clear()
            torch.cuda.empty_cache()
