"""Each picture, read back from its SVG."""

import re
import subprocess
import sys
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_reports import FLAT, UP, circuit, curves, judged, measured, report

import circuitcheck as cc
from circuitcheck.evidence.results import Estimate, Heatmap, IntervalChart
from circuitcheck.measures.chance import Chance
from circuitcheck.report import pictures
from circuitcheck.report.summary import claims_of


def parsed(picture):
    root = ElementTree.fromstring(picture.svg)
    assert root.tag == "{http://www.w3.org/2000/svg}svg"
    for element in root.iter():
        element.tag = element.tag.partition("}")[2]
    return root


def words(root):
    return " ".join(text.text or "" for text in root.iter("text"))


def coordinates(text):
    return [float(number) for number in re.findall(r"-?[\d.]+", text)]


def box(rect):
    x, y, width, height = (float(rect.get(name)) for name in ("x", "y", "width", "height"))
    return x, y, x + width, y + height


def scale(root, along, *ticks):
    """From values to places, by two tick labels, as a reader would."""
    places = {text.text: float(text.get(along)) for text in root.iter("text") if text.get(along)}
    (a, at_a), (b, at_b) = ((value, places[label]) for label, value in ticks)
    return lambda value: at_a + (value - a) * (at_b - at_a) / (b - a)


@settings(max_examples=12)
@given(st.integers(1, 200), st.integers(0, 99))
def test_every_edge_runs_from_its_writer_to_its_readers_port(edges, seed):
    diagram = circuit(edges, seed)
    root = parsed(pictures.of_figure(diagram))
    nodes = {node.find("text").text: node for node in root.iterfind(".//g[@data-node]")}
    boxes = {name: box(node.find("rect")) for name, node in nodes.items()}
    assert boxes.keys() == diagram.nodes.keys()
    for (a, first), (b, second) in combinations(boxes.items(), 2):
        if diagram.nodes[a] == diagram.nodes[b]:
            assert first[2] < second[0] or second[2] < first[0]
        else:
            assert first[1] > second[3] if diagram.nodes[a] < diagram.nodes[b] else second[1] > first[3]

    paths = {path.find("title").text.partition(",")[0]: path for path in root.iterfind(".//path[@data-nodes]")}
    assert len(paths) == edges
    widths = []
    for link in sorted(diagram.links, key=lambda link: abs(link.score)):
        path = paths[f"{link.writer} → {link.reader}.{link.into}".rstrip(".")]
        x, y, *_, end_x, _, end_y = coordinates(path.get("d"))
        target = next(text for text in nodes[link.reader].iter("text") if text.text == (link.into or link.reader))
        left, top, right, _ = boxes[link.writer]
        expected = ((left + right) / 2, top, float(target.get("x")), boxes[link.reader][3])
        assert (x, y, end_x, end_y) == pytest.approx(expected, abs=0.2)
        red, _, blue = bytes.fromhex(path.get("stroke")[1:])
        assert (blue > red, "stroke-dasharray" in path.attrib) == (link.score > 0, link.chosen < 0.5)
        widths.append(float(path.get("stroke-width")))
    assert widths == sorted(widths)
    assert [name for name, node in nodes.items() if node.find("rect").get("fill") != "#ffffff"] == [*diagram.marked]
    assert "Not drawn: 7 more edges" in words(root)


def test_a_layout_is_the_same_in_another_process_and_for_edges_in_another_order():
    code = "from made_reports import *; from circuitcheck.report.pictures import *; print(of_figure(circuit(120)).svg)"
    theirs = subprocess.check_output([sys.executable, "-X", "utf8", "-c", code], cwd=Path(__file__).parent)
    diagram = circuit(120)
    turned = replace(diagram, links=diagram.links[::-1], nodes=dict(reversed(diagram.nodes.items())))
    assert pictures.of_figure(turned).svg == theirs.decode().strip()


def test_a_circuit_may_have_no_scores_or_no_edges():
    diagram = circuit(5)
    bare = replace(diagram, links=tuple(replace(link, score=None, chosen=None) for link in diagram.links))
    root = parsed(pictures.of_figure(bare))
    assert (len(root.findall(".//path[@data-nodes]")), "score" in words(root)) == (5, False)
    assert "0 edges" in words(parsed(pictures.of_figure(replace(diagram, links=(), nodes={}))))


def test_a_curve_is_on_a_log_axis_and_an_unbounded_band_reaches_the_frame():
    root = parsed(pictures.of_figure(curves()))
    across = scale(root, "x", ("10", 1), ("10,000", 4))
    zero, one = (coordinates(path.get("d"))[1] for path in root.findall("path[@stroke-dasharray]"))
    middle = np.reshape(coordinates(root.find(".//polyline").get("points")), (4, 2))
    assert middle[:, 0] == pytest.approx([across(power) for power in (1, 2, 3, 4)], abs=0.2)
    assert (middle[:, 1] - zero) / (one - zero) == pytest.approx([0.1, 0.5, 0.9, 1], abs=0.002)
    lows, highs = ((np.reshape(coordinates(root.find(".//polygon").get("points")), (2, 4, 2)) - zero) / (one - zero))[
        ..., 1
    ]
    assert [lows[0], lows[2], highs[0], highs[2]] == pytest.approx([0, 0.8, 1.05, 0.7], abs=0.002)
    assert (lows[1] < -0.05, highs[1] > 1.1) == (True, True)


