"""Statistics of many parts at once: their ranks, and which stand out when so many were looked at."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
lazy from scipy.special import stdtrit

from circuitcheck.stats.bootstrap import resampled
from circuitcheck.stats.intervals import Interval, why_unbounded
from circuitcheck.stats.resampling import CONSTANT
from circuitcheck.stats.samples import SEED, TAIL, samples_of

_CHOICES = 1000


def rank_intervals(sweep: Any, columns: Sequence[int], top: int, seed: int = SEED) -> list[tuple[Interval, float]]:
    """The 95% interval of each column's rank by mean, and the share of resamples in which it is in the `top`."""
    (sample,), units = samples_of([sweep])
    pulls = sample.pulls(len(units))
    gaps = [sample.mean - sample.mean[column] for column in columns]
    scales = [1 if units.is_plain else units.widening(pulls - pulls[:, [column]])(TAIL) for column in columns]
    # What rounding could decide, like a tie, counts against both ends. Widening a lead about its gap moves its bars.
    doubts = [sample.rounding + sample.rounding[column] for column in columns]
    bars = [
        [gap * (1 - 1 / scale) + side * doubt / scale for side in (1, -1)]
        for gap, doubt, scale in zip(gaps, doubts, scales, strict=True)
    ]

    def ranks(means: np.ndarray) -> np.ndarray:
        """[best or worst, resample, column]"""
        found = []
        for column, (ahead, level) in zip(columns, bars, strict=True):
            leads = means - means[:, [column]]
            found.append([1 + np.count_nonzero(leads > ahead, 1), np.count_nonzero(leads >= level, 1)])
        return np.moveaxis(np.array(found), 0, -1)

    draws = resampled((len(sample.units),), seed, width=len(sample.mean))
    best, worst = np.sort(np.hstack([ranks(w @ sample.sums / (w @ sample.counts)[:, None]) for (w,) in draws]), 1)
    beyond = round(TAIL * len(best))
    caveat = why_unbounded([sample], units)
    if not caveat and np.allclose(sample.unit_means, sample.mean, rtol=1e-12, atol=0):
        caveat = CONSTANT
    squares, count = np.einsum("ij,ij->j", pulls, pulls), len(sample.units)

    def surely_ahead(index: int, column: int) -> int:
        """By a paired t-test. Among many noisy rivals some lead by luck in every resample, which refutes nothing."""
        variance = (squares - 2 * pulls[:, column] @ pulls + squares[column]).clip(0) * count / (count - 1)
        margin = stdtrit(count - 1, 1 - TAIL) * np.sqrt(variance) * scales[index]
        return int(np.count_nonzero(gaps[index] > margin + doubts[index]))

    found = []
    for index, (column, gap) in enumerate(zip(columns, gaps, strict=True)):
        low, high = 1, len(gap)
        if not caveat:
            low, high = min(best[beyond, index], 1 + surely_ahead(index, column)), worst[-1 - beyond, index]
        rank = Interval(float((gap >= 0).sum()), float(low), float(high), sample.n, len(units), caveat=caveat)
        rank = replace(rank, widening=units.worth_saying(float(np.mean(scales[index]))))
        found.append((rank, float((worst[:, index] <= top).mean())))
    return found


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
