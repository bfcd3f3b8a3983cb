"""Whether a run covered its whole suite, and whether any recorded claim has gone."""

import glob
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

lazy from circuitcheck.evidence.results import Result

if TYPE_CHECKING:
    from circuitcheck.plugin.collector import Collector


@dataclass(frozen=True)
class Completeness:
    partial: str | None
    """Why the run is not the whole suite."""
    missing: list[str]
    """Recorded cases that were looked for and not found."""
    deleted: list[str]
    """Those of them that are surely gone, rather than in a file that skipped itself."""

    @classmethod
    def of(cls, collector: Collector, suite: str, results: list[Result]) -> Completeness:
        known = {case.case for case in collector.cases.values() if case.suite == suite}
        absent = sorted(collector.record.verdicts.get(suite, {}).keys() - known)
        narrowed = _is_narrowed(collector.config)
        unseen = narrowed or collector.interrupted or collector.broken_files or not collector.knows_all_cases
        missing, skipped = [] if unseen else absent, collector.skipped_files
        deleted = [
            case for case in missing if not skipped or collector.record.file_of(suite, case) not in {None, *skipped}
        ]

        unrun = len(known - {result.case for result in results}) + len(absent) - len(deleted)
        reasons = [
            "it was interrupted" if collector.interrupted else "",
            "a test file could not be imported" if collector.broken_files else "",
            f"{unrun} of {unrun + len(results)} cases did not run" if unrun else "",
            "only some test files were chosen" if narrowed and not unrun else "",
            "every case was skipped" if results and all(each.verdict == "skipped" for each in results) else "",
        ]
        return cls("; ".join(filter(None, reasons)) or None, missing, deleted)


def _is_narrowed(config: pytest.Config) -> bool:
    root, chosen = config.rootpath, {(config.invocation_params.dir / path).resolve() for path in config.args}
    usual = [found.resolve() for path in config.getini("testpaths") for found in _matches(config, path)]
    is_whole = all(not chosen.isdisjoint([path, *path.parents]) for path in usual or [root.resolve()])
    return not is_whole or any(config.getoption(option, None) for option in ("ignore", "ignore_glob", "lf"))


def _matches(config: pytest.Config, pattern: str) -> list[Path]:
    return [config.rootpath / found for found in glob.glob(pattern, root_dir=config.rootpath, recursive=True)]
