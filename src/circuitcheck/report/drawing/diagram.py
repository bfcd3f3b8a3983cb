"""An edge circuit, from the input at the bottom to the logits at the top."""

import math
from typing import Any

from circuitcheck.evidence.results import Diagram, Link
from circuitcheck.evidence.sentences import counted, number
from circuitcheck.report.drawing.canvas import BLUE, FAINT, INK, MARGIN, QUIET, RED, Canvas, Picture, text_width
from circuitcheck.report.drawing.layout import Layout, Point, lay_out

_PORTS = ("q", "k", "v")
_NAME_HEIGHT, _PORT_HEIGHT = 17, 11
_UNSTEADY = 0.5
"""An edge that is chosen in a smaller share of resamples is dashed."""
_MARKED, _PLAIN = "#ffe69a", "#ffffff"
_NO_GRAPHVIZ = (
    "Not drawn: pygraphviz could not be imported. Its wheel needs system libraries that a bare server may lack; "
    "on Debian or Ubuntu, install libglib2.0-0, libxrender1 and libxext6. The edges are in the report's JSON."
)


def draw_diagram(diagram: Diagram) -> Picture:
    largest = max((abs(link.score or 0) for link in diagram.links), default=0)
    with_ports = {link.reader for link in diagram.links if link.into in _PORTS}
    sizes: dict[str, Point] = {
        name: (max(text_width(name) + 10, 42), _NAME_HEIGHT + _PORT_HEIGHT * (name in with_ports))
        for name in diagram.nodes
    }
    # The strong edges come last, so that they lie on top; they also set the weight of their pair of nodes.
    links = sorted(diagram.links, key=lambda link: (abs(link.score or 0), link.writer, link.reader, link.into))
    weights = {(link.writer, link.reader): 1 + round(8 * _strength(link.score, largest) ** 2) for link in links}
    try:
        layout = lay_out(diagram.nodes, sizes, weights)
    except ImportError:  # A run's verdicts must not be lost for one picture.
        canvas = Canvas(diagram.title)
        canvas.paragraph(_NO_GRAPHVIZ)
        return canvas.finish()

    canvas = Canvas(diagram.title, layout.width + 2 * MARGIN)
    _draw_legend(canvas, diagram, largest)
    shift = f"translate({(canvas.width - layout.width) / 2:.1f} {canvas.y + MARGIN:.1f})"
    graph = canvas.add("g", class_="circuit", transform=shift)
    edges = canvas.add("g", within=graph, fill="none")
    numbers = {name: at for at, name in enumerate(sorted(diagram.nodes))}
    for link in links:
        canvas.add(
            "path",
            within=edges,
            d=_path(link, layout, sizes),
            tip=_describe(link),
            data_nodes=f"{numbers[link.writer]} {numbers[link.reader]}",
            **_stroke(link.score, link.chosen, largest),
        )
    for name, at in numbers.items():
        node = canvas.add("g", within=graph, data_node=at, text_anchor="middle")
        _draw_node(canvas, node, name, layout.centres[name], sizes[name], name in diagram.marked)
    canvas.y += MARGIN + layout.height
    return canvas.finish()


def _strength(score: float | None, largest: float) -> float:
    """From 0 to 1. The root keeps the many small scores apart."""
    return math.sqrt(abs(score) / largest) if score is not None and largest else 0.25


def _stroke(score: float | None, chosen: float | None, largest: float) -> dict[str, Any]:
    strength = _strength(score, largest)
    return {
        "stroke": QUIET if not score else BLUE if score > 0 else RED,
        "stroke_width": 0.3 + 4.7 * strength,
        "stroke_opacity": min(0.25 + 1.1 * strength, 0.9),
        "stroke_dasharray": "5 3" if chosen is not None and chosen < _UNSTEADY else None,
    }


def _path(link: Link, layout: Layout, sizes: dict[str, Point]) -> str:
    """A pair's edges share a route, and part at its end for their ports."""
    side = _PORTS.index(link.into) - 1 if link.into in _PORTS else 0
    (from_x, from_y), (x, y) = layout.centres[link.writer], layout.centres[link.reader]
    width, height = sizes[link.reader]
    port, route = x + side * width / 3, layout.routes[link.writer, link.reader]
    points = [route[0], *((x + 1.2 * side, y) for x, y in route[1:-2]), *((port, y) for _, y in route[-2:])]
    start, *rest = (f"{x:.1f} {y:.1f}" for x, y in points)
    return f"M{from_x:.1f} {from_y - sizes[link.writer][1] / 2:.1f}L{start}C{' '.join(rest)}V{y + height / 2:.1f}"


def _describe(link: Link) -> str:
    score = "" if link.score is None else f", score {number(link.score)}"
    chosen = "" if link.chosen is None else f", chosen in {link.chosen:.0%} of resamples"
    return f"{link.writer} → {link.reader}{'.' * bool(link.into)}{link.into}{score}{chosen}"


def _draw_node(canvas: Canvas, node: Any, name: str, centre: Point, size: Point, is_marked: bool) -> None:
    (x, y), (width, height) = centre, size
    left, top = x - width / 2, y - height / 2
    look = {"fill": _MARKED, "stroke_width": 2} if is_marked else {"fill": _PLAIN}
    canvas.add("rect", within=node, x=left, y=top, width=width, height=height, rx=3, stroke=INK, **look)
    canvas.text(x, top + 12.5, name, within=node)
    if height > _NAME_HEIGHT:
        canvas.line(left + 1, top + _NAME_HEIGHT, left + width - 1, top + _NAME_HEIGHT, within=node, stroke=FAINT)
        for side, port in enumerate(_PORTS, -1):
            canvas.text(x + side * width / 3, top + height - 3, port, 9, within=node, fill=QUIET)


def _draw_legend(canvas: Canvas, diagram: Diagram, largest: float) -> None:
    links = diagram.links
    rest = f" Not drawn: {counted(diagram.left_out, 'more edge')}." if diagram.left_out else ""
    canvas.paragraph(f"{counted(len(links), 'edge')}, read upward.{rest}")
    canvas.paragraph("An edge enters a head at its query, key or value (q, k, v).")
    keys: list[tuple[str, float | None, float | None]] = []
    for sign, word in ((1, "positive"), (-1, "negative")):
        if any((link.score or 0) * sign > 0 for link in links):
            keys.append((f"a {word} score, at the largest size, {largest:.3g}", sign * largest, None))
    if keys:
        keys.append((f"a score of size {largest / 25:.2g}", (keys[0][1] or 0) / 25, None))
    if any(link.chosen is not None for link in links):
        keys.append((f"chosen again in under {_UNSTEADY:.0%} of resamples", None, 0))
    for text, score, chosen in keys:
        canvas.line(MARGIN, canvas.y + 10, MARGIN + 24, canvas.y + 10, **_stroke(score, chosen, largest))
        canvas.paragraph(text, left=MARGIN + 30)
    if diagram.marked:
        canvas.add("rect", x=MARGIN, y=canvas.y + 5, width=24, height=10, rx=3, fill=_MARKED, stroke=INK)
        canvas.paragraph("marked by the claim", left=MARGIN + 30)
