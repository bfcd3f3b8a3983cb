"""Follows one pytest session. Results travel on test reports as plain data, so xdist workers need nothing more."""

import time
from collections.abc import Generator
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.evidence.claims import ClaimCase
from circuitcheck.plugin.cases import SUITES, conflicts, describe_case
lazy from circuitcheck.evidence.record import Record
lazy from circuitcheck.evidence.results import to_json
lazy from circuitcheck.plugin import outcomes
lazy from circuitcheck.plugin.privacy import Privacy
lazy from circuitcheck.plugin.publish import publish

_PHASES = ("setup", "call", "teardown")
"""xdist gives another to the report that stands in for a worker that died."""


class Collector:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.started = time.time()
        self.cases: dict[str, ClaimCase] = {}
        """Every claim collected, selected or not, by test id."""
        self.knows_all_cases = False
        self.reports: list[Any] = []
        self.broken_files: list[str] = []
        self.skipped_files: list[str] = []
        self.interrupted = False
        self._conflicts: dict[str, str] = {}
        self._subtest_errors: list[BaseException] = []
        self._in_test = self._has_sent_cases = False
        self.terminal: list[tuple[str, dict[str, bool]]] = []
        self._pages: list[str] = []

    @cached_property
    def privacy(self) -> Privacy:
        return Privacy(self.config)

    @property
    def record_path(self) -> Path:
        return self.config.rootpath / self.config.getini("circuitcheck_record")

    @cached_property
    def record(self) -> Record:
        try:
            return Record.read(self.record_path, self.privacy.clean)
        except CircuitcheckError as error:
            if self.cases:
                raise pytest.UsageError(str(error)) from None
            return Record(self.record_path)  # With no claim in sight, the file is some other tool's.

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if case := describe_case(item):
            self.cases[item.nodeid] = self.privacy.cleaned(case)
            item.add_marker(case.suite)
        elif item.get_closest_marker("claim") and "evidence" in getattr(item, "fixturenames", ()):
            item.add_marker("claims")  # So that a mistyped marker is reported, not deselected.

    def pytest_collection_finish(self) -> None:
        self.knows_all_cases, self._conflicts = True, conflicts(self.cases)
        if self.cases:
            _ = self.record  # A damaged record stops the run before any work is done.

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            (self.broken_files if report.failed else self.skipped_files).append(report.nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._subtest_errors = []
        if problem := self._conflicts.get(item.nodeid):
            raise CircuitcheckError(problem)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        self._in_test = True
        try:
            return (yield)
        finally:
            self._in_test = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not (case := self.cases.get(item.nodeid)):
            return report
        if outcomes.is_foreign(item):
            del self.cases[item.nodeid]
        elif self._in_test:  # A report made while the test still runs is a subtest's.
            self._subtest_errors += outcomes.conclude_subtest(item, call, report)
        else:
            outcome = self.privacy.cleaned(outcomes.outcome_of(item, case, call, report, self._subtest_errors))
            outcome = outcomes.with_record(self.config, self.record, outcome, report)
            vars(report)["circuitcheck"] = to_json(outcome) | self._for_controller()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        carried = getattr(report, "circuitcheck", None)
        if not hasattr(self.config, "workerinput") and (carried or (report.failed and report.when not in _PHASES)):
            self.reports.append(report)
            self._learn_cases(carried or {})

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._learn_cases(getattr(node, "workeroutput", {}).get("circuitcheck", {}))

    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = self.config
        if hasattr(config, "workeroutput"):
            config.workeroutput["circuitcheck"] = self._for_controller()
        elif any(report.nodeid in self.cases for report in self.reports) or (
            config.getoption("markexpr") in SUITES and self.record_path.exists() and not config.getoption("collectonly")
        ):
            self.terminal, self._pages = publish(self, session)

    @pytest.hookimpl(optionalhook=True)
    def pytest_html_results_summary(self, prefix: list[str]) -> None:
        """A report asked for with --html is written after ours, and gets the same pages."""
        prefix.extend(self._pages)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        yield
        for line, markup in self.terminal:
            terminalreporter.write_line(line, **markup)

    def _for_controller(self) -> dict[str, Any]:
        """A worker sends all its cases with its first report, since it may not live to the end."""
        if not hasattr(self.config, "workerinput") or self._has_sent_cases or not self.knows_all_cases:
            return {}
        self._has_sent_cases = True
        return {"cases": {test: vars(case) for test, case in self.cases.items()}}

    def _learn_cases(self, sent: dict[str, Any]) -> None:
        if "cases" in sent:
            self.cases = {test: ClaimCase(**case) for test, case in sent["cases"].items()}
            self.knows_all_cases = True
