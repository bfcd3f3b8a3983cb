"""Intervals for rates, where a bootstrap would call 0 of 20 a certain zero."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
lazy from scipy.special import betaincinv, stdtrit

from circuitcheck.stats.samples import Sample
from circuitcheck.stats.units import Units


class RateBounds(Protocol):
    def __call__(self, tail: float, growth: float = 1) -> tuple[float, float]:
        """The interval with this probability in each tail, had `growth` times the units given the same rates."""


def exact_binomial(successes: float, trials: float, tail: float) -> tuple[float, float]:
    """Clopper and Pearson's interval."""
    failures = trials - successes
    return (
        float(betaincinv(successes, failures + 1, tail)) if successes > 0 else 0.0,
        float(betaincinv(successes + 1, failures, 1 - tail)) if failures > 0 else 1.0,
    )


def bounds_of_rates(sources: Sequence[Any], samples: Sequence[Sample], units: Units) -> RateBounds:
    """For one rate, or one less another."""
    if len(samples) == 1:
        return _rate_bounds(samples[0], units)
    overall = _difference_bounds(samples, units)
    if not np.array_equal(units.of_values[0], units.of_values[1]):
        return overall
    first, second = map(np.asarray, sources)
    changes = [Sample.of(None, each[:, None], units.of_values[0]) for each in (first & ~second, second & ~first)]
    of_changes = _difference_bounds(changes, units)

    def bounds(tail: float, growth: float = 1) -> tuple[float, float]:
        # Rates that seldom disagree look more alike than they are. The counts of disagreements show how much.
        (low, high), (lower, higher) = overall(tail, growth), of_changes(tail, growth)
        return min(low, lower) if low < 0 else low, max(high, higher) if high > 0 else high

    return bounds


def _rate_bounds(sample: Sample, units: Units) -> RateBounds:
    """The exact interval, at the number of independent prompts that the clusters are worth (Korn and Graubard)."""
    rate, count, pulls = float(sample.mean[0]), len(sample.units), sample.pulls(len(units))
    if rate in (0, 1) or (count == sample.n and not units.links):
        # With no variation, nothing shows that prompts of one cluster are independent.
        trials = min([float(count), *(degrees + 1 for _, degrees in units.factors)])
    else:
        variance = _variance(pulls, units) * count / (count - 1)
        degrees = min(float(units.widening(pulls).degrees[0]), count - 1)
        penalty = (stdtrit(sample.n - 1, 0.975) / stdtrit(degrees, 0.975)) ** 2
        trials = min(rate * (1 - rate) / variance * penalty if variance else math.inf, sample.n)
    return lambda tail, growth=1: exact_binomial(rate * trials * growth, trials * growth, tail)


def _difference_bounds(samples: Sequence[Sample], units: Units) -> RateBounds:
    """Newcombe's combination of the two rates' intervals, allowing for the units that they share."""
    first, second = samples
    a, b = float(first.mean[0]), float(second.mean[0])
    pulls_a, pulls_b = first.pulls(len(units)), second.pulls(len(units))
    of_first, of_second, of_gap = (_variance(pulls, units) for pulls in (pulls_a, pulls_b, pulls_a - pulls_b))
    spread = math.sqrt(of_first * of_second)
    correlation = max(min((of_first + of_second - of_gap) / 2 / spread, 1), -1) if spread else 0
    # Newcombe's continuity correction: agreeing on every prompt does not make the difference certain.
    correction = 0.5 / (first.n * second.n) / spread if correlation > 0 else 0
    of_a, of_b = _rate_bounds(first, units), _rate_bounds(second, units)

    def bounds(tail: float, growth: float = 1) -> tuple[float, float]:
        (low_a, high_a), (low_b, high_b) = of_a(tail, growth), of_b(tail, growth)
        corrected = max(correlation - correction / growth, min(correlation, 0))

        def combined(x: float, y: float) -> float:
            return math.sqrt(max(x * x + y * y - 2 * corrected * x * y, 0))

        return a - b - combined(a - low_a, high_b - b), a - b + combined(high_a - a, b - low_b)

    return bounds


def _variance(pulls: np.ndarray, units: Units) -> float:
    return float((pulls**2).sum() * units.widening(pulls).variance[0])
