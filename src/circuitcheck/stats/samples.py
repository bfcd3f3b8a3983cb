"""Values gathered into the units that are resampled, and statistics of their means."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from circuitcheck.errors import CircuitcheckError

SEED = 0
RESAMPLES = 10_000
FEWEST_UNITS = 5


@dataclass(frozen=True)
class Sample:
    sums: np.ndarray
    """[unit, column]"""
    counts: np.ndarray
    """[unit]"""
    units: tuple[object, ...]
    is_rate: bool

    @classmethod
    def of(cls, source: Any, clusters: Sequence[Any] | None = None) -> Sample:
        """`source` is an array, or a measurement, which brings its prompts' clusters."""
        values, prompts = np.asarray(source), getattr(source, "prompts", None)
        if values.ndim == 0 or len(values) == 0 or values.dtype.kind not in "biuf":
            raise CircuitcheckError(f"expected one number per prompt, found {source!r:.80}")
        flat = values.reshape(len(values), -1).astype(float)
        if not (finite := np.isfinite(flat).all(1)).all():
            index = int(finite.argmin())
            place = prompts[index].place if prompts else f"value {index + 1}"
            raise CircuitcheckError(f"{place}: the value is NaN or infinite ({(~finite).sum()} such in all)")
        if clusters is None and prompts:
            clusters = prompts.clusters
        units: Sequence[object]
        if clusters is None:
            units, unit_of = [object() for _ in flat], np.arange(len(flat))
        elif len(clusters) != len(flat):
            raise CircuitcheckError(f"{len(clusters)} cluster labels for {len(flat)} values")
        else:
            labels = [str(label) for label in clusters]
            units = sorted(set(labels))
            number = {unit: index for index, unit in enumerate(units)}
            unit_of = np.array([number[label] for label in labels])
        sums = np.zeros((len(units), flat.shape[1]))
        np.add.at(sums, unit_of, flat)
        counts = np.bincount(unit_of).astype(float)
        # A fixed order of units makes the interval independent of the order of the prompts.
        order = np.argsort(sums[:, 0], kind="stable") if flat.shape[1] == 1 else np.arange(len(units))
        return cls(sums[order], counts[order], tuple(units[index] for index in order), values.dtype == bool)

    @property
    def n(self) -> int:
        return int(self.counts.sum())

    @property
    def mean(self) -> np.ndarray:
        return self.sums.sum(0) / self.n

    def over(self, units: Sequence[object]) -> Sample:
        """The same values, laid out over a longer list of units."""
        number = {unit: index for index, unit in enumerate(units)}
        places = [number[unit] for unit in self.units]
        sums, counts = np.zeros((len(units), self.sums.shape[1])), np.zeros(len(units))
        sums[places], counts[places] = self.sums, self.counts
        return replace(self, sums=sums, counts=counts, units=tuple(units))


Function = Callable[[Sequence[np.ndarray]], tuple[np.ndarray, list[np.ndarray]]]
"""From each input's means, [resample, column], to the value, [resample], and its gradient for each input."""


@dataclass(frozen=True)
class Statistic:
    """A function of the means of one or more measurements."""

    inputs: tuple[Any, ...]
    function: Function
    label: str
    unit: str = ""
    denominators: tuple[int, ...] = ()
    """Inputs that are divided by."""

    def __repr__(self) -> str:
        return f"<{self.label}: pass it to interval() or to evidence>"


def mean(values: Any) -> Statistic:
    if isinstance(values, Statistic):
        return values
    if np.ndim(values) != 1:
        raise CircuitcheckError(
            f"expected one value per prompt, found shape {np.shape(values)}; choose a head with ['L7H3'] or .each(...)"
        )
    return Statistic((values,), first_mean, getattr(values, "label", "value"), getattr(values, "unit", ""))


def first_mean(means: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    return means[0][:, 0], [np.ones_like(means[0])]


def mean_difference(means: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    return (means[0] - means[1])[:, 0], [np.ones_like(means[0]), -np.ones_like(means[1])]


def difference(a: Any, b: Any) -> Statistic:
    """a − b, on different prompts. Clusters that both have are resampled together, as they are not independent."""
    left, right = mean(a), mean(b)
    split = len(left.inputs)

    def function(means: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        (x, x_gradients), (y, y_gradients) = left.function(means[:split]), right.function(means[split:])
        return x - y, [*x_gradients, *(-gradient for gradient in y_gradients)]

    names = [getattr(getattr(side.inputs[0], "prompts", None), "name", "values") for side in (left, right)]
    same = left.label == right.label
    return Statistic(
        left.inputs + right.inputs,
        mean_difference if left.function is right.function is first_mean else function,
        f"{left.label}: {names[0]} − {names[1]}" if same else f"{left.label} − {right.label}",
        left.unit,
        left.denominators + tuple(split + index for index in right.denominators),
    )


def ratio(numerator: Any, denominator: Any) -> Statistic:
    """mean(numerator) / mean(denominator). Its interval is unbounded if the denominator could be zero."""

    def function(means: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        top, bottom = means
        return (top / bottom)[:, 0], [1 / bottom, -top / bottom**2]

    label = f"({mean(numerator).label}) / ({mean(denominator).label})"
    return Statistic((numerator, denominator), function, label, "share", denominators=(1,))


def top_share(sweep: Any, count: int) -> Statistic:
    """The share of all heads' summed |mean effect| that the `count` largest have."""

    def function(means: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        size = abs(means[0])
        largest = size >= np.partition(size, -count, axis=1)[:, -count, None]
        total = size.sum(1, keepdims=True)
        share = (size * largest).sum(1, keepdims=True) / total
        return share[:, 0], [np.sign(means[0]) * (largest - share) / total]

    return Statistic((sweep,), function, f"top {count} heads' share of the summed absolute effect", "share")


def subsample_means(values: Any, size: int, draws: int = RESAMPLES, seed: int = SEED) -> np.ndarray:
    """[draw]: what a study of only `size` of these prompts would have found. One seed draws the same prompts."""
    array, generator = np.asarray(mean(values).inputs[0], float), np.random.default_rng(seed)
    if not 0 < size <= len(array):
        raise CircuitcheckError(f"cannot take {size} of {len(array)} prompts")
    return np.array([generator.choice(array, size, replace=False).mean() for _ in range(draws)])
