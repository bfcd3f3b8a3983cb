"""Judging an interval against a claim, and what follows from it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from circuitcheck.stats.intervals import Interval
from circuitcheck.stats.rates import exact_binomial
from circuitcheck.stats.samples import RESAMPLES, TAIL

_POWER, _MOST_GROWTH = 0.8, 1e10
_FEWEST_BETTER = 10
# In the order in which they decide a claim made of several parts.
_VERDICTS = ("error", "refuted", "inconclusive", "pass", "skipped")


@dataclass(frozen=True)
class Region:
    """Where a claim says that the true value lies."""

    low: float = -math.inf
    high: float = math.inf

    def judge(self, low: float, high: float) -> str:
        if (self.low < low or self.low == -math.inf) and (high < self.high or self.high == math.inf):
            return "pass"
        return "refuted" if high < self.low or self.high < low else "inconclusive"

    def p_value(self, found: Interval) -> float | None:
        """One-sided: the smallest tail at which the claim would pass. So a claim passes when p ≤ 0.025."""
        if (bounds := found.bounds) is None:
            return None
        return _least(lambda tail: self.judge(*bounds(tail)) == "pass", 1 / (RESAMPLES + 1), 1)

    def units_needed(self, found: Interval) -> int | None:
        """About how many prompts or clusters settle it with 80% power, if the estimate is the truth."""
        if found.caveat or (grown := found.grown) is None:
            return None
        inside = self.low < found.estimate < self.high

        def is_enough(growth: float) -> bool:
            (low, high), error = grown(growth), max(found.error / math.sqrt(growth), 1e-300)
            # How far the estimate may stray before the interval touches the bar.
            room = (low - self.low, self.high - high) if inside else (max(self.low - high, low - self.high),)
            return sum(_normal(-each / error) for each in room) <= 1 - _POWER

        if not is_enough(_MOST_GROWTH):
            return None
        # Two more units pay for estimating the spread (Guenther's correction).
        return math.ceil(found.units * _least(is_enough, 1, _MOST_GROWTH)) + 2


def combine(verdicts: Iterable[str]) -> str:
    """All parts must hold: one refuted part refutes the claim."""
    return min(verdicts, key=_VERDICTS.index, default="skipped")


def against_chance(observed: float, null: Sequence[float], rounding: float = 0) -> tuple[str, float, int]:
    """The verdict, the exact p-value (k + 1) / (n + 1), and k, the random draws that did at least as well.

    A draw within `rounding` of the observed value counts against a pass, and not toward a refutation.
    """
    as_good, better = (sum(not value < observed + shift for value in null) for shift in (-rounding, rounding))
    p = (as_good + 1) / (len(null) + 1)
    if p <= TAIL:
        return "pass", p, as_good
    return "refuted" if exact_binomial(better, len(null), TAIL)[0] > TAIL else "inconclusive", p, as_good


def stopping_point(observed: float, null: Iterable[float], most: int) -> int | None:
    """After how many draws to stop: once enough have beaten `observed` to refute it among all `most`.

    That is Besag and Clifford's (1991) rule. Their p-value, k / n, is valid, and so is the larger (k + 1) / (n + 1).
    """
    better = 0
    for count, value in enumerate(null, 1):
        better += value >= observed
        if value >= observed and better >= _FEWEST_BETTER and exact_binomial(better, most, TAIL)[0] > TAIL:
            return count
    return None


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted, running = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[index] = running = min(max(running, (len(p_values) - rank) * p_values[index]), 1)
    return adjusted


def _least(holds: Callable[[float], bool], low: float, high: float) -> float:
    """The least number between these for which it holds; it does for all above that."""
    if holds(low):
        return low
    for _ in range(24):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _normal(z: float) -> float:
    return math.erfc(-z / math.sqrt(2)) / 2
