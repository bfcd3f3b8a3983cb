"""Where a circuit's nodes and edges go. Graphviz's dot, which the pygraphviz wheel carries, decides."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

lazy from pygraphviz import AGraph

Point = tuple[float, float]
_POINTS_PER_INCH = 72
_LANE, _ROW_GAP = 3, 18
"""Between edges that pass a row, and between rows."""
_CLEAR_BESIDE, _CLEAR_ABOVE = 5, 7
"""Kept free on each side of a node, so that an edge that passes is not taken for one of its own."""


@dataclass(frozen=True)
class Layout:
    """In pixels from the top left. The first row is at the bottom."""

    width: float
    height: float
    centres: dict[str, Point]
    routes: dict[tuple[str, str], list[Point]]
    """From just above the writer to just below the reader: a start, then three points for each cubic Bézier piece."""


def lay_out(depths: Mapping[str, int], sizes: Mapping[str, Point], weights: Mapping[tuple[str, str], int]) -> Layout:
    """One row for each depth that occurs. Edges with more weight are kept shorter and straighter."""
    # The limits bound dot's searches, which grow faster than the circuit.
    graph = AGraph(directed=True, rankdir="BT", nslimit=8, mclimit=0.5)
    graph.graph_attr.update(nodesep=_LANE / _POINTS_PER_INCH, ranksep=_ROW_GAP / _POINTS_PER_INCH)
    graph.node_attr.update(shape="box", fixedsize="true", label="")
    graph.edge_attr.update(dir="none", tailport="n", headport="s")
    # dot sees only numbers, so no name can be read as its syntax.
    number = {name: str(at) for at, name in enumerate(sorted(depths, key=lambda name: (depths[name], name)))}
    rows = sorted(set(depths.values()))
    for name, own in number.items():
        width, height = sizes[name]
        width, height = width + 2 * _CLEAR_BESIDE, height + 2 * _CLEAR_ABOVE
        graph.add_node(own, width=width / _POINTS_PER_INCH, height=height / _POINTS_PER_INCH)
    spine = [f"row{at}" for at in range(len(rows))]
    graph.add_nodes_from(spine, width=0.01, height=0.01)
    graph.add_edges_from(pairwise(spine))  # Never drawn: it keeps the rows in order.
    for at, depth in enumerate(rows):
        graph.add_subgraph([spine[at], *(number[name] for name in number if depths[name] == depth)], rank="same")
    for writer, reader in sorted(weights):
        graph.add_edge(number[writer], number[reader], weight=weights[writer, reader])
    graph.layout(prog="dot")

    _, _, width, height = map(float, graph.graph_attr["bb"].split(","))

    def point(text: str) -> Point:
        x, y = map(float, text.split(","))
        return x, height - y

    def route(writer: str, reader: str) -> list[Point]:
        return [*map(point, graph.get_edge(number[writer], number[reader]).attr["pos"].split())]

    centres = {name: point(graph.get_node(own).attr["pos"]) for name, own in number.items()}
    return Layout(width, height, centres, {pair: route(*pair) for pair in weights})
