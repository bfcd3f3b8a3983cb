"""The verdict table that ends the terminal output."""

from circuitcheck.evidence.results import Report
from circuitcheck.evidence.sentences import VERDICT_WORDS
from circuitcheck.report.summary import Claim, claims_of, findings, questions_of, warnings

Line = tuple[str, dict[str, bool]]
"""Text, and pytest's markup for it."""


def terminal_lines(report: Report) -> list[Line]:
    claims = claims_of(report)
    questions = questions_of(claims)
    table = [["claim", *questions]]
    table += [[claim.id, *(_cell(claim, question) for question in questions)] for claim in claims]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    header, *rows = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in table)
    return [
        ("", {}),
        (header, {"bold": True}),
        *((line, {}) for line in [*rows, "", *findings(report)]),
        *((warning, {"yellow": True}) for warning in warnings(report)),
    ]


def _cell(claim: Claim, question: str) -> str:
    words = VERDICT_WORDS.get(claim.verdict(question) or "", "-")
    return f"{words} (in part)" if words == "PASS" and claim.qualifier(question) else words
