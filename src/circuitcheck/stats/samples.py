"""Values gathered into the units that are resampled, and statistics of their means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from circuitcheck.core.design import Clusters, Design
from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.numbers import is_count, numbers
from circuitcheck.stats.units import Units, units_of

SEED = 0
RESAMPLES = 10_000
TAIL = 0.025


def samples_of(sources: Sequence[Any], clusters: Clusters | None = None) -> tuple[list[Sample], Units]:
    """Each source is an array, or a measurement, whose prompts say what was sampled."""
    tables = [numbers(source) for source in sources]
    if clusters is None:
        designs = [source.prompts.design if hasattr(source, "prompts") else Design(len(source)) for source in sources]
    else:  # Sources with the same labels are on the same prompts, so they get one design.
        by_size = {size: Design.of_labels(size, clusters) for size in set(map(len, tables))}
        designs = [by_size[len(table)] for table in tables]
    units = units_of(tuple(designs))
    for table, conditions in zip(tables, units.conditions, strict=False):
        # Linked units need not each hold every condition, so the gaps between conditions are taken out.
        overall = table.mean(0)
        for rows in (conditions == condition for condition in range(conditions.max() + 1) if conditions.any()):
            table[rows] += overall - table[rows].mean(0)
    return list(map(Sample.of, sources, tables, units.of_values, strict=True)), units


@dataclass(frozen=True)
class Sample:
    sums: np.ndarray
    """[unit, column]"""
    counts: np.ndarray
    """[unit]"""
    units: tuple[int, ...]
    rounding: np.ndarray
    """[column]: how far rounding could have moved the mean. It is shared by like prompts, so does not average out."""

    @classmethod
    def of(cls, source: Any, table: np.ndarray, unit_of: np.ndarray) -> Sample:
        units, unit_of = np.unique(unit_of, return_inverse=True)
        sums = np.zeros((len(units), table.shape[1]))
        np.add.at(sums, unit_of, table)
        counts = np.bincount(unit_of).astype(float)
        # A fixed order of units makes the interval independent of the order of the prompts.
        order = np.argsort(sums[:, 0], kind="stable") if table.shape[1] == 1 else np.arange(len(units))
        rounding = source.rounding.mean(0).ravel() if hasattr(source, "rounding") else np.zeros(table.shape[1])
        return cls(sums[order], counts[order], tuple(units[order].tolist()), rounding)

    def pulls(self, units: int) -> np.ndarray:
        """[unit, column]: how far each of all the units moves the mean."""
        pulls = np.zeros((units, self.sums.shape[1]))
        pulls[list(self.units)] = (self.sums - self.mean * self.counts[:, None]) / self.n
        return pulls

    @property
    def n(self) -> int:
        return int(self.counts.sum())

    @property
    def mean(self) -> np.ndarray:
        return self.sums.sum(0) / self.n

    @property
    def unit_means(self) -> np.ndarray:
        return self.sums / self.counts[:, None]

    def over(self, units: Sequence[int]) -> Sample:
        """The same values, laid out over a longer list of units."""
        number = {unit: index for index, unit in enumerate(units)}
        places = [number[unit] for unit in self.units]
        sums, counts = np.zeros((len(units), self.sums.shape[1])), np.zeros(len(units))
        sums[places], counts[places] = self.sums, self.counts
        return replace(self, sums=sums, counts=counts, units=tuple(units))


Function = Callable[[Sequence[np.ndarray]], tuple[np.ndarray, list[np.ndarray]]]
"""From each input's means, [resample, column], to the value, [resample], and its gradient for each input."""


