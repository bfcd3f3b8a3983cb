"""The committed record of verdicts. It decides only whether a failure was expected, never what a verdict is."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from circuitcheck.errors import CircuitcheckError

SCHEMA = 1
MEASURED = ("pass", "refuted", "inconclusive")
_BINDING = ("weights", "precision", "seed", "resamples")


@dataclass(frozen=True)
class Record:
    path: Path
    settings: dict[str, Any]
    verdicts: dict[str, dict[str, str]]
    """By suite, then by case."""

    @classmethod
    def read(cls, path: Path) -> Record:
        if not path.exists():
            return cls(path, {}, {})
        try:
            stored = json.loads(path.read_text(encoding="utf-8-sig"))
            if stored["schema"] != SCHEMA:
                raise ValueError(f"its schema is {stored['schema']}, and this version reads {SCHEMA}")
            for case, verdict in (pair for suite in stored["verdicts"].values() for pair in suite.items()):
                if verdict not in MEASURED:
                    raise ValueError(f"{case} has the verdict {verdict!r}")
            return cls(path, dict(stored["settings"]), stored["verdicts"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CircuitcheckError(f"{path}: not a verdict record ({type(error).__name__}: {error})") from None

    def applies_to(self, settings: dict[str, Any]) -> bool:
        """A setting that one side lacks, as for a claim that uses no model, cannot differ."""
        return all(settings[key] == self.settings[key] for key in _BINDING if key in settings and key in self.settings)

    def expected(self, suite: str, case: str, settings: dict[str, Any]) -> str | None:
        return self.verdicts.get(suite, {}).get(case) if self.applies_to(settings) else None

    def updated(self, suite: str, results: list[dict[str, Any]], settings: dict[str, Any], whole: bool) -> Record:
        """Cases that did not run keep their verdicts; a `whole` run also forgets cases that no longer exist."""
        if not self.applies_to(settings):
            raise CircuitcheckError(
                f"{self.path} was made with other weights or settings and is left as it is; "
                "record these verdicts elsewhere with -o circuitcheck_record=FILE"
            )
        ran = {result["case"] for result in results}
        kept = {case: verdict for case, verdict in self.verdicts.get(suite, {}).items() if case in ran or not whole}
        kept |= {result["case"]: result["verdict"] for result in results if result["verdict"] in MEASURED}
        named = {key: settings[key] for key in ("model", "revision", *_BINDING) if key in settings}
        return Record(self.path, named | self.settings, self.verdicts | {suite: dict(sorted(kept.items()))})

    def write(self) -> None:
        stored = {"schema": SCHEMA, "settings": self.settings, "verdicts": dict(sorted(self.verdicts.items()))}
        draft = self.path.with_name(self.path.name + ".part")
        draft.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
        draft.replace(self.path)
