"""At the end of a session: one JSON document per suite, and from it the HTML, the terminal table and the record."""

from __future__ import annotations

import json
import shlex
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from circuitcheck.errors import CircuitcheckError
from circuitcheck.plugin.cases import SUITES
from circuitcheck.plugin.html import write_html
from circuitcheck.plugin.outcomes import unmeasured
from circuitcheck.report.page import render
from circuitcheck.report.sentences import Json
from circuitcheck.report.terminal import Line, terminal_lines
from circuitcheck.stats.verdicts import holm

if TYPE_CHECKING:
    from circuitcheck.plugin.collector import Collector

SCHEMA = 1


def publish(collector: Collector, session: pytest.Session) -> tuple[list[Line], list[str]]:
    """Write the files. Returns the terminal's lines and the pages' HTML."""
    config, lines, pages = collector.config, [], []
    results, record = _results(collector), collector.record
    for suite, name in SUITES.items():
        if not (own := [result for result in results if result["suite"] == suite]):
            continue
        _adjust_for_multiplicity(own)
        run = _run(collector, suite, own)
        document = {"schema": SCHEMA, "run": run, "results": own}
        path = config.rootpath / config.getini("circuitcheck_reports") / f"{name}.html"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".json").write_text(json.dumps(document, allow_nan=False), encoding="utf-8")
        pages.append(render(document))
        write_html(collector, session, path, document, pages[-1])
        lines += terminal_lines(document, path)
        if config.getoption("record_verdicts"):
            try:
                record = record.updated(suite, own, run, whole=not run["partial"])
                record.write()
                lines.append((f"Recorded in {record.path}", {}))
            except CircuitcheckError as error:
                lines.append((str(error), {"red": True}))
                session.exitstatus = pytest.ExitCode.USAGE_ERROR
    return lines, pages


def _results(collector: Collector) -> list[Json]:
    results: dict[str, Json] = {}
    for report in collector.reports:
        if carried := getattr(report, "circuitcheck", None):
            collector.cases.setdefault(report.nodeid, carried["case"])
            if carried["result"]:
                results[report.nodeid] = carried["result"]
        elif report.nodeid in collector.cases:  # xdist's stand-in for a worker that died.
            results[report.nodeid] = unmeasured(collector.cases[report.nodeid], "error", report.longreprtext)
    # One test states a claim, and others add to it by id; it names them even when it is not selected.
    stating = {case["claim"]: case for case in reversed(collector.cases.values()) if case["statement"]}
    place = {claim: index for index, claim in enumerate(c["claim"] for c in collector.cases.values() if c["statement"])}
    ordered = [results[test] for test in collector.cases if test in results]
    for result in ordered:
        stated = stating.get(result["claim"], result)
        result.update({key: stated[key] for key in ("statement", "section", "headline", "topic")})
    return sorted(ordered, key=lambda result: place.get(result["claim"], len(place)))


def _adjust_for_multiplicity(results: list[Json]) -> None:
    family = [result for result in results if result["p"] is not None and not result["claim"].startswith("control-")]
    adjusted = dict(zip((result["test"] for result in family), holm([result["p"] for result in family]), strict=True))
    for result in results:
        result["p_holm"] = adjusted.get(result["test"])


def _run(collector: Collector, suite: str, results: list[Json]) -> Json:
    config = collector.config
    settings: Json = {}
    entries: dict[str, Json] = {}
    devices = set()
    for carried in (report.circuitcheck for report in collector.reports if hasattr(report, "circuitcheck")):
        settings |= carried["settings"]
        if "entries" in carried["settings"]:
            entries[carried["worker"]] = settings.pop("entries")
            devices.add(settings["device"])
    counts = sum(map(Counter, entries.values()), Counter[str]())
    # Home folders are nobody's business in a report that gets forwarded.
    command = shlex.join(["pytest", *map(str, config.invocation_params.args)]).replace(f"{Path.home()}/", "~/")
    return settings | {
        "suite": suite,
        "title": ("Follow-ups: " if suite == "followups" else "") + config.getini("circuitcheck_title"),
        "about": config.getini("circuitcheck_about"),
        "device": ", ".join(sorted(devices)) or None,
        "command": command,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": round(time.time() - collector.started, 1),
        "reused": counts["reused"],
        "computed": counts["computed"],
        "partial": _why_partial(collector, suite, results),
    }


def _why_partial(collector: Collector, suite: str, results: list[Json]) -> str | None:
    config = collector.config
    known = {case["case"] for case in collector.cases.values() if case["suite"] == suite}
    usual = {(config.rootpath / path).resolve() for path in [".", *config.getini("testpaths")]}
    narrowed = not any((config.invocation_params.dir / path).resolve() in usual for path in config.args)
    narrowed |= any(config.getoption(option, None) for option in ("ignore", "ignore_glob", "lf"))
    if narrowed:
        known |= collector.record.verdicts.get(suite, {}).keys()
    missing = len(known - {result["case"] for result in results})
    reasons = [
        "it was interrupted" if collector.interrupted else "",
        "a test file could not be imported" if collector.broken_files else "",
        f"{missing} of {missing + len(results)} cases did not run" if missing else "",
        "only some test files were chosen" if narrowed and not missing else "",
    ]
    return "; ".join(filter(None, reasons)) or None
