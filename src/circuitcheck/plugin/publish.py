"""At the end of a session: one report per suite, and from it the JSON, the HTML, the terminal table and the record."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.files import replacing
from circuitcheck.evidence.claims import ClaimCase
from circuitcheck.evidence.record import Settings, update_record
from circuitcheck.evidence.results import Report, Result, from_json, to_json
from circuitcheck.plugin.cases import SUITES
from circuitcheck.plugin.completeness import Completeness
from circuitcheck.plugin.facts import run_facts
from circuitcheck.plugin.html import EXPECTED_FAILURES, Log, shareable_log, write_html
from circuitcheck.plugin.outcomes import Outcome, unmeasured
from circuitcheck.report.page import render
from circuitcheck.report.summary import missing_cases
from circuitcheck.report.terminal import Line, terminal_lines
from circuitcheck.stats.verdicts import holm

if TYPE_CHECKING:
    from circuitcheck.plugin.collector import Collector

_RED = {"red": True}


def publish(collector: Collector, session: pytest.Session) -> tuple[list[Line], list[str]]:
    """Write the files. Returns the terminal's lines and the pages' HTML."""
    config, lines, pages = collector.config, [], []
    outcomes, recording = _outcomes(collector), config.getoption("record_verdicts")
    results = _in_order(collector.cases, {report.nodeid: each.result for report, each in outcomes if each.result})
    deciding = {each.result.test: report for report, each in outcomes if each.result}
    for suite, name in SUITES.items():
        own = [result for result in results if result.suite == suite]
        if not own and config.getoption("markexpr") != suite:
            continue
        found = Completeness.of(collector, suite, own)
        forgotten = set(found.deleted) if recording and own and not found.partial else set()
        missing = [case for case in found.missing if case not in forgotten]
        failed = bool(missing) or (bool(own) and all(result.verdict == "skipped" for result in own))
        if not own:
            lines += [(missing_cases(missing), _RED)] if missing else []
        else:
            overall = _overall([each for _, each in outcomes], own)
            facts = run_facts(collector, own, overall, found.partial, missing)
            report = Report(run=facts, results=tuple(_adjusted_for_multiplicity(own)))
            pages.append(render(report))
            lines += terminal_lines(report)
            log = shareable_log(report, deciding, collector.privacy.clean(collector.broken_files))
            writes = [partial(_write_report, config, name, report, pages[-1], log)]
            writes += [partial(_write_record, collector, suite, own, overall.settings, forgotten)] if recording else []
            for write in writes:
                try:
                    lines.append((write(), {"bold": True}))
                except CircuitcheckError as error:
                    lines.append((str(error), _RED))
                    failed = True
        if failed and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
    return lines, [*pages, EXPECTED_FAILURES] if pages else []


def _write_report(config: pytest.Config, name: str, report: Report, page: str, log: Log) -> str:
    """A partial run never takes the place of a complete one."""
    folder = Path(os.path.normpath(config.rootpath / config.getini("circuitcheck_reports")))
    whole, beside = folder / f"{name}.html", folder / f"{name}-partial.html"
    path = beside if report.run.partial and _is_complete(whole.with_suffix(".json")) else whole
    try:
        with replacing(path.with_suffix(".json")) as data, replacing(path) as html:
            data.write_text(json.dumps(to_json(report), allow_nan=False), encoding="utf-8")
            write_html(html, report.run.title, page, log)
        for stale in (beside, beside.with_suffix(".json")) if path == whole else ():
            stale.unlink(missing_ok=True)
    except OSError as error:
        raise CircuitcheckError(f"The report could not be written to {folder}: {error.strerror}") from None
    return f"Report: {path}" + (f" (the complete {whole.name} is kept)" if path == beside else "")


def _is_complete(report: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(report.read_text(encoding="utf-8"))["run"]["partial"] is None
    return False


def _write_record(
    collector: Collector, suite: str, results: list[Result], settings: Settings, forgotten: set[str]
) -> str:
    path = collector.record_path
    try:
        update_record(path, collector.privacy.clean, lambda record: record.updated(suite, results, settings, forgotten))
    except OSError as error:
        raise CircuitcheckError(f"The verdicts could not be recorded in {path}: {error.strerror or error}") from None
    return f"Recorded in {path}" + (f"; forgot {', '.join(sorted(forgotten))}" if forgotten else "")


def _outcomes(collector: Collector) -> list[tuple[pytest.TestReport, Outcome]]:
    def outcome(report: Any) -> Outcome:
        if hasattr(report, "circuitcheck"):
            return from_json(Outcome, report.circuitcheck)
        message = collector.privacy.clean(report.longreprtext)  # xdist's stand-in for a worker that died.
        return Outcome(unmeasured(collector.cases[report.nodeid], "error", message))

    return [(report, outcome(report)) for report in collector.reports if report.nodeid in collector.cases]


def _in_order(cases: dict[str, ClaimCase], results: dict[str, Result]) -> list[Result]:
    # One test states a claim, and others add to it by id; it names them even when it is not selected.
    stating = {case.claim: case for case in reversed(cases.values()) if case.statement}
    place = {claim: index for index, claim in enumerate(case.claim for case in cases.values() if case.statement)}

    def stated(result: Result) -> Result:
        by = stating.get(result.claim, result)
        return replace(result, statement=by.statement, section=by.section, headline=by.headline, topic=by.topic)

    ordered = [stated(results[test]) for test in cases if test in results]
    return sorted(ordered, key=lambda result: place.get(result.claim, len(place)))


def _adjusted_for_multiplicity(results: list[Result]) -> list[Result]:
    family = {result.test: result.p for result in results if result.p is not None and not result.is_control}
    adjusted = dict(zip(family, holm(list(family.values())), strict=True))
    return [replace(result, p_holm=adjusted.get(result.test)) for result in results]


def _overall(outcomes: list[Outcome], results: list[Result]) -> Outcome:
    overall = Outcome(settings={"precision": "float32"} if any(result.models for result in results) else {})
    for outcome in outcomes:
        overall.settings.update(outcome.settings)
        overall.entries.update(outcome.entries)
    return overall
