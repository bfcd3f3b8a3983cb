"""The 95% interval of a mean, a rate, a difference, a ratio or a rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from circuitcheck.stats.bootstrap import resampled_means, studentize
from circuitcheck.stats.rates import Bounds, rate_bounds, rate_difference_bounds
from circuitcheck.stats.samples import FEWEST_UNITS, SEED, Sample, Statistic, first_mean, mean, mean_difference

TAIL = 0.025
RANK_TAIL = 0.05
_TOO_FEW = f"an interval needs at least {FEWEST_UNITS} prompts or clusters"
_CONSTANT = "the values do not vary"


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float
    n: int
    """Prompts."""
    units: int
    """What was resampled: clusters, or else prompts."""
    error: float = math.nan
    """The standard error."""
    caveat: str | None = None
    """Why the interval is unbounded."""
    bounds: Bounds | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        size = f"n = {self.n}" + (f" in {self.units} clusters" if self.units != self.n else "")
        caveat = f"; {self.caveat}" if self.caveat else ""
        return f"{self.estimate:+.4g} [{self.low:+.4g}, {self.high:+.4g}] (95% interval, {size}{caveat})"


def interval(values: Any, clusters: Sequence[Any] | None = None, *, seed: int = SEED) -> Interval:
    """The 95% interval for a measurement, a 1-D array, or a `difference`, `ratio` or `top_share`.

    Booleans are a rate. Too few units or constant values give an unbounded interval; NaN is an error.
    """
    statistic = _as_statistic(values)
    samples = [Sample.of(source, clusters) for source in statistic.inputs]
    with np.errstate(divide="ignore", invalid="ignore"):
        estimate = float(statistic.function([sample.mean[None] for sample in samples])[0][0])
    n = sum({_prompts_of(source): len(source) for source in statistic.inputs}.values())
    units = len({unit for sample in samples for unit in sample.units})
    unbounded = Interval(estimate, -math.inf, math.inf, n, units)

    if min(len(sample.units) for sample in samples) < FEWEST_UNITS:
        return replace(unbounded, caveat=_TOO_FEW)
    for index in statistic.denominators:
        below = interval(statistic.inputs[index], clusters, seed=seed)
        if below.low <= 0 <= below.high:
            return replace(unbounded, caveat="the denominator cannot be told from zero")
    if all(sample.is_rate for sample in samples) and statistic.function in (first_mean, mean_difference):
        bounds = rate_bounds(samples[0]) if len(samples) == 1 else rate_difference_bounds(*samples)
        low, high = bounds(TAIL)
        return Interval(estimate, low, high, n, units, (high - low) / (2 * 1.96), bounds=bounds)

    result = studentize(samples, statistic.function, seed)
    size = max(float(abs(sample.sums / sample.counts[:, None]).max()) for sample in samples)
    if not result.error > 1e-12 * size:
        return replace(unbounded, caveat=_CONSTANT)
    low, high = map(float, result.bounds(TAIL))
    caveat = None if math.isfinite(high - low) else "too few of the values differ"
    return Interval(estimate, low, high, n, units, result.error, caveat, result.bounds)


def rank_intervals(sweep: Any, columns: Sequence[int], top: int, seed: int = SEED) -> list[tuple[Interval, float]]:
    """Each column's rank by mean, between the 5th and 95th percentile of resamples; and its share in the `top`."""
    sample = Sample.of(sweep)

    def ranks(means: np.ndarray) -> np.ndarray:
        # A tie takes the worse rank, so equal values never come top.
        return np.stack([(means >= means[:, [column]]).sum(1) for column in columns], 1)

    resampled = np.sort(np.concatenate([ranks(means) for means in resampled_means(sample, seed)]), 0)
    beyond = round(RANK_TAIL * len(resampled))
    caveat = None
    if len(sample.units) < FEWEST_UNITS:
        caveat = _TOO_FEW
    elif np.allclose(sample.sums / sample.counts[:, None], sample.mean, rtol=1e-12, atol=0):
        caveat = _CONSTANT
    found = []
    for rank, drawn in zip(ranks(sample.mean[None])[0], resampled.T, strict=True):
        low, high = (1, sample.sums.shape[1]) if caveat else (drawn[beyond], drawn[-1 - beyond])
        estimate = Interval(float(rank), float(low), float(high), sample.n, len(sample.units), caveat=caveat)
        found.append((estimate, float((drawn <= top).mean())))
    return found


def _as_statistic(values: Any) -> Statistic:
    if getattr(values, "rates", None) is None:
        return mean(values)
    terms = tuple(replace(values, values=term, rates=None) for term in values.rates)
    return Statistic(terms, mean_difference, values.label, values.unit)


def _prompts_of(source: Any) -> object:
    """A key under which inputs on the same prompts count once."""
    return tuple(source.prompts.texts) if hasattr(source, "prompts") else id(source)
