"""At the end of a session: one JSON document per suite, and from it the HTML, the terminal table and the record."""

from __future__ import annotations

import json
import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.files import replacing
from circuitcheck.core.versions import versions
from circuitcheck.evidence.record import update_record
from circuitcheck.evidence.sentences import Json
from circuitcheck.plugin.cases import SUITES
from circuitcheck.plugin.completeness import Completeness
from circuitcheck.plugin.html import write_html
from circuitcheck.plugin.outcomes import unmeasured
from circuitcheck.report.page import render
from circuitcheck.report.summary import missing_cases
from circuitcheck.report.terminal import Line, terminal_lines
from circuitcheck.stats.verdicts import holm

if TYPE_CHECKING:
    from circuitcheck.plugin.collector import Collector

SCHEMA = 1
_RED = {"red": True}


def publish(collector: Collector, session: pytest.Session) -> tuple[list[Line], list[str]]:
    """Write the files. Returns the terminal's lines and the pages' HTML."""
    config, lines, pages = collector.config, [], []
    results, recording = _results(collector), config.getoption("record_verdicts")
    for suite, name in SUITES.items():
        own = [result for result in results if result["suite"] == suite]
        if not own and config.getoption("markexpr") != suite:
            continue
        found = Completeness.of(collector, suite, own)
        forgotten = set(found.deleted) if recording and own and not found.partial else set()
        missing = [case for case in found.missing if case not in forgotten]
        failed = bool(missing) or (bool(own) and all(result["verdict"] == "skipped" for result in own))
        if not own:
            lines += [(missing_cases(missing), _RED)] if missing else []
        else:
            _adjust_for_multiplicity(own)
            settings = _settings(collector, own)
            run = _run(collector, suite, own, settings) | {"partial": found.partial, "missing": missing}
            document = {"schema": SCHEMA, "run": collector.privacy.clean(run), "results": own}
            pages.append(render(document))
            lines += terminal_lines(document)
            writes = [partial(_write_report, collector, session, name, document, pages[-1])]
            writes += [partial(_write_record, collector, suite, own, settings, forgotten)] if recording else []
            for write in writes:
                try:
                    lines.append((write(), {"bold": True}))
                except CircuitcheckError as error:
                    lines.append((str(error), _RED))
                    failed = True
        if failed and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
    return lines, pages


def _write_report(collector: Collector, session: pytest.Session, name: str, document: Json, page: str) -> str:
    """A partial run never takes the place of a complete one."""
    folder = collector.config.rootpath / collector.config.getini("circuitcheck_reports")
    whole, beside = folder / f"{name}.html", folder / f"{name}-partial.html"
    path = beside if document["run"]["partial"] and _is_complete(whole.with_suffix(".json")) else whole
    try:
        with replacing(path.with_suffix(".json")) as data, replacing(path) as html:
            data.write_text(json.dumps(document, allow_nan=False), encoding="utf-8")
            write_html(collector, session, html, document, page)
        for stale in (beside, beside.with_suffix(".json")) if path == whole else ():
            stale.unlink(missing_ok=True)
    except OSError as error:
        raise CircuitcheckError(f"The report could not be written to {folder}: {error.strerror}") from None
    return f"Report: {path}" + (f" (the complete {whole.name} is kept)" if path == beside else "")


def _is_complete(report: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(report.read_text(encoding="utf-8"))["run"]["partial"] is None
    return False


def _write_record(collector: Collector, suite: str, results: list[Json], settings: Json, forgotten: set[str]) -> str:
    path = collector.record_path
    try:
        update_record(path, collector.privacy.clean, lambda record: record.updated(suite, results, settings, forgotten))
    except OSError as error:
        raise CircuitcheckError(f"The verdicts could not be recorded in {path}: {error.strerror or error}") from None
    return f"Recorded in {path}" + (f"; forgot {', '.join(sorted(forgotten))}" if forgotten else "")


def _results(collector: Collector) -> list[Json]:
    results: dict[str, Json] = {}
    for report in (report for report in collector.reports if report.nodeid in collector.cases):
        if not hasattr(report, "circuitcheck"):  # xdist's stand-in for a worker that died.
            message = collector.privacy.clean(report.longreprtext)
            results[report.nodeid] = unmeasured(collector.cases[report.nodeid], "error", message)
        elif report.circuitcheck["result"]:
            results[report.nodeid] = report.circuitcheck["result"]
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


def _settings(collector: Collector, results: list[Json]) -> Json:
    settings: Json = {"precision": "float32"} if any(result["models"] for result in results) else {}
    entries: dict[str, Json] = {}
    for report in (report for report in collector.reports if hasattr(report, "circuitcheck")):
        settings |= report.circuitcheck["settings"]
        entries |= settings.pop("entries", {})
    counts = sum(map(Counter, entries.values()), Counter[str]())
    return settings | {"reused": counts["reused"], "computed": counts["computed"]}


def _run(collector: Collector, suite: str, results: list[Json], settings: Json) -> Json:
    config, stamps = collector.config, [stamp for result in results for stamp in result["models"]]
    models = list({(stamp["model"], stamp["weights"], stamp["precision"]): stamp for stamp in stamps}.values())
    only_model = models[0] if len(models) == 1 else dict.fromkeys(("model", "revision", "weights", "precision"))
    return only_model | {
        **{key: settings.get(key) for key in ("seed", "resamples", "reused", "computed")},
        "suite": suite,
        "title": ("Follow-ups: " if suite == "followups" else "") + config.getini("circuitcheck_title"),
        "about": config.getini("circuitcheck_about"),
        "models": models,
        "device": ", ".join(sorted({stamp["device"] for stamp in stamps})) or None,
        "versions": versions(),
        "command": collector.privacy.command,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": round(time.time() - collector.started, 1),
    }
