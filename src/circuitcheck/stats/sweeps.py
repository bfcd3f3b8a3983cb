"""Which of many parts stand out, when so many were looked at."""

from typing import Any

import numpy as np

from circuitcheck.stats.bootstrap import resampled
from circuitcheck.stats.intervals import why_unbounded
from circuitcheck.stats.samples import SEED, TAIL, samples_of

_CHOICES = 1000


def standing_out(sweep: Any, centre: float = 0, seed: int = SEED) -> np.ndarray:
    """[column]: whether its mean differs from `centre`, with a 5% chance of any false mark in the whole sweep.

    The bar for each column's t is the 95th percentile of the largest |t| over all columns in a resample (max-t).
    """
    (sample,), units = samples_of([sweep])
    residuals = sample.sums - sample.mean * sample.counts[:, None]
    error = np.sqrt((residuals**2).sum(0)) / sample.n
    varies = error > 1e-12 * abs(sample.mean).max()
    if why_unbounded([sample], units) or not varies.any():
        return np.zeros(len(error), bool)
    own, counts, largest = residuals[:, varies], sample.counts[:, None], []
    for (weights,) in resampled((len(sample.units),), seed, width=own.shape[1]):
        total = weights @ own
        shift = total / (weights @ counts)
        spread = weights @ own**2 - 2 * shift * (weights @ (own * counts)) + shift**2 * (weights @ counts**2)
        largest.append((abs(total) / np.sqrt(np.maximum(spread, 1e-300))).max(1))
    bar = np.quantile(np.concatenate(largest), 1 - 2 * TAIL)
    widening = units.widening(sample.pulls(len(units)))(TAIL / varies.sum())
    return varies & (abs(sample.mean - centre) - sample.rounding > bar * error * widening)


def chosen_again(sums: np.ndarray, chosen: np.ndarray, seed: int = SEED) -> np.ndarray:
    """[resample, chosen column]: whether it is still among as many with the largest |sum|. `sums` is [unit, column]."""
    found: list[np.ndarray] = []
    for (weights,) in resampled((len(sums),), seed, width=sums.shape[1]):
        sizes = abs(weights[: _CHOICES - len(found)].astype(sums.dtype) @ sums)
        found += list(sizes[:, chosen] >= np.partition(sizes, -len(chosen), axis=1)[:, -len(chosen), None])
        if len(found) == _CHOICES:
            break
    return np.array(found)
