"""Writing the page with pytest-html.

Its own --html must be set before collection, which would leave a report after every unrelated pytest run. So its
reporter is made here, once claims are known to have run, and the session is replayed to it.
"""

from __future__ import annotations

import copy
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
import pytest_html
from pytest_html.report_data import ReportData
from pytest_html.selfcontained_report import SelfContainedReport
from pytest_html.util import _process_css, _read_template

from circuitcheck.report.sentences import VERDICT_WORDS

if TYPE_CHECKING:
    from circuitcheck.plugin.collector import Collector


class _Additions:
    """Our part of a pytest-html page: the summary, and a verdict column."""

    def __init__(self, page: str, verdicts: dict[str, str]) -> None:
        self._page, self._verdicts = page, verdicts

    def pytest_html_results_summary(self, prefix: list[str]) -> None:
        prefix.append(self._page)

    def pytest_html_results_table_header(self, cells: list[str]) -> None:
        cells.insert(1, '<th class="sortable" data-column-type="verdict">Verdict</th>')

    def pytest_html_results_table_row(self, report: pytest.TestReport, cells: list[str]) -> None:
        cells[1] = f'<td class="col-testId">{escape(report.nodeid)}</td>'  # pytest-html does not escape it.
        cells.insert(1, f'<td class="col-verdict">{VERDICT_WORDS[self._verdicts.get(report.nodeid, "error")]}</td>')


def write_html(collector: Collector, session: pytest.Session, path: Path, document: dict[str, Any], page: str) -> None:
    config, resources = collector.config, Path(pytest_html.__file__).parent / "resources"
    verdicts = {result["test"]: result["verdict"] for result in document["results"]}
    data, css = ReportData(config), _process_css(resources / "style.css", [])
    data.set_data("renderCollapsed", ["all"])
    reporter = SelfContainedReport(path, config, data, _read_template([resources]), css)
    reporter._suite_start_time = collector.started
    additions = _Additions(page, verdicts)
    config.pluginmanager.register(additions)
    try:
        reporter.pytest_sessionstart(session)
        data.title = document["run"]["title"]
        data.set_data("environment", {})  # The page has its own, without this machine's variables.
        for broken in collector.broken_files:
            reporter.pytest_collectreport(broken)
        for report in (report for report in collector.reports if report.nodeid in verdicts):
            reporter.pytest_runtest_logreport(report if hasattr(report, "circuitcheck") else _as_finished(report))
        reporter.pytest_sessionfinish(session)
    finally:
        config.pluginmanager.unregister(additions)


def _as_finished(crash: pytest.TestReport) -> pytest.TestReport:
    """pytest-html gives a test its row at teardown, which a worker that died never reaches."""
    teardown = copy.copy(crash)
    teardown.when = "teardown"
    return teardown
