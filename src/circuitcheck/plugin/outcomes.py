"""From a claim's test to its result, and from its verdict to pytest's outcome."""

import os
from dataclasses import asdict
from typing import Any

import pytest

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.evidence.evidence import Evidence
from circuitcheck.evidence.record import Record
from circuitcheck.evidence.sentences import Json, describe_check, listed
from circuitcheck.stats.samples import RESAMPLES, SEED


def unmeasured(case: Json, verdict: str, message: str) -> Json:
    empty: Json = {key: [] for key in ("checks", "context", "notes", "figures", "sets", "models", "methods")}
    unknown = dict.fromkeys(("estimate", "low", "high", "n", "p", "prompts_checksum", "record"))
    return case | empty | unknown | {"verdict": verdict, "message": message}


def is_foreign(item: pytest.Item) -> bool:
    """Whether its `evidence` is some other project's fixture."""
    return not isinstance(_fixtures(item).get("evidence", Evidence()), Evidence)


def settings_of(item: pytest.Item) -> Json:
    """What binds the record as a whole: the run's usual model, if the test has it, and the run's options."""
    settings: Json = {"seed": SEED, "resamples": RESAMPLES}
    if precision := item.config.getoption("circuitcheck_precision", None):
        settings["precision"] = precision
    models = _models(item)
    if "model" in models and "model" not in getattr(getattr(item, "callspec", None), "params", {}):
        settings |= asdict(models["model"].stamp)
    stores = {f"{os.getpid()} {id(model.store.counts)}": dict(model.store.counts) for model in models.values()}
    return settings | {"entries": stores}


def conclude_subtest(item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> list[BaseException]:
    """What went wrong in it, if anything. A finding that fails there is left to the claim's own verdict."""
    error, evidence = call.excinfo and call.excinfo.value, _fixtures(item).get("evidence")
    if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
        if evidence:
            evidence.note(f"A subtest was skipped: {error.msg}")
    elif evidence and _is_finding(error, evidence):
        report.outcome, report.longrepr, evidence.last_was_false = "passed", None, False
    elif error:
        return [error]
    return []


def conclude(
    item: pytest.Item, case: Json, call: pytest.CallInfo[None], report: pytest.TestReport, earlier: list[BaseException]
) -> Json | None:
    """The result that this phase of the test settles, if any. Sets the report's outcome to match."""
    error = call.excinfo.value if call.excinfo else None
    evidence = _fixtures(item).get("evidence") if call.when == "call" else None
    if earlier and call.when == "call":
        return unmeasured(case, "error", _fail(report, f"In a subtest, {type(earlier[0]).__name__}: {earlier[0]}"))
    if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
        return unmeasured(case, "skipped", error.msg or "skipped")
    if isinstance(error, CircuitcheckError):
        return unmeasured(case, "error", _fail(report, str(error)))
    if error and not (evidence and _is_finding(error, evidence)):
        return unmeasured(case, "error", f"{type(error).__name__}: {error}")
    if call.when != "call":
        return None
    if not (evidence and evidence.checks):
        advice = "This claim recorded no evidence; use evidence.above, .below, .within or another comparison."
        return unmeasured(case, "error", _fail(report, advice))

    result = case | evidence.summary() | {"message": "", "record": None}
    result["prompts"] = " and ".join(dict.fromkeys(facts["name"] for facts in result["sets"])) or case["prompts"]
    result["models"] = result["models"] or [asdict(model.stamp) for model in _models(item).values()]
    if result["verdict"] != "pass":
        failing = [describe_check(check) for check in result["checks"] if check["verdict"] != "pass"]
        _fail(report, "\n".join([f"{case['claim']} is {result['verdict']}.", *failing, *result["methods"]]))
    return result


def apply_record(
    config: pytest.Config, record: Record, result: Json, settings: Json, report: pytest.TestReport
) -> None:
    """A recorded failure is a strict xfail: any other verdict, better or worse, fails."""
    if not result["checks"] or config.getoption("runxfail", False):
        return
    verdict, expected = result["verdict"], record.verdict_of(result)
    other, changes = record.other_settings(settings), record.changes(result)
    if config.getoption("record_verdicts") and not other:
        expected = verdict
    elif expected and (other or "models" in changes):
        result["record"] = f"The record is set aside, as this run has other {listed(other) or 'models or precision'}"
        expected = None
    elif expected and changes:
        result["record"] = f"The {listed(changes)} changed since the verdict was recorded"

    if expected not in (None, verdict):
        changed = f"The verdict changed from {expected}, as in {record.path.name}, to {verdict}."
        result["message"] = changed
        _fail(report, f"{changed} If that is right, run with --record-verdicts.\n{report.longreprtext}".strip())
    elif expected in ("refuted", "inconclusive"):
        report.outcome = "skipped"
        report.wasxfail = f"{verdict}, as recorded"


def _is_finding(error: object, evidence: Evidence) -> bool:
    return isinstance(error, AssertionError) and evidence.last_was_false


def _fixtures(item: pytest.Item) -> dict[str, Any]:
    return getattr(item, "funcargs", None) or {}


def _models(item: pytest.Item) -> dict[str, Any]:
    return {name: value for name, value in _fixtures(item).items() if hasattr(type(value), "stamp")}


def _fail(report: pytest.TestReport, message: str) -> str:
    report.outcome, report.longrepr = "failed", message
    vars(report).pop("wasxfail", None)
    return message