def test_the_main_claim_shows_each_interval_where_its_axis_says():
    results = [judged("inconclusive", headline=True), judged("pass", question="generalises")]
    root = parsed(pictures.of_main_claim(claims_of(report(*results, judged("refuted", question="robust")))[0]))
    place = scale(root, "x", ("0", 0), ("1", 1))
    drawn = [coordinates(path.get("d"))[::2] for path in root.findall("path[@class='interval']")]
    assert np.array(drawn) == pytest.approx(np.array([[place(r.low), place(r.high)] for r in results]), abs=0.3)
    assert re.search("original prompts.*: inconclusive.*fresh prompts.*: pass", words(root))


@pytest.mark.parametrize(("method", "is_right_shaded"), [("above", True), ("not_above", False)])
def test_green_is_where_the_value_should_be_even_in_a_negative_control(method, is_right_shaded):
    (check,) = getattr(cc.Evidence(is_control=True), method)(FLAT).checks
    root = parsed(*pictures.of_estimate(check))
    left, _, right, _ = box(root.find("rect[@class='claimed']"))
    bar = coordinates(root.find("path[@stroke-dasharray]").get("d"))[0]
    assert (left if is_right_shaded else right) == pytest.approx(bar, abs=0.1)


def test_a_count_against_random_circuits_speaks_of_neither_drops_nor_heads():
    finding = cc.Evidence().beats_chance(Chance(12, np.arange(60.0) % 9, "circuits", "shared edges"))
    root = parsed(*pictures.of_estimate(*finding.checks))
    place, said = scale(root, "x", ("0", 0), ("10", 10)), words(root) + repr(finding)
    bars = [((box(bar)[0] + box(bar)[2]) / 2, int(bar[0].text.split()[0])) for bar in root.find("g[@class='null']")]
    assert np.array(bars) == pytest.approx(np.array([(place(at), 7 if at < 6 else 6) for at in range(9)]), abs=0.3)
    assert "shared edges: 12; 0 of 60 random circuits did at least as much" in said
    assert not re.search(r"drop|head|∞|interval", said)


def test_a_heatmap_prints_its_values_and_says_what_white_is():
    root = parsed(
        pictures.of_figure(Heatmap(title="t", values=[[-0.131, -0.4]], rows=["r"], columns=["a", "b"], centre=-0.131))
    )
    assert root.find("g[@class='cells']/rect").get("fill") == "#ffffff"
    assert re.search(r"−\.13 −\.40 .*White is −0\.131", words(root))


def test_the_first_token_does_not_wash_out_an_attention_map():
    tokens, pattern = ["<s>", "a", "b"], [[1, 0, 0], [0.95, 0.05, 0], [0.9, 0.02, 0.08]]

    def darkness_of_last_cell(rows):
        cells = parsed(pictures.of_figure(cc.heatmap("t", pattern, rows, tokens))).find("g[@class='cells']")
        return 255 - bytes.fromhex(cells[-1].get("fill")[1:])[0]

    assert darkness_of_last_cell(tokens) > 10 * darkness_of_last_cell(["x", "y", "z"])


@given(st.text(), st.lists(st.none() | st.floats(-1e30, 1e30), min_size=3, max_size=3))
def test_any_text_and_any_numbers_give_a_well_formed_picture(text, numbers):
    row = Estimate(label=text, unit=text, n=1, **dict(zip(("low", "estimate", "high"), numbers, strict=True)))
    picture = pictures.of_figure(IntervalChart(title=text, rows=(row,)))
    root = parsed(picture)
    assert len(root.find("title").text or "") == len(text)
    assert all(0 <= float(dot.get("cx")) <= picture.width for dot in root.iter("circle"))


def test_estimates_in_different_units_do_not_share_an_axis():
    chart = cc.interval_chart("t", {"a": measured(UP), "b": measured(UP / 100, unit="probability")})
    assert re.search(r"a .* logits .*b .* probability", words(parsed(pictures.of_figure(chart))))


def test_a_server_that_cannot_load_graphviz_loses_only_the_diagram(project):
    (project.path / "pygraphviz.py").write_text("raise ImportError('libXrender.so.1: cannot open /opt/secret')")
    diagram = "circuit_diagram('Two edges', Circuit('input->L0MLP L0MLP->logits'))"
    project.claims(up=f"evidence.figure({diagram}); assert evidence.above(UP)")
    assert project.run(separately=True).ret == 0
    assert project.verdicts() == {"up": "pass"}
    page = (project.path / "reports/replication.html").read_text()
    assert "libxrender1" in page
    assert "secret" not in page
