"""The network, and how much goes through it at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from circuitcheck.engine.network import Network
from circuitcheck.engine.packing import new_tokens, split_evenly
from circuitcheck.prompts.tokens import Tokens


@dataclass(frozen=True)
class Workspace:
    network: Network
    rows: int
    """About how many rows go through a layer at once."""
    advance: Callable[[int], object] = bool
    """Told how many more prompts are done."""

    def batches(self, sequences: Sequence[Tokens], weights: Sequence[float] | None = None) -> Iterator[slice]:
        # Shared rows are free to compute, but attention still gathers them for each prompt.
        least = [max(new, len(tokens) / 4) for new, tokens in zip(new_tokens(sequences), sequences, strict=True)]
        for batch in split_evenly(least if weights is None else np.maximum(least, weights).tolist(), self.rows):
            yield batch
            self.advance(batch.stop - batch.start)
