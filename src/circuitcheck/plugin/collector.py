"""Follows one pytest session. Results travel on test reports as plain data, so xdist workers need nothing more."""

from __future__ import annotations

import time
from collections.abc import Generator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from circuitcheck.errors import CircuitcheckError
from circuitcheck.plugin.cases import describe_case

if TYPE_CHECKING:
    from circuitcheck.record import Record

Json = dict[str, Any]


class Collector:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.started = time.time()
        self.cases: dict[str, Json] = {}
        """Every claim collected, selected or not, by test id."""
        self.reports: list[Any] = []
        self.broken_files: list[pytest.CollectReport] = []
        self.interrupted = False
        self._terminal: list[tuple[str, dict[str, bool]]] = []
        self._pages: list[str] = []

    @cached_property
    def record(self) -> Record:
        from circuitcheck.record import Record

        try:
            return Record.read(self.config.rootpath / self.config.getini("circuitcheck_record"))
        except CircuitcheckError as error:
            raise pytest.UsageError(str(error)) from None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if case := describe_case(item):
            self.cases[item.nodeid] = case
            item.add_marker(case["suite"])

    def pytest_collection_finish(self) -> None:
        if self.cases:
            _ = self.record  # A damaged record stops the run before any work is done.

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.broken_files.append(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if case := self.cases.get(item.nodeid):
            from circuitcheck.plugin.outcomes import apply_record, conclude, settings_of

            result, settings = conclude(item, case, call, report), settings_of(item) if call.when == "call" else {}
            if result:
                apply_record(self.config, self.record, result, settings, report)
            worker = getattr(self.config, "workerinput", {}).get("workerid", "")
            vars(report)["circuitcheck"] = {"case": case, "result": result, "settings": settings, "worker": worker}
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(self.config, "workerinput") and (hasattr(report, "circuitcheck") or report.failed):
            self.reports.append(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.cases |= getattr(node, "workeroutput", {}).get("circuitcheck", {})

    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["circuitcheck"] = self.cases
        elif any(hasattr(report, "circuitcheck") or report.nodeid in self.cases for report in self.reports):
            from circuitcheck.plugin.publish import publish

            self._terminal, self._pages = publish(self, session)

    @pytest.hookimpl(optionalhook=True)
    def pytest_html_results_summary(self, prefix: list[str]) -> None:
        """A report asked for with --html is written after ours, and gets the same pages."""
        prefix.extend(self._pages)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        yield
        for line, markup in self._terminal:
            terminalreporter.write_line(line, **markup)
