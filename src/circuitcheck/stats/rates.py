"""Intervals for rates, where a bootstrap would call 0 of 20 a certain zero."""

import math
from collections.abc import Callable

from circuitcheck.stats.samples import Sample

Bounds = Callable[[float], tuple[float, float]]
"""From the probability in each tail to the interval."""


def exact_binomial(successes: float, trials: float, tail: float) -> tuple[float, float]:
    """Clopper and Pearson's interval."""
    from scipy.special import betaincinv

    failures = trials - successes
    return (
        float(betaincinv(successes, failures + 1, tail)) if successes > 0 else 0.0,
        float(betaincinv(successes + 1, failures, 1 - tail)) if failures > 0 else 1.0,
    )


def rate_bounds(sample: Sample) -> Bounds:
    """The exact interval, at the number of independent prompts that the clusters are worth (Korn and Graubard)."""
    from scipy.special import stdtrit

    rate, units = float(sample.mean[0]), len(sample.units)
    variance = sum(pull**2 for pull in _pulls(sample).values()) * units / max(units - 1, 1)
    if units in (1, sample.n) or rate in (0, 1):
        trials = float(units)  # With no variation, nothing shows that prompts of one cluster are independent.
    else:
        penalty = (stdtrit(sample.n - 1, 0.975) / stdtrit(units - 1, 0.975)) ** 2
        trials = min(rate * (1 - rate) / variance * penalty if variance else math.inf, sample.n)
    return lambda tail: exact_binomial(rate * trials, trials, tail)


def rate_difference_bounds(first: Sample, second: Sample) -> Bounds:
    """Newcombe's combination of the two rates' intervals, allowing for the units that they share."""
    a, b = float(first.mean[0]), float(second.mean[0])
    pulls_a, pulls_b = _pulls(first), _pulls(second)
    spread = math.hypot(*pulls_a.values()) * math.hypot(*pulls_b.values())
    shared = sum(pull * pulls_b.get(unit, 0) for unit, pull in pulls_a.items())
    correlation = shared / spread if spread else 0
    if correlation > 0:
        # Newcombe's continuity correction: agreeing on every prompt does not make the difference certain.
        correlation = max(correlation - 0.5 / (first.n * second.n) / spread, 0)
    of_a, of_b = rate_bounds(first), rate_bounds(second)

    def combined(x: float, y: float) -> float:
        return math.sqrt(max(x * x + y * y - 2 * correlation * x * y, 0))

    def bounds(tail: float) -> tuple[float, float]:
        (low_a, high_a), (low_b, high_b) = of_a(tail), of_b(tail)
        return a - b - combined(a - low_a, high_b - b), a - b + combined(high_a - a, b - low_b)

    return bounds


def _pulls(sample: Sample) -> dict[object, float]:
    residuals = (sample.sums[:, 0] - sample.mean[0] * sample.counts) / sample.n
    return dict(zip(sample.units, residuals.tolist(), strict=True))
