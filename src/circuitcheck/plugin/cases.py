"""What a test's markers say about its claim."""

from typing import Any

import pytest

QUESTIONS = ("reproduces", "supported", "generalises", "robust")
SUITES = {"claims": "replication", "followups": "followups"}
"""Each marker, and the name of its report."""


def describe_case(item: pytest.Item) -> dict[str, Any] | None:
    """The fields of a result that are known before the test runs, or None if the test is no claim."""
    marker = item.get_closest_marker("claim")
    # A bare marker with no evidence is some other project's.
    if marker is None or not (marker.args or "evidence" in getattr(item, "fixturenames", ())):
        return None
    try:
        claim = _claim(*marker.args, **marker.kwargs)
    except TypeError:
        raise pytest.UsageError(
            f'{item.nodeid}: expected claim("id", "statement", section=..., question=...)'
        ) from None
    if asked := item.get_closest_marker("question"):
        claim["question"] = "".join(asked.args)
    if claim["question"] not in QUESTIONS:
        raise pytest.UsageError(f"{item.nodeid}: unknown question {claim['question']!r}; expected one of {QUESTIONS}")
    callspec, module = getattr(item, "callspec", None), getattr(item, "module", None)
    return claim | {
        "suite": "followups" if item.get_closest_marker("followups") else "claims",
        "case": f"{claim['claim']} {claim['question']} {item.nodeid.partition('::')[2]}",
        "test": item.nodeid,
        "topic": ((module and module.__doc__) or "").strip().partition("\n")[0].rstrip("."),
        "prompts": callspec.id if callspec else "",
    }


def _claim(
    id: str, /, statement: str = "", section: object = None, question: str = "supported", headline: bool = False
) -> dict[str, Any]:
    if not (id and isinstance(id, str) and isinstance(statement, str)):
        raise TypeError
    cited = None if section is None else str(section)
    return {"claim": id, "statement": statement, "section": cited, "question": question, "headline": bool(headline)}
