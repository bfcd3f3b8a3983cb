"""The 95% interval of a mean, a rate, a difference or a ratio."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from circuitcheck.core.design import FEWEST_UNITS, Clusters
from circuitcheck.core.influence import counted_in, has_influence
from circuitcheck.stats.rates import bounds_of_rates
from circuitcheck.stats.resampling import CONSTANT, Ends, Sampling, resample
from circuitcheck.stats.samples import SEED, TAIL, Sample, Statistic, first_mean, mean, mean_difference, samples_of
from circuitcheck.stats.units import Units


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
    rounding: float = 0.0
    """How much of each side is there for the model's rounding."""
    widening: float | None = None
    """If its units share levels or differ much in size, how many times wider it is for that."""
    bounds: Ends | None = field(default=None, compare=False)
    """Its ends for another probability in each tail."""
    grown: Ends | None = field(default=None, compare=False)
    """Its ends if so many times the units gave the same estimate."""

    def __repr__(self) -> str:
        size = f"n = {self.n}" + (f" in {self.units} clusters" if self.units != self.n and not self.widening else "")
        caveat = f"; {self.caveat}" if self.caveat else ""
        return f"{self.estimate:+.4g} [{self.low:+.4g}, {self.high:+.4g}] (95% interval, {size}{caveat})"


def interval(values: Any, clusters: Clusters | None = None, *, seed: int = SEED) -> Interval:
    """The 95% interval for a measurement, a 1-D array, or a `difference`, `ratio` or `top_share`.

    `clusters` is a label for each value, or a dict of such labels for several factors. Booleans are a rate. Too few
    units or constant values give an unbounded interval; NaN is an error.
    """
    statistic = _as_statistic(values)
    if statistic.linear:  # By way of the inner one, so that a difference of rates keeps its exact interval.
        inner, factor, shift = statistic.linear
        return _moved(interval(replace(inner, inputs=statistic.inputs), clusters, seed=seed), factor, shift)
    if any(map(has_influence, statistic.inputs)):
        # A part of the prompts is only a part of the reference, so its variance lies between these two.
        both = (tuple(counted_in(source, share) for source in statistic.inputs) for share in (0, 1))
        return _widest([interval(replace(statistic, inputs=inputs), clusters, seed=seed) for inputs in both])
    samples, units = samples_of(statistic.inputs, clusters)
    with np.errstate(divide="ignore", invalid="ignore"):
        (estimate,), gradients = statistic.function([sample.mean[None] for sample in samples])
    n = sum({_prompts_of(source): len(source) for source in statistic.inputs}.values())
    found = Interval(float(estimate), -math.inf, math.inf, n, len(units))

    if caveat := why_unbounded(samples, units):
        return replace(found, caveat=caveat)
    for index in statistic.denominators:
        below = interval(statistic.inputs[index], clusters, seed=seed)
        if below.low <= 0 <= below.high:
            return replace(found, caveat=_why_no_denominator(below))
    slopes = [(sample, gradient[0]) for sample, gradient in zip(samples, gradients, strict=True)]
    rounding = float(sum(abs(slope) @ sample.rounding for sample, slope in slopes))
    pulls = np.sum([sample.pulls(len(units)) @ slope[:, None] for sample, slope in slopes], 0)
    widening = units.widening(pulls)

    if (least := least_rate(statistic)) is not None:
        exact, error = bounds_of_rates(statistic.inputs, samples, units), math.sqrt((pulls**2).sum())
        sampling, most = Sampling(exact, partial(exact, TAIL), error * math.sqrt(widening.variance[0])), 1.0
    elif isinstance(resampled := resample(statistic, samples, pulls, widening, rounding, seed), Sampling):
        sampling, least, most = resampled, -math.inf, math.inf
    else:
        return replace(found, caveat=resampled)

    def with_rounding(low: float, high: float) -> tuple[float, float]:
        return max(float(low) - rounding, least), min(float(high) + rounding, most)

    low, high = with_rounding(*sampling.bounds(TAIL))
    why_open = "too few of the values differ" + ", or the denominator is too near zero" * bool(statistic.denominators)
    return replace(
        found,
        low=low,
        high=high,
        error=sampling.error,
        caveat=None if math.isfinite(high - low) else why_open,
        rounding=rounding,
        widening=units.worth_saying(float(widening(TAIL)[0])),
        bounds=_mapped(sampling.bounds, with_rounding),
        grown=_mapped(sampling.grown, with_rounding),
    )


def least_rate(values: Any) -> float | None:
    """0 for a rate, −1 for a difference of two, and otherwise None."""
    statistic = _as_statistic(values)
    are_rates = all(np.asarray(source).dtype == bool for source in statistic.inputs)
    return 1.0 - len(statistic.inputs) if are_rates and statistic.function in (first_mean, mean_difference) else None


def why_unbounded(samples: list[Sample], units: Units) -> str | None:
    if min(len(sample.units) for sample in samples) < FEWEST_UNITS:
        return f"an interval needs at least {FEWEST_UNITS} prompts or clusters"
    return "nearly every prompt shares a sampled level with every other" if units.too_linked else None


def _widest(options: list[Interval]) -> Interval:
    if not any(each.caveat for each in options):
        return max(options, key=lambda each: each.high - each.low)
    # Values that barely differ leave an end open, and the other far too near. So their errors decide.
    return max(options, key=lambda each: 0 if each.caveat == CONSTANT else np.nan_to_num(each.error, nan=math.inf))


def _why_no_denominator(below: Interval) -> str:
    if below.caveat == CONSTANT and below.estimate:
        return "the denominator does not vary; if it is a plain number, divide by it"
    return "the denominator cannot be told from zero"


def _moved(found: Interval, factor: float, shift: float) -> Interval:
    def ends(*both: float) -> tuple[float, float]:
        low, high = sorted(factor * end + shift for end in both)
        return low, high

    low, high = ends(found.low, found.high)
    return replace(
        found,
        estimate=factor * found.estimate + shift,
        low=low,
        high=high,
        error=abs(factor) * found.error,
        rounding=abs(factor) * found.rounding,
        bounds=_mapped(found.bounds, ends),
        grown=_mapped(found.grown, ends),
    )


def _mapped(inner: Ends | None, change: Callable[[float, float], tuple[float, float]]) -> Ends | None:
    return None if inner is None else lambda given: change(*inner(given))


def _as_statistic(values: Any) -> Statistic:
    if getattr(values, "rates", None) is None or values.ndim > 1:
        return mean(values)
    return Statistic(values.rates, mean_difference, values.label, values.unit)


def _prompts_of(source: Any) -> object:
    """A key under which inputs on the same prompts count once."""
    return tuple(source.prompts.texts) if hasattr(source, "prompts") else id(source)
