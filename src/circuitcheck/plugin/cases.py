"""What a test's markers say about its claim."""

import sys
from collections import defaultdict
from typing import Any

import pytest

from circuitcheck.evidence.claims import ClaimCase

QUESTIONS = ("reproduces", "supported", "generalises", "robust")
SUITES = {"claims": "replication", "followups": "followups"}
"""Each marker, and the name of its report."""
USAGE = '@pytest.mark.claim("id", "statement", section=..., question=...)'


def describe_case(item: pytest.Item) -> ClaimCase | None:
    """None if the test is no claim of ours."""
    marker = item.get_closest_marker("claim")
    # Other projects have a marker of this name too. Ours come with evidence, or at least with the library.
    if marker is None or not ("evidence" in getattr(item, "fixturenames", ()) or "circuitcheck.api" in sys.modules):
        return None
    try:
        claim = _claim(*marker.args, **marker.kwargs)
        if asked := item.get_closest_marker("question"):
            claim |= _question(*asked.args, **asked.kwargs)
    except TypeError:
        return None  # If it asks for our evidence, that fixture says what is wrong.
    callspec, module = getattr(item, "callspec", None), getattr(item, "module", None)
    return ClaimCase(
        **claim,
        suite="followups" if item.get_closest_marker("followups") else "claims",
        case=f"{claim['claim']} {claim['question']} {item.nodeid.partition('::')[2]}",
        test=item.nodeid,
        topic=((module and module.__doc__) or "").strip().partition("\n")[0].rstrip("."),
        prompts=callspec.id if callspec else "",
    )


def conflicts(cases: dict[str, ClaimCase]) -> dict[str, str]:
    """Why some tests cannot be told apart or placed, by test id."""
    tests, statements = defaultdict(list), defaultdict[str, dict[str, str]](dict)
    for case in cases.values():
        tests[case.suite, case.case].append(case.test)
        if case.statement:
            statements[case.claim].setdefault(case.statement, case.test)
    found = {}
    for test, case in cases.items():
        if case.question not in QUESTIONS:
            found[test] = f"unknown question {case.question!r}; expected one of {', '.join(QUESTIONS)}"
        elif len(same := tests[case.suite, case.case]) > 1:
            found[test] = f"{' and '.join(same)} have one name and the claim id {case.claim!r}; rename one"
        elif len(stated := statements[case.claim]) > 1:
            both = " and ".join(f"{text!r} in {where}" for text, where in stated.items())
            found[test] = f"the claim id {case.claim!r} has several statements, {both}; give each its own id"
    return found


def _claim(
    id: str, /, statement: str = "", section: object = None, question: str = "supported", headline: bool = False
) -> dict[str, Any]:
    if not (id and isinstance(id, str) and isinstance(statement, str)):
        raise TypeError
    cited = None if section is None else str(section)
    return {"claim": id, "statement": statement, "section": cited, "headline": bool(headline), **_question(question)}


def _question(name: str, /, aside: str = "") -> dict[str, Any]:
    return {"question": str(name), "aside": str(aside or "")}
