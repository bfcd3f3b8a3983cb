"""From a claim's test to its result, and from its verdict to pytest's outcome."""

from typing import Any

import pytest

from circuitcheck.errors import CircuitcheckError
from circuitcheck.record import Record
from circuitcheck.report.sentences import Json, describe_check
from circuitcheck.stats.samples import RESAMPLES, SEED


def unmeasured(case: Json, verdict: str, message: str) -> Json:
    empty: Json = {key: [] for key in ("checks", "context", "notes", "figures", "sets")}
    return (
        case | empty | dict.fromkeys(("estimate", "low", "high", "n", "p")) | {"verdict": verdict, "message": message}
    )


def settings_of(item: pytest.Item) -> Json:
    model: Any = getattr(item, "funcargs", {}).get("model")
    described = model.describe() | {"entries": dict(model.store.counts)} if hasattr(model, "describe") else {}
    return described | {"seed": SEED, "resamples": RESAMPLES}


def conclude(item: pytest.Item, case: Json, call: pytest.CallInfo[None], report: pytest.TestReport) -> Json | None:
    """The result that this phase of the test settles, if any. Sets the report's outcome to match."""
    error = call.excinfo.value if call.excinfo else None
    evidence = getattr(item, "funcargs", {}).get("evidence") if call.when == "call" else None
    if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
        return unmeasured(case, "skipped", error.msg or "skipped")
    if isinstance(error, CircuitcheckError):
        return unmeasured(case, "error", _fail(report, str(error)))
    if error and not (isinstance(error, AssertionError) and evidence and evidence.last_was_false):
        return unmeasured(case, "error", f"{type(error).__name__}: {error}")
    if call.when != "call":
        return None
    if not (evidence and evidence.checks):
        advice = "This claim recorded no evidence; use evidence.above, .below, .within or another comparison."
        return unmeasured(case, "error", _fail(report, advice))

    result = case | evidence.summary() | {"message": ""}
    result["prompts"] = " and ".join(dict.fromkeys(facts["name"] for facts in result["sets"])) or case["prompts"]
    if result["verdict"] != "pass":
        failing = [describe_check(check) for check in result["checks"] if check["verdict"] != "pass"]
        _fail(report, "\n".join([f"{case['claim']} is {result['verdict']}.", *failing]))
    return result


def apply_record(
    config: pytest.Config, record: Record, result: Json, settings: Json, report: pytest.TestReport
) -> None:
    """A recorded failure is a strict xfail: any other verdict, better or worse, fails."""
    verdict = result["verdict"]
    if not result["checks"] or config.getoption("runxfail", False):
        return
    recording = config.getoption("record_verdicts") and record.applies_to(settings)
    expected = verdict if recording else record.expected(result["suite"], result["case"], settings)
    if expected not in (None, verdict):
        changed = f"The verdict changed from {expected}, as in {record.path.name}, to {verdict}."
        result["message"] = changed
        _fail(report, f"{changed} If that is right, run with --record-verdicts.\n{report.longreprtext}".strip())
    elif expected in ("refuted", "inconclusive"):
        report.outcome = "skipped"
        report.wasxfail = f"{verdict}, as recorded"


def _fail(report: pytest.TestReport, message: str) -> str:
    report.outcome, report.longrepr = "failed", message
    vars(report).pop("wasxfail", None)
    return message
