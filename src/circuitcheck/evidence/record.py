"""The committed record of verdicts. It decides only whether a failure was expected, never what a verdict is."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from filelock import SoftFileLock

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.files import replacing
from circuitcheck.evidence.results import GridCheck, Result, from_json, to_json

SCHEMA = 1
MEASURED = ("pass", "refuted", "inconclusive")
_LOCK_SECONDS = 30
_BINDING = ("weights", "precision", "seed", "resamples")

Settings = dict[str, str | int | None]
"""Whichever of model, revision, weights, precision, seed and resamples are known."""


@dataclass(frozen=True)
class Asked:
    """A case's file, and checksums of what it was recorded with."""

    file: str
    models: str
    bars: str
    prompts: str | None


@dataclass(frozen=True)
class Record:
    path: Path
    settings: Settings = field(default_factory=dict)
    """Of the run as a whole, and of its usual model."""
    verdicts: dict[str, dict[str, str]] = field(default_factory=dict)
    """By suite, then by case."""
    asked: dict[str, dict[str, Asked]] = field(default_factory=dict)
    """Likewise. A case need not be here."""

    @classmethod
    def read(cls, path: Path, clean: Callable[[Any], Any]) -> Record:
        """`clean` takes out of it whatever should not be shared."""
        if not path.exists():
            return cls(path)
        try:
            stored = clean(json.loads(path.read_text(encoding="utf-8-sig")))
            if stored["schema"] != SCHEMA:
                raise ValueError(f"its schema is {stored['schema']}, and this version reads {SCHEMA}")
            for case, verdict in (pair for suite in stored["verdicts"].values() for pair in suite.items()):
                if verdict not in MEASURED:
                    raise ValueError(f"{case} has the verdict {verdict!r}")
            asked = {
                suite: {case: from_json(Asked, v) for case, v in own.items()}
                for suite, own in stored.get("asked", {}).items()
            }
            return cls(path, dict(stored["settings"]), stored["verdicts"], asked)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise CircuitcheckError(f"{path}: not a verdict record ({type(error).__name__}: {error})") from None

    def other_settings(self, settings: Settings) -> list[str]:
        """A setting that one side lacks, as for a claim that uses no model, cannot differ."""
        return [key for key in _BINDING if key in settings and settings[key] != self.settings.get(key, settings[key])]

    def verdict_of(self, result: Result) -> str | None:
        return self.verdicts.get(result.suite, {}).get(result.case)

    def changes(self, result: Result) -> list[str]:
        """Which of its "models", "bars" and "prompts" are not those that the case was recorded with."""
        then, now = self.asked.get(result.suite, {}).get(result.case), _asked(result)
        return [key for key in ("models", "bars", "prompts") if then and getattr(then, key) != getattr(now, key)]

    def file_of(self, suite: str, case: str) -> str | None:
        asked = self.asked.get(suite, {}).get(case)
        return asked.file if asked else None

    def updated(self, suite: str, results: list[Result], settings: Settings, forgotten: Collection[str]) -> Record:
        """Cases that did not run keep their verdicts."""
        if self.other_settings(settings):
            raise CircuitcheckError(
                f"{self.path} was made with other weights or settings and is left as it is; "
                "record these verdicts elsewhere with -o circuitcheck_record=FILE"
            )
        measured = [result for result in results if result.verdict in MEASURED]

        def merged(table: dict[str, dict[str, Any]], entry: Callable[[Result], Any]) -> dict[str, Any]:
            cases = table.get(suite, {}) | {result.case: entry(result) for result in measured}
            kept = {case: cases[case] for case in sorted(cases) if case not in forgotten}
            return dict(sorted((table | {suite: kept}).items()))

        named = {key: settings[key] for key in ("model", "revision", *_BINDING) if key in settings}
        verdicts, asked = merged(self.verdicts, lambda result: result.verdict), merged(self.asked, _asked)
        return Record(self.path, named | self.settings, verdicts, asked)


def update_record(path: Path, clean: Callable[[Any], Any], change: Callable[[Record], Record]) -> None:
    """Read again under a lock, since another run may have recorded its verdicts meanwhile."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with SoftFileLock(f"{path}.lock", timeout=_LOCK_SECONDS), replacing(path) as draft:
        record = change(Record.read(path, clean))
        asked = {suite: {case: to_json(each) for case, each in own.items()} for suite, own in record.asked.items()}
        stored = {"schema": SCHEMA, "settings": record.settings, "verdicts": record.verdicts, "asked": asked}
        draft.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")


def _asked(result: Result) -> Asked:
    bars = [
        [cell.kind, getattr(cell, "bar", None), getattr(cell, "published", None), cell.negated or None]
        for check in result.checks
        for cell in (check.cells if isinstance(check, GridCheck) else [check])
    ]
    return Asked(
        file=result.test.partition("::")[0],
        models=" ".join(sorted(f"{model.weights[:16]}/{model.precision}" for model in result.models)),
        bars=xxhash.xxh3_64_hexdigest(json.dumps(bars).encode()),
        prompts=result.prompts_checksum,
    )
