"""Getting a request done: in pieces that are each stored, in batches that fit the memory."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TextIO

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from circuitcheck.core.errors import ModelError
from circuitcheck.engine.devices import batch_rows, matmul_precision
from circuitcheck.engine.jobs import Case
from circuitcheck.engine.profile import Profile
from circuitcheck.engine.run import Run, Workspace, split_evenly
from circuitcheck.engine.store import Kept, Store, digest
from circuitcheck.engine.tensors import widened
from circuitcheck.prompts.tokens import Tokens

_KEPT_BYTES, _RECORDED_BYTES = 128_000_000, 700_000_000
# Tokens × variants in one stored piece: some seconds of work, which is the most that an interruption loses.
_PIECE = {"cpu": 40_000, "cuda": 1_000_000}

Compute = Callable[[Workspace, Sequence[Case]], Tensor]


class Scheduler:
    def __init__(
        self, kind: type[Run], run: Callable[[], Run], profile: Profile, store: Store, untrained: int | None = None
    ) -> None:
        """`run` gives the model's run of that kind. `untrained` is a seed for random weights."""
        self._kind, self._run, self._profile, self._store, self._untrained = kind, run, profile, store, untrained
        self._identity = digest(profile.identity, kind.name, untrained)
        self.kept = Kept(_KEPT_BYTES)
        """Passes' results, so that another metric or another claim does not repeat them."""
        self.surveys = Kept(_KEPT_BYTES)
        """Apart, as they are small, and a sweep's results would push them out."""
        self.rows: int | None = None
        self._parts = 1

    def measure(
        self, request: object, cases: Sequence[Case], compute: Compute, cost: int, progress: TextIO | None
    ) -> np.ndarray:
        """[case, ...]. `request` identifies `compute` in the store; if it is None, nothing is stored."""
        # Sorting brings like prompts together, and makes the result independent of the order they came in.
        bucket = self._kind.bucket
        order = sorted(range(len(cases)), key=lambda at: (bucket(cases[at].tokens), cases[at].pools, cases[at]))
        limit = _PIECE.get(torch.device(self._profile.device).type, _PIECE["cpu"])
        found, sequences = [], {case.tokens for case in cases}
        with tqdm(total=len(cases), unit="prompt", delay=2, leave=False, disable=None, file=progress) as bar:
            for some in split_evenly([len(cases[at].tokens) * max(cost, 4) for at in order], limit):
                order[some] = sorted(order[some], key=lambda at: (bucket(cases[at].tokens), cases[at]))
                piece = [cases[at] for at in order[some]]
                run = partial(self._fitting_memory, compute, piece, sequences, bar.update)
                key = digest(self._identity, request, [case._replace(number=0) for case in piece])
                found.append(self._store.get(key, run) if request else run())
                bar.n = some.stop
        return np.concatenate(found)[np.argsort(order)]

    @cached_property
    def _serving(self) -> Run:
        """Weights are loaded, or random ones drawn, only if some piece is not in the store."""
        if self._untrained is None:
            return self._run().remembering(_RECORDED_BYTES)
        return self._run().randomised(self._untrained)

    def _fitting_memory(
        self, compute: Compute, piece: Sequence[Case], sequences: set[Tokens], advance: Callable[[int], object]
    ) -> np.ndarray:
        """`sequences` are the whole measurement's."""
        anatomy = self._serving.anatomy
        self.rows = self.rows or batch_rows(anatomy)
        while True:
            try:
                with torch.no_grad(), matmul_precision(anatomy.device, self._profile.precision):
                    # Some buffers hold a row for every case and variant, so the cases are halved with the batches.
                    parts = split_evenly([self._parts] * len(piece), len(piece))
                    space = Workspace(self._serving.for_all_of(sequences), self.rows, advance)
                    return np.concatenate([widened(compute(space, piece[some]).cpu()).numpy() for some in parts])
            except torch.OutOfMemoryError:
                if self.rows == 1:
                    raise ModelError(f"{anatomy.device} has too little free memory to run even one prompt") from None
            self.rows, self._parts = self.rows // 2, self._parts * 2
            self.kept.clear()
            self.surveys.clear()
            self._serving = self._serving.remembering(0)
            torch.cuda.empty_cache()
