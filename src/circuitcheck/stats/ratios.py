"""Fieller's interval, with the bootstrap's quantiles in place of Student's (Hwang 1995), for anything that divides.

An end is the furthest that the statistic goes while its means stay within t errors of the measured ones. For one ratio
that is the r at which numerator − r × denominator can just be told from zero. Resampling the ratio itself gives too
narrow an interval where the denominator is within several standard errors of zero.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from circuitcheck.stats.bootstrap import Studentized, studentize
from circuitcheck.stats.samples import Sample, Statistic

_STRIDES = np.r_[0, 0.5 ** np.arange(10)][:, None]
_MOST_STEPS, _PRECISION = 100, 1e-6


@dataclass(frozen=True)
class Fieller(Studentized):
    """A *move* of the means is in coordinates where their errors are independent, and each 1."""

    moved: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
    """From [candidate, coordinate] to the statistic and its gradient there."""
    shrinking: np.ndarray
    """[denominator, coordinate]: the share of it that a move takes away."""
    has_corners: bool
    """At which the climb can stall, so that an end is put no nearer than it would be on a straight line."""

    def _reach(self, t: float) -> float:
        if not abs(t) * np.linalg.norm(self.shrinking, axis=1).max() < 1:
            return math.copysign(math.inf, t)
        side, (_, slope) = math.copysign(1, t), self.moved(np.zeros_like(self.shrinking[:1]))
        # Besides the peak that the slope points to, there can be one on either side of each denominator.
        tried = _of_length_one(np.vstack([side * slope, self.shrinking, -self.shrinking]))[:, None]
        starts, furthest = np.arange(len(tried)), np.full(len(tried), -np.inf)
        for _ in range(_MOST_STEPS):
            values, slopes = self.moved(abs(t) * tried.reshape(-1, tried.shape[-1]))
            reaches = side * (values.reshape(tried.shape[:2]) - self.estimate)
            best = starts, reaches.argmax(1)
            gains, furthest = reaches[best] - furthest, reaches[best]
            if not gains.max() > _PRECISION * abs(furthest).max():
                break
            here, uphill = tried[best][:, None], side * _of_length_one(slopes.reshape(tried.shape)[best])[:, None]
            tried = _of_length_one(here + _STRIDES * (uphill - here))
        return side * max(float(furthest.max()), abs(t) * self.error * self.has_corners)


def studentize_ratios(statistic: Statistic, samples: Sequence[Sample], units: int, seed: int) -> Fieller:
    centres = [sample.mean[None] for sample in samples]
    estimate, slopes = statistic.function(centres)

    def straightened(means: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        gains = (np.vecdot(mean - centre, slope) for mean, centre, slope in zip(means, centres, slopes, strict=True))
        return sum(gains, estimate), [slope.repeat(len(means[0]), 0) for slope in slopes]

    root = np.linalg.qr(np.hstack([sample.pulls(units) for sample in samples]), "r") * math.sqrt(units / (units - 1))
    errors = np.split(root, np.cumsum([centre.size for centre in centres[:-1]]), 1)

    def moved(moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means = [centre + moves @ own for centre, own in zip(centres, errors, strict=True)]
        values, gradients = statistic.function(means)
        return values, np.hstack(gradients) @ root.T

    shrinking = np.hstack([-errors[index] / centres[index] for index in statistic.denominators]).T
    straight = studentize(samples, straightened, seed)
    return Fieller(**vars(straight), moved=moved, shrinking=shrinking, has_corners=bool(statistic.sized))


def _of_length_one(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.sqrt(np.vecdot(vectors, vectors)), 1e-300)[..., None]
