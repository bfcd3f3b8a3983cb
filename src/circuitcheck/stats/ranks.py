"""The interval of a part's rank among many: the wider of what resampling and paired t-tests allow.

Resampling copes with skew, but is too sure where parts nearly tie, as one of them leads by luck in every resample.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from scipy.special import stdtr

from circuitcheck.stats.bootstrap import resampled
from circuitcheck.stats.intervals import Interval, why_unbounded
from circuitcheck.stats.resampling import CONSTANT
from circuitcheck.stats.samples import SEED, TAIL, Sample, samples_of
from circuitcheck.stats.units import Units, Widening


@dataclass(frozen=True)
class _Leads:
    """How far each column's mean is ahead of one column's."""

    column: int
    gaps: np.ndarray
    errors: np.ndarray
    rounding: np.ndarray
    """What rounding could decide, like a tie, counts against both ends."""
    widening: Widening

    @classmethod
    def of(cls, column: int, sample: Sample, units: Units, pulls: np.ndarray) -> _Leads:
        own, count = pulls - pulls[:, [column]], len(units)
        errors = np.sqrt(np.einsum("ij,ij->j", own, own) * count / max(count - 1, 1))
        rounding = sample.rounding + sample.rounding[column]
        return cls(column, sample.mean - sample.mean[column], errors, rounding, units.widening(own))

    def surely(self, side: int, left_out: Sequence[int], level: float = TAIL) -> int:
        """How many of the other columns are ahead, or with −1 behind."""
        errors = np.maximum(self.errors * np.sqrt(self.widening.variance), 1e-200)
        p_values = stdtr(self.widening.degrees, (self.rounding - side * self.gaps) / errors)
        return _fewest_true(np.delete(p_values, left_out), level)


def rank_intervals(sweep: Any, columns: Sequence[int], top: int, seed: int = SEED) -> list[tuple[Interval, float]]:
    """The 95% interval of each column's rank by mean, and the share of resamples in which it is in the `top`.

    After several columns comes the same for whichever of them ranks last.
    """
    (sample,), units = samples_of([sweep])
    pulls, count = sample.pulls(len(units)), len(sample.mean)
    every = [_Leads.of(column, sample, units, pulls) for column in columns]
    scales = [1 if units.is_plain else leads.widening(TAIL) for leads in every]
    caveat = why_unbounded([sample], units)
    if not caveat and np.allclose(sample.unit_means, sample.mean, rtol=1e-12, atol=0):
        caveat = CONSTANT

    ranks = np.array([((leads.gaps >= 0).sum(), np.mean(scale)) for leads, scale in zip(every, scales, strict=True)])
    drawn, tested = _resampled_ranks(sample, every, scales, seed), _tested_ranks(every, count)
    if len(columns) > 1:
        ranks, drawn = np.vstack([ranks, ranks.max(0)]), np.dstack([drawn, drawn.max(-1)])
    best, worst = np.sort(drawn, 1)
    beyond = round(TAIL * len(best))
    ends = np.c_[np.minimum(best[beyond], tested[:, 0]), np.maximum(worst[-1 - beyond], tested[:, 1])]

    found = []
    for (rank, scale), own, highs in zip(ranks.tolist(), ends, worst.T, strict=True):
        low, high = map(float, (1, count) if caveat else own)
        interval = Interval(rank, low, high, sample.n, len(units), caveat=caveat, widening=units.worth_saying(scale))
        found.append((interval, float((highs <= top).mean())))
    return found


def _tested_ranks(every: Sequence[_Leads], count: int) -> np.ndarray:
    """[column, best or worst]. The last of several is as low as their number and the outsiders that are ahead of it."""
    own = np.array([(1 + leads.surely(1, [leads.column]), count - leads.surely(-1, [leads.column])) for leads in every])
    if len(named := [leads.column for leads in every]) == 1:
        return own
    best = len(named) + max(leads.surely(1, named, TAIL / len(named)) for leads in every)
    worst = min(count - min(leads.surely(-1, named) for leads in every), own[:, 1].max())
    return np.vstack([own.clip(max=worst), (max(best, own[:, 0].max()), worst)])


def _resampled_ranks(sample: Sample, every: Sequence[_Leads], scales: Sequence[Any], seed: int) -> np.ndarray:
    """[best or worst, resample, column]"""
    # Widening a lead about its gap is the same as moving its bars.
    bars = [
        [leads.gaps * (1 - 1 / scale) + side * leads.rounding / scale for side in (1, -1)]
        for leads, scale in zip(every, scales, strict=True)
    ]

    def ranks(means: np.ndarray) -> np.ndarray:
        found = []
        for leads, (ahead, level) in zip(every, bars, strict=True):
            gaps = means - means[:, [leads.column]]
            found.append([1 + np.count_nonzero(gaps > ahead, 1), np.count_nonzero(gaps >= level, 1)])
        return np.moveaxis(np.array(found), 0, -1)

    draws = resampled((len(sample.units),), seed, width=len(sample.mean))
    return np.hstack([ranks(w @ sample.sums / (w @ sample.counts)[:, None]) for (w,) in draws])


def _fewest_true(p_values: np.ndarray, level: float) -> int:
    """How many of these one-sided findings are real, at least: Simes's test, less the best (Benjamini and Heller 2008).

    Those that clearly point the other way are set aside, and so cost the others nothing (Zhao, Small and Su 2019).
    """
    open_ones = np.sort(p_values[p_values < 1 - TAIL]) / (1 - TAIL)

    def could_be_luck(dropped: int) -> bool:
        rest = open_ones[dropped:]
        return not (rest * len(rest) <= level * np.arange(1, len(rest) + 1)).any()

    return bisect(range(len(open_ones)), False, key=could_be_luck)
