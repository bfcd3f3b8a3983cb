"""The geometry of the plots. The templates turn it into SVG and escape all text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from circuitcheck.evidence.results import Cell, Estimate, Heatmap

_MOST_DOTS = 2000
_BLUE, _RED = np.array([33, 102, 172]), np.array([178, 24, 43])


@dataclass(frozen=True)
class Axis:
    """Maps values to 0..100."""

    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float | None]) -> "Axis":
        known = [value for value in values if value is not None] or [0]
        margin = 0.08 * (max(known) - min(known)) or 0.5
        return cls(min(known) - margin, max(known) + margin)

    def __call__(self, value: float | None, unbounded: float = 0) -> float:
        if value is None:
            return unbounded
        return round(min(max(100 * (value - self.low) / (self.high - self.low), 0), 100), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Three to six round values, and where they go."""
        rough = (self.high - self.low) / 5.5
        power = 10 ** np.floor(np.log10(rough))
        step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= rough)
        values = np.arange(np.ceil(self.low / step), np.floor(self.high / step) + 1) * step + 0.0
        return [(self(value), f"{value:.4g}".replace("-", "−")) for value in values]


def interval_axis(rows: Iterable[Estimate], *more: Iterable[float | None]) -> Axis:
    ends = [end for row in rows for end in (row.estimate, row.low, row.high)]
    return Axis.around([*ends, *(value for values in more for value in values)])


def dots(values: list[float], axis: Axis) -> str:
    """A path of zero-length strokes, spread vertically so that they do not hide each other."""
    shown = sorted(values)[:: -(-len(values) // _MOST_DOTS)]
    return "".join(f"M{axis(value):.1f} {3 + (index * 0.618 % 1) * 18:.0f}h0" for index, value in enumerate(shown))


def histogram(values: list[float], axis: Axis) -> list[tuple[float, float]]:
    """Each bar's left edge, and its height out of 100; bars are 2.5 wide."""
    counts, edges = np.histogram([axis(value) for value in values], bins=40, range=(0, 100))
    return [(float(x), round(100 * count / counts.max(), 1)) for x, count in zip(edges, counts, strict=False) if count]


@dataclass(frozen=True)
class Shades:
    """Red below a heatmap's centre, white at it, and blue above."""

    low: float
    centre: float
    high: float

    @classmethod
    def of(cls, figure: Heatmap) -> "Shades":
        centre, values = figure.centre, np.array(figure.values)
        reach = float(abs(values - centre).max())
        return cls(centre - reach * bool(values.min() < centre), centre, centre + reach)

    def __call__(self, value: float) -> str:
        strength = (value - self.centre) / (self.high - self.centre or 1)
        red, green, blue = (255 + abs(strength) * ((_BLUE if strength > 0 else _RED) - 255)).round().astype(int)
        return f"#{red:02x}{green:02x}{blue:02x}"


@dataclass(frozen=True)
class Curve:
    unit: str
    cells: list[Cell]
    rows: list[tuple[str, str]]
    """Each choice and option that varies among the cells."""
    axis: Axis


def curves(cells: Sequence[Cell]) -> list[Curve]:
    """One specification curve per unit: cells in order of estimate, and the choices that vary among them."""
    found = []
    for unit in dict.fromkeys(cell.unit for cell in cells):
        own = [cell for cell in cells if cell.unit == unit]
        options = {name: list(dict.fromkeys(cell.choices[name] for cell in own)) for name in own[0].choices}
        rows = [(name, option) for name, values in options.items() if len(values) > 1 for option in values]
        ordered = sorted(own, key=lambda cell: cell.estimate or 0)
        found.append(Curve(unit, ordered, rows, interval_axis(own, own[0].bar)))
    return found
