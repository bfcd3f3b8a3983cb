"""The HTML that goes at the top of the pytest-html page."""

from itertools import groupby
from typing import Any

from jinja2 import Environment, PackageLoader

from circuitcheck.evidence import sentences
from circuitcheck.evidence.sentences import Json
from circuitcheck.report import plots, summary

_MOST_TABLE_ROWS = 2000


def render(document: Json) -> str:
    environment = Environment(
        loader=PackageLoader("circuitcheck.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals.update(plots=plots, say=sentences, QUESTIONS=summary.QUESTIONS)
    claims = summary.claims_of(document)
    tested = [claim for claim in claims if not claim.is_control]
    return environment.get_template("page.html").render(
        run=document["run"],
        models=summary.models_of(document["run"]),
        warnings=summary.warnings(document),
        findings=summary.findings(document),
        topics=[(topic, list(same)) for topic, same in groupby(tested, key=lambda claim: claim.topic)],
        controls=[claim for claim in claims if claim.is_control],
        questions=summary.questions_of(tested),
        prompt_tables=_prompt_tables,
    )


def _prompt_tables(result: Json) -> list[dict[str, Any]]:
    """Values on the same prompts become columns of one table."""
    rows = [row for check in result["checks"] + result["context"] for row in [check, *check.get("inputs", [])]]
    columns: dict[tuple[str, ...], list[Json]] = {}
    for table in (row["table"] for row in rows if "table" in row):
        same = columns.setdefault(tuple(table["prompts"]), [])
        if table not in same:
            same.append(table)
    return [
        {
            "name": tables[0]["name"],
            "labels": [table["label"] for table in tables],
            "rows": list(zip(prompts[:_MOST_TABLE_ROWS], *(table["values"] for table in tables), strict=False)),
            "n": len(prompts),
        }
        for prompts, tables in columns.items()
    ]
