"""What a report says of its run as a whole."""

import time
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from circuitcheck.core.versions import versions
from circuitcheck.evidence.results import Result, RunFacts
from circuitcheck.plugin.cases import SUITES
from circuitcheck.plugin.outcomes import Outcome
from circuitcheck.plugin.rerun import setup_steps
from circuitcheck.stats.samples import RESAMPLES, SEED

if TYPE_CHECKING:
    from circuitcheck.plugin.collector import Collector


def run_facts(
    collector: Collector, results: list[Result], overall: Outcome, partial: str | None, missing: list[str]
) -> RunFacts:
    config, stamps = collector.config, [stamp for result in results for stamp in result.models]
    models = tuple({(stamp.model, stamp.weights, stamp.precision): stamp for stamp in stamps}.values())
    counts = sum(map(Counter, overall.entries.values()), Counter[str]())
    commit, setup = setup_steps(config, {result.test.partition("::")[0] for result in results})
    facts = RunFacts(
        suite=results[0].suite,
        title=("Follow-ups: " if results[0].suite == "followups" else "") + config.getini("circuitcheck_title"),
        about=config.getini("circuitcheck_about"),
        models=models,
        device=", ".join(sorted({stamp.device for stamp in stamps})) or None,
        versions=versions(),
        seed=SEED,
        resamples=RESAMPLES,
        reused=counts["reused"],
        computed=counts["computed"],
        command=collector.privacy.command,
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        seconds=round(time.time() - collector.started, 1),
        partial=partial,
        missing=tuple(missing),
        # A conclusion is about the study's own model.
        conclusion="" if config.getoption("circuitcheck_model", None) else config.getini("circuitcheck_conclusion"),
        glossary=_glossary(config.getini("circuitcheck_glossary")),
        other_reports=_other_reports(collector, results[0].suite),
        commit=commit,
        setup=setup,
    )
    if len(models) == 1:
        (only,) = models
        facts = replace(facts, model=only.model, revision=only.revision, weights=only.weights, precision=only.precision)
    return collector.privacy.cleaned(facts)


def _glossary(setting: str) -> dict[str, str]:
    """A line with no term of its own goes on from the one before."""
    meanings: dict[str, str] = {}
    for line in filter(None, map(str.strip, setting.splitlines())):
        term, colon, meaning = line.partition(": ")
        if colon or not meanings:
            meanings[term] = meaning
        else:
            meanings[next(reversed(meanings))] += f" {line}"
    return meanings


def _other_reports(collector: Collector, own: str) -> dict[str, str]:
    """Whether or not they have been written yet: one of any two pages is written first."""
    known = {case.suite for case in collector.cases.values()} | collector.record.verdicts.keys()
    return {suite: f"{name}.html" for suite, name in SUITES.items() if suite != own and suite in known}
