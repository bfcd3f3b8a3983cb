"""The studentized cluster bootstrap.

Each resample gives t = (its estimate − the estimate) / its own standard error. The quantiles of t replace those of
Student's distribution, which keeps the coverage on small, skewed samples where percentile intervals lose it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from circuitcheck.stats.samples import RESAMPLES, Function, Sample

_CELLS_AT_ONCE, _MOST_CELLS = 250_000, 5_000_000


@dataclass(frozen=True)
class Studentized:
    estimate: float
    error: float
    low_t: np.ndarray
    high_t: np.ndarray
    """Sorted. A resample with no spread counts against both ends."""

    def bounds(self, tail: float, widening: float) -> tuple[float, float]:
        beyond = int(tail * (RESAMPLES + 1)) - 1
        if beyond < 0:
            return -np.inf, np.inf
        low, high = (self.estimate + self._reach(-t * widening) for t in (self.high_t[-1 - beyond], self.low_t[beyond]))
        return low, high

    def _reach(self, t: float) -> float:
        return t * self.error


def studentize(samples: Sequence[Sample], function: Function, seed: int) -> Studentized:
    samples, stratum_of, sizes = _strata(samples)
    tables = [np.vstack([sample.sums.T, sample.counts]) for sample in samples]
    members = [[index for index, at in enumerate(stratum_of) if at == stratum] for stratum in range(len(sizes))]
    joined = [np.vstack([tables[index] for index in some]) for some in members]

    def evaluate(weights: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        # [column, resample], since NumPy is slow on rows of one or two numbers.
        sums = [table @ weights[at].T for table, at in zip(tables, stratum_of, strict=True)]
        means = [(each[:-1] / each[-1]).T for each in sums]
        values, gradients = function(means)
        factors = [
            np.vstack([gradient.T, -(gradient * mean).sum(1)]) / each[-1]
            for each, mean, gradient in zip(sums, means, gradients, strict=True)
        ]
        variance = np.zeros(len(values))
        for drawn, some, table, size in zip(weights, members, joined, sizes, strict=True):
            # Delta method: how far each unit pulls the statistic.
            pulls = np.vstack([factors[index] for index in some]).T @ table
            variance += np.vecdot(drawn, np.square(pulls, out=pulls)) * size / (size - 1)
        return values, np.sqrt(variance)

    with np.errstate(divide="ignore", invalid="ignore"):
        (estimate,), (error,) = evaluate([np.ones((1, size)) for size in sizes])
        draws = resampled(sizes, seed, width=2 * sum(map(len, tables)))  # Each column has a mean and a gradient.
        values, errors = np.hstack([evaluate(weights) for weights in draws])
        t = np.sort((values - estimate) / np.where(errors > 1e-9 * error, errors, 0))
    undefined = np.isnan(t)  # They are sorted last.
    low_t, high_t = np.roll(np.where(undefined, -np.inf, t), undefined.sum()), np.where(undefined, np.inf, t)
    return Studentized(float(estimate), float(error), low_t, high_t)


def resampled(sizes: tuple[int, ...], seed: int, width: int = 0) -> Iterator[list[np.ndarray]]:
    """For each stratum, how often each unit is drawn: [resample, unit], a few resamples at a time."""
    step = max(_CELLS_AT_ONCE // sum(sizes), 1)
    for start in range(0, RESAMPLES, step):
        weights = _draw(sizes, seed, start, min(step, RESAMPLES - start))
        # Each product reads the whole table, so a wide one gets many resamples too, as far as memory allows.
        within = max(_CELLS_AT_ONCE // max(width, 1), min(_MOST_CELLS // max(width, 1), 256), 1)
        for at in range(0, len(weights[0]), within):
            yield [stratum[at : at + within].astype(float) for stratum in weights]


@lru_cache(maxsize=256)
def _draw(sizes: tuple[int, ...], seed: int, start: int, count: int) -> list[np.ndarray]:
    """In bytes, so that many fit in the cache. The chance that a unit is drawn 256 times is below 1e-500."""
    generator = np.random.default_rng([seed, start])
    drawn = [generator.integers(size, size=(count, size)) + size * np.arange(count)[:, None] for size in sizes]
    return [np.bincount(units.ravel(), minlength=units.size).reshape(units.shape).astype(np.uint8) for units in drawn]


def _strata(samples: Sequence[Sample]) -> tuple[list[Sample], list[int], tuple[int, ...]]:
    """Samples that have a unit in common are resampled together; the rest independently."""
    strata: list[dict[int, None]] = []
    for sample in samples:
        units = dict.fromkeys(sample.units)
        for other in [other for other in strata if not other.keys().isdisjoint(units)]:
            strata.remove(other)
            units = other | units
        strata.append(units)
    stratum_of = [next(at for at, units in enumerate(strata) if sample.units[0] in units) for sample in samples]
    laid_out = [sample.over(list(strata[at])) for sample, at in zip(samples, stratum_of, strict=True)]
    return laid_out, stratum_of, tuple(map(len, strata))
