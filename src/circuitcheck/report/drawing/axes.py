"""From values to places on a canvas."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from circuitcheck.evidence.results import Range
from circuitcheck.evidence.sentences import plain_number
from circuitcheck.report.drawing.canvas import FAINT, QUIET, Canvas, clipped, text_width


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float
    """Where `low` and `high` are drawn."""
    unit: str = ""

    @classmethod
    def around(cls, values: Iterable[float | None], start: float, end: float, unit: str = "") -> Axis:
        known = [value for value in values if value is not None] or [0]
        low, high = min(known), max(known)
        margin = max(0.08 * (high - low), 1e-6 * abs(high)) if high - low > 1e-30 else 0.5 + 0.1 * abs(high)
        return cls(low - margin, high + margin, start, end, unit)

    def __call__(self, value: float) -> float:
        share = min(max((value - self.low) / (self.high - self.low), 0), 1)
        return round(self.start + share * (self.end - self.start), 1)

    def ends(self, low: float | None, high: float | None) -> tuple[float, float]:
        """An unbounded end runs to the edge."""
        return self.start if low is None else self(low), self.end if high is None else self(high)

    def bands(self, bar: Range, negated: bool) -> list[tuple[float, float]]:
        """Where the claim wants the value, each from the lesser coordinate. A negative control wants the rest."""
        low, high = self.ends(*bar)
        wanted = [(self.start, low), (high, self.end)] if negated else [(low, high)]
        return [(min(band), max(band)) for band in wanted if band[0] != band[1]]

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Up to six round values, and where they go."""
        rough = (self.high - self.low) / 5.5
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
        is_whole = self.unit in ("rank", "count")
        step = max(step, 1) if is_whole else step
        values = [step * count for count in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        least = {"rank": 1, "count": 0}.get(self.unit, -math.inf)
        return [(self(value), plain_number(value, self.unit)) for value in values if value >= least]


def draw_below(canvas: Canvas, start: float, end: float, ticks: list[tuple[float, str]], title: str = "") -> None:
    canvas.line(start, canvas.y, end, canvas.y, stroke=FAINT)
    for x, text in ticks:
        half = text_width(text) / 2
        canvas.line(x, canvas.y, x, canvas.y + 3, stroke=FAINT)
        canvas.text(min(max(x, half), canvas.width - half), canvas.y + 13, text, anchor="middle", fill=QUIET)
    canvas.y += 15
    if title:
        canvas.y += 11
        canvas.text((start + end) / 2, canvas.y, clipped(title, 32), anchor="middle", fill=QUIET, font_style="italic")


def draw_beside(canvas: Canvas, axis: Axis, x: float) -> None:
    canvas.line(x, axis.start, x, axis.end, stroke=FAINT)
    for y, text in axis.ticks:
        canvas.text(x - 4, y + 4, text, anchor="end", fill=QUIET)