@dataclass(frozen=True, eq=False)
class Statistic:
    """A function of the means of one or more measurements."""

    inputs: tuple[Any, ...]
    function: Function
    label: str
    unit: str = ""
    denominators: tuple[int, ...] = ()
    """Inputs that are divided by."""
    sized: tuple[int, ...] = ()
    """Inputs whose means count by their size, to which noise always adds."""
    linear: tuple[Statistic, float, float] | None = None
    """If this is another statistic times a factor plus a shift, those three."""

    def __repr__(self) -> str:
        methods = dict.fromkeys(getattr(source, "method", "") for source in self.inputs)
        return " ".join(filter(None, [f"<{self.label}.", *methods, "Pass it to interval() or to evidence>"]))

    def __add__(self, number: float) -> Statistic:
        return self._linear(1, _constant(number), f"{self.label} + {number:g}")

    def __sub__(self, other: Statistic | float) -> Statistic:
        if isinstance(other, Statistic):
            return difference(self, other)
        return self._linear(1, -_constant(other), f"{self.label} − {other:g}")

    def __rsub__(self, number: float) -> Statistic:
        return self._linear(-1, _constant(number), f"{number:g} − ({self.label})")

    def __mul__(self, number: float) -> Statistic:
        return self._linear(_constant(number), 0, f"{number:g} × ({self.label})")

    def __truediv__(self, number: float) -> Statistic:
        return self._linear(1 / _constant(number), 0, f"({self.label}) / {number:g}")

    def __neg__(self) -> Statistic:
        return self._linear(-1, 0, f"−({self.label})")

    def _refuse(self, *others: object) -> NoReturn:
        raise CircuitcheckError(f"{self.label} is no single number; pass it to evidence.above, or to interval()")

    __radd__, __rmul__ = __add__, __mul__
    __lt__ = __le__ = __gt__ = __ge__ = __float__ = __abs__ = __pow__ = __rtruediv__ = __bool__ = _refuse
    __array_ufunc__ = None  # So that NumPy's numbers and measurements leave the operation to this class.

    def _linear(self, factor: float, shift: float, label: str) -> Statistic:
        if factor == 0:
            raise CircuitcheckError(f"{label} is a constant")

        def function(means: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
            value, gradients = self.function(means)
            return factor * value + shift, [factor * gradient for gradient in gradients]

        return replace(self, function=function, label=label, linear=(self, factor, shift))


def _constant(number: Any) -> float:
    if not isinstance(number, int | float | np.number) or not np.isfinite(number):
        raise CircuitcheckError(
            f"a ratio, difference or share combines with a plain number, not {number!r:.60}; see difference(a, b)"
        )
    return float(number)


def mean(values: Any) -> Statistic:
    if isinstance(values, Statistic):
        return values
    if np.ndim(values) == 0:
        raise CircuitcheckError(f"expected one value per prompt, found {values!r:.60}")
    if np.ndim(values) != 1:
        raise CircuitcheckError(
            f"expected one value per prompt, found shape {np.shape(values)}; choose a head with ['L7H3'] or .each(...)"
        )
    return Statistic((values,), first_mean, getattr(values, "label", "value"), getattr(values, "unit", ""))


def first_mean(means: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    return means[0][:, 0], [np.ones_like(means[0])]


def mean_difference(means: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    return (means[0] - means[1])[:, 0], [np.ones_like(means[0]), -np.ones_like(means[1])]


def mean_ratio(means: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    top, bottom = means
    return (top / bottom)[:, 0], [1 / bottom, -top / bottom**2]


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
        left.sized + tuple(split + index for index in right.sized),
    )


def ratio(numerator: Any, denominator: Any) -> Statistic:
    """mean(numerator) / mean(denominator). Its interval is unbounded if the denominator could be zero."""

    if isinstance(numerator, Statistic) or isinstance(denominator, Statistic):
        raise CircuitcheckError("a ratio is of two measurements or arrays, not of other statistics")

    label = f"({mean(numerator).label}) / ({mean(denominator).label})"
    return Statistic((numerator, denominator), mean_ratio, label, "share", denominators=(1,))


def top_share(sweep: Any, count: int) -> Statistic:
    """The share of all heads' summed |mean effect| that the `count` largest have."""
    parts = np.size(sweep) // len(sweep)
    if not is_count(count, parts):
        raise CircuitcheckError(f"cannot take the top {count} of {parts}")

    def function(means: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        size = abs(means[0])
        largest = size >= np.partition(size, -count, axis=1)[:, -count, None]
        total = size.sum(1, keepdims=True)
        share = (size * largest).sum(1, keepdims=True) / total
        return share[:, 0], [np.sign(means[0]) * (largest - share) / total]

    return Statistic((sweep,), function, f"top {count} heads' share of the summed absolute effect", "share", sized=(0,))


def absolute_share(gaps: Any, denominator: Any, weights: np.ndarray) -> Statistic:
    """The weighted sum of |mean(gap) / mean(denominator)| over the columns of `gaps`."""

    def function(means: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        top, bottom = means
        share = abs(top / bottom) @ weights
        return share, [np.sign(top) * weights / abs(bottom), -share[:, None] / bottom]

    return Statistic((gaps, denominator), function, "absolute share", "share", denominators=(1,), sized=(0,))


def subsample_means(values: Any, size: int, draws: int = RESAMPLES, seed: int = SEED) -> np.ndarray:
    """[draw]: what a study of only `size` of these prompts would have found. One seed draws the same prompts."""
    statistic = mean(values)
    tables = [(numbers(source), np.random.default_rng(seed)) for source in statistic.inputs]
    for table, _ in tables:
        if not is_count(size, len(table)):
            raise CircuitcheckError(f"cannot take {size} of {len(table)} prompts")

    def study() -> float:
        """One at a time, as a statistic may be of every neuron."""
        means = [generator.choice(table, size, replace=False).mean(0, keepdims=True) for table, generator in tables]
        return statistic.function(means)[0][0]

    return np.array([study() for _ in range(draws)])
