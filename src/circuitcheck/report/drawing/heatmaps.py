"""Tables of shaded cells."""

import math
from dataclasses import dataclass

import numpy as np

from circuitcheck.evidence.results import Heatmap
from circuitcheck.evidence.sentences import counted, number, span
from circuitcheck.report.drawing.canvas import FAINT, MARGIN, PANEL, QUIET, WIDTH, Canvas, Picture, clipped, text_width

_BLUE, _RED, _GREY = (33, 102, 172), (178, 24, 43), (89, 99, 110)
_ROW, _NARROW, _WIDEST = 20, 16, 64
_MOST_NUMBERED_COLUMNS, _NUMBER_FONT = 20, 9
_LONGEST_LABEL = 24
_SCALE_STEPS, _SCALE_WIDTH = 20, 160


@dataclass(frozen=True)
class Shades:
    """Red below the centre, white at it, and blue above."""

    low: float
    centre: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray, centre: float) -> Shades:
        reach = float(abs(values - centre).max(initial=0))
        return cls(centre - reach * bool((values < centre).any()), centre, centre + reach)

    def strength(self, value: float) -> float:
        return (value - self.centre) / (self.high - self.centre or 1)


def draw_heatmap(figure: Heatmap) -> Picture:
    values = np.array(figure.values, float).reshape(len(figure.rows), len(figure.columns))
    first_shaded = int(_is_attention(figure, values))
    shades = Shades.of(values[:, first_shaded:], figure.centre)
    rows, columns = ([clipped(label, _LONGEST_LABEL) for label in own] for own in (figure.rows, figure.columns))
    printed = _printed(values, shades) if len(columns) <= _MOST_NUMBERED_COLUMNS else []
    left = MARGIN + 4 + max(map(text_width, rows), default=0)
    needed = max([_NARROW, *(text_width(text, _NUMBER_FONT) + 3 for text in printed)])
    width = max(needed, min((WIDTH - MARGIN - left) / max(len(columns), 1), _WIDEST))
    canvas = Canvas(figure.title, left + width * len(columns) + MARGIN)
    _draw_column_labels(canvas, columns, left, width)

    def corner(index: int) -> tuple[float, float]:
        return left + width * (index % len(columns)), canvas.y + _ROW * (index // len(columns))

    for at, label in enumerate(rows):
        canvas.text(left - 4, canvas.y + _ROW * at + 14, label, anchor="end", fill=QUIET)
    cells = canvas.add("g", class_="cells", stroke=PANEL)
    numbers = canvas.add("g", font_size=_NUMBER_FONT, text_anchor="middle", pointer_events="none")
    for index, value in enumerate(values.ravel().tolist()):
        row, column = divmod(index, len(columns))
        strength = value if column < first_shaded else shades.strength(value)
        fill = _tint(_GREY, strength) if column < first_shaded else _colour(strength)
        tip = f"{rows[row]}, {columns[column]}: {span(figure.cells[index]) if figure.cells else number(value)}"
        x, y = corner(index)
        canvas.add("rect", within=cells, x=x, y=y, width=width, height=_ROW, fill=fill, tip=tip)
        if printed and not (first_shaded and column > row):
            ink = "#fff" if abs(strength) > 0.65 else None
            canvas.text(x + width / 2, y + 14, printed[index], within=numbers, fill=ink)
    for x, y in map(corner, figure.marked):
        canvas.add("rect", x=x, y=y, width=width, height=_ROW, fill="none", stroke="#000", stroke_width=2)
    for x, y in map(corner, figure.standing_out or ()):
        canvas.add("circle", cx=x + 3.5, cy=y + 3.5, r=2.4, stroke="#fff", stroke_width=0.6)
    canvas.y += _ROW * len(rows) + 8

    _draw_scale(canvas, shades)
    if first_shaded:
        canvas.paragraph(
            "A row shows where its token attends. The first token, where attention rests, is grey on a scale of "
            "its own, 0 to 1, so that it does not wash out the others."
        )
    if figure.standing_out is not None:
        canvas.paragraph(
            f"● differs from white after allowing for all {values.size:,} looks, with a 5% chance of any false dot: "
            f"{counted(len(figure.standing_out), 'cell')}."
        )
    return canvas.finish()


def _is_attention(figure: Heatmap, values: np.ndarray) -> bool:
    """Tokens against the same tokens, each sharing out 1 among those up to itself."""
    if figure.rows != figure.columns or len(values) < 2:
        return False
    return bool(values.min() >= 0 and np.allclose(values.sum(1), 1, atol=0.02) and not np.triu(values, 1).any())


def _printed(values: np.ndarray, shades: Shades) -> list[str]:
    """With the decimals that give the colours' range two figures, and no leading zero, to keep cells narrow."""
    reach = shades.high - shades.centre
    digits = min(max(1 - math.floor(math.log10(reach)), 0), 6) if reach else 2
    rounded = (f"{round(value, digits) + 0.0:.{digits}f}" for value in values.ravel().tolist())
    return [text.replace("-0.", "-.").replace("-", "−").removeprefix("0" * bool(digits)) for text in rounded]


def _draw_column_labels(canvas: Canvas, labels: list[str], left: float, width: float) -> None:
    longest = max(map(text_width, labels), default=0)
    is_upright = longest <= width
    canvas.y += 14 if is_upright else longest + 6
    for at, label in enumerate(labels):
        x, y = left + width * (at + 0.5), canvas.y - 4
        if is_upright:
            canvas.text(x, y, label, anchor="middle", fill=QUIET)
        else:
            canvas.add("text", label, transform=f"translate({x + 4:.1f} {y:.1f}) rotate(-90)", fill=QUIET)


def _draw_scale(canvas: Canvas, shades: Shades) -> None:
    low, high, step = number(shades.low) if shades.low else "0", number(shades.high), _SCALE_WIDTH / _SCALE_STEPS
    left = MARGIN + text_width(low) + 4
    for at, value in enumerate(np.linspace(shades.low, shades.high, _SCALE_STEPS).tolist()):
        canvas.add("rect", x=left + step * at, y=canvas.y, width=step, height=10, fill=_colour(shades.strength(value)))
    canvas.add("rect", x=left, y=canvas.y, width=_SCALE_WIDTH, height=10, fill="none", stroke=FAINT)
    canvas.y += 9
    canvas.text(left - 4, canvas.y, low, anchor="end", fill=QUIET)
    canvas.text(left + _SCALE_WIDTH + 4, canvas.y, high, fill=QUIET)
    canvas.y += 2
    canvas.paragraph(f"White is {number(shades.centre) + ', not 0' if shades.centre else 0}.")


def _colour(strength: float) -> str:
    return _tint(_BLUE if strength > 0 else _RED, abs(strength))


def _tint(colour: tuple[int, int, int], strength: float) -> str:
    return "#" + "".join(f"{round(255 + min(strength, 1) * (part - 255)):02x}" for part in colour)
