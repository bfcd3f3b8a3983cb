"""Writing the page with pytest-html.

Its own --html must be set before collection, which would leave a report after every unrelated pytest run. So its
reporter is made here, once claims are known to have run, and the session is replayed to it.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
import pytest_html
from pytest_html.report_data import ReportData
from pytest_html.selfcontained_report import SelfContainedReport
from pytest_html.util import _process_css, _read_template

from circuitcheck.evidence.sentences import VERDICT_WORDS, Json, describe_check

if TYPE_CHECKING:
    from circuitcheck.plugin.collector import Collector


class _Additions:
    """Our part of a pytest-html page: the summary, and a verdict column."""

    def __init__(self, page: str) -> None:
        self._page = page

    def pytest_html_results_summary(self, prefix: list[str]) -> None:
        prefix.append(self._page)

    def pytest_html_results_table_header(self, cells: list[str]) -> None:
        cells.insert(1, '<th class="sortable" data-column-type="verdict">Verdict</th>')

    def pytest_html_results_table_row(self, report: pytest.TestReport, cells: list[str]) -> None:
        cells[1] = f'<td class="col-testId">{escape(report.nodeid)}</td>'  # pytest-html does not escape it.
        cells.insert(1, f'<td class="col-verdict">{VERDICT_WORDS[getattr(report, "verdict", "error")]}</td>')


def write_html(collector: Collector, session: pytest.Session, path: Path, document: Json, page: str) -> None:
    config, resources = collector.config, Path(pytest_html.__file__).parent / "resources"
    if not all(map(config.pluginmanager.hasplugin, ("html", "metadata"))):  # Switched off, as by -p no:html.
        title = escape(document["run"]["title"])
        start = f'<!DOCTYPE html><meta charset="utf-8"><title>{title}</title><h1>{title}</h1>'
        path.write_text(start + page, encoding="utf-8")
        return
    data, css = ReportData(config), _process_css(resources / "style.css", [])
    data.set_data("renderCollapsed", ["all"])
    reporter = SelfContainedReport(path, config, data, _read_template([resources]), css)
    reporter._suite_start_time = collector.started
    additions = _Additions(page)
    config.pluginmanager.register(additions)
    try:
        reporter.pytest_sessionstart(session)
        data.title = document["run"]["title"]
        data.set_data("environment", {})  # The page has its own, without this machine's variables.
        for file in map(collector.privacy.clean, collector.broken_files):
            reporter.pytest_collectreport(pytest.CollectReport(file, "failed", "It could not be imported.", None))
        for report in _shareable(collector, document):
            reporter.pytest_runtest_logreport(report)
        reporter.pytest_sessionfinish(session)
    finally:
        config.pluginmanager.unregister(additions)


def _shareable(collector: Collector, document: Json) -> Iterator[pytest.TestReport]:
    """Each case's report, made anew from its result: tracebacks and captured output stay on the terminal."""
    deciding = {
        collector.cases[report.nodeid]["test"]: report
        for report in collector.reports
        if report.nodeid in collector.cases and getattr(report, "circuitcheck", {"result": True})["result"]
    }
    for result in document["results"]:
        original = deciding[result["test"]]
        failing = [describe_check(check) for check in result["checks"] if check["verdict"] != "pass"]
        text = "\n".join([result["message"], *failing]).strip() or None
        when: Any = original.when if hasattr(original, "circuitcheck") else "setup"
        kept = {key: vars(original)[key] for key in ("wasxfail", "extras", "duration") if key in vars(original)}
        make = partial(pytest.TestReport, result["test"], ("", None, ""), {}, verdict=result["verdict"])
        yield make(original.outcome, text, when, **kept)
        if when != "teardown":  # pytest-html gives a test its row only then.
            yield make("passed", None, "teardown")
