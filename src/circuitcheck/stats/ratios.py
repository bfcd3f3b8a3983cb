"""Fieller's interval for a ratio, with the bootstrap's quantiles in place of Student's (Hwang 1995).

It holds each r at which numerator − r × denominator cannot be told from zero. Resampling the ratio itself gives too
narrow an interval where the denominator is within several standard errors of zero.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from circuitcheck.stats.bootstrap import Studentized, studentize
from circuitcheck.stats.samples import Sample


@dataclass(frozen=True)
class Fieller(Studentized):
    """At the estimate + d, the squared error is error² − 2 d × covariance + d² × variance."""

    covariance: float
    variance: float
    """The denominator's, as a share of its square."""

    def _reach(self, t: float) -> float:
        """The d that is t of its own errors from the estimate."""
        if not (room := 1 - t * t * self.variance) > 0:
            return math.copysign(math.inf, t)
        return t * (math.sqrt((t * self.covariance) ** 2 + room * self.error**2) - t * self.covariance) / room


def studentize_ratio(samples: Sequence[Sample], units: int, seed: int) -> Fieller:
    top, bottom = (float(sample.mean[0]) for sample in samples)
    ratio = top / bottom

    def straightened(means: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        slope = np.full_like(means[0], 1 / bottom)
        return ratio + (means[0] - ratio * means[1])[:, 0] / bottom, [slope, -ratio * slope]

    above, below = (sample.pulls(units)[:, 0] / bottom for sample in samples)
    covariance, variance = np.array([above - ratio * below, below]) @ below * units / (units - 1)
    return Fieller(**vars(studentize(samples, straightened, seed)), covariance=covariance, variance=variance)
