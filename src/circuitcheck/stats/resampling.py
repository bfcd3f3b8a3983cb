"""From the bootstrap to an interval's ends, allowing for what resampling alone would miss."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
lazy from scipy.special import ndtri, stdtrit

from circuitcheck.core.design import FEWEST_UNITS
from circuitcheck.stats.bootstrap import Studentized, studentize
from circuitcheck.stats.ratios import studentize_ratios
from circuitcheck.stats.samples import TAIL, Sample, Statistic
from circuitcheck.stats.units import Widening

CONSTANT = "the values do not vary"
_NOISE = 2.5
"""In standard errors. A mean this near zero may be nothing but noise."""

Ends = Callable[[float], tuple[float, float]]


@dataclass(frozen=True)
class Sampling:
    """An `Interval` before the allowance for rounding."""

    bounds: Ends
    grown: Ends
    error: float


def resample(
    statistic: Statistic, samples: list[Sample], pulls: np.ndarray, widening: Widening, rounding: float, seed: int
) -> Sampling | str:
    """Or why there is no interval. `pulls` is how far each unit moves the statistic."""
    if statistic.denominators:
        result: Studentized = studentize_ratios(statistic, samples, len(pulls), seed)
    else:
        result = studentize(samples, statistic.function, seed)
    is_constant = not result.error > 1e-12 * max(float(abs(each.unit_means).max()) for each in samples)
    if (is_constant or np.isinf(result.bounds(TAIL, 1)).any()) and _is_identity(statistic, pulls, rounding):
        return Sampling(lambda tail: (result.estimate,) * 2, lambda growth: (result.estimate,) * 2, 0.0)
    if is_constant:
        return CONSTANT
    biases = np.array([_bias(statistic, samples, index, len(pulls)) for index in statistic.sized])
    if not np.isfinite(biases).all():
        return "no part's effect can be told from noise"
    too_high, too_low = biases.clip(min=0).sum(), biases.clip(max=0).sum()
    error = result.error * math.sqrt(widening.variance[0])

    def bounds(tail: float) -> tuple[float, float]:
        low, high = result.bounds(tail, float(widening(tail)[0]))
        return low - too_high, high - too_low

    def grown(growth: float) -> tuple[float, float]:
        # A long tail takes an end beyond Student's, by an amount that fades faster than the width does.
        student = stdtrit(widening.independent_degrees, 1 - TAIL) * error
        beyond = (abs(np.subtract(bounds(TAIL), result.estimate)) - student).clip(0)
        below, above = ndtri(1 - TAIL) * error / math.sqrt(growth) + beyond / growth
        return result.estimate - below, result.estimate + above

    return Sampling(bounds, grown, error)


def _bias(statistic: Statistic, samples: list[Sample], index: int, units: int) -> float:
    """How much of the estimate may be owed to noise in an input that counts by size. Resampling misses most of it."""
    means = [sample.mean[None] for sample in samples]
    clear, noise = list(means), np.linalg.norm(samples[index].pulls(units), axis=0) * _NOISE
    clear[index] = np.where(abs(means[index]) > noise, means[index], 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(statistic.function(means)[0][0] - statistic.function(clear)[0][0])


def _is_identity(statistic: Statistic, pulls: np.ndarray, rounding: float) -> bool:
    """Whether inputs that vary give every unit the same result, as a patch that restores all of a run does.

    Rounding alone decides whether such a result has any spread. Inputs of few values could agree by luck.
    """
    vary = all(len(np.unique(np.asarray(source), axis=0)) >= FEWEST_UNITS for source in statistic.inputs)
    return vary and abs(pulls).max() * len(pulls) < rounding
