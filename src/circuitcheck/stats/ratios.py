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

_STRIDES = 0.5 ** np.arange(6)[:, None]
_MOST_STEPS = 100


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
        # There can be a peak toward each denominator's zero, so the climb may start there too.
        _, slopes = self.moved(np.zeros_like(self.shrinking[:1]))
        side, furthest = math.copysign(1, t), 0.0
        directions = np.vstack([side * slopes, self.shrinking])
        for _ in range(_MOST_STEPS):
            directions = _of_length_one(directions)
            values, slopes = self.moved(abs(t) * directions)
            best = (reaches := side * (values - self.estimate)).argmax()
            if not reaches[best] > furthest * (1 + 1e-9):
                break
            furthest = float(reaches[best])
            directions = directions[best] + _STRIDES * (side * _of_length_one(slopes[best]) - directions[best])
        return side * max(furthest, abs(t) * self.error * self.has_corners)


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
