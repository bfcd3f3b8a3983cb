"""The `evidence` fixture: it judges measurements against a claim and keeps what the report needs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from circuitcheck.checks import Json, across, beyond_chance, compared, deciding, measurements, ranked, reproduced, shown
from circuitcheck.circuits import Chance
from circuitcheck.errors import CircuitcheckError
from circuitcheck.grids import Grid
from circuitcheck.measurement import Measurement
from circuitcheck.parts import Names
from circuitcheck.report.sentences import describe_check
from circuitcheck.stats.verdicts import Region, combine


@dataclass(frozen=True, repr=False)
class Finding:
    """True only for a pass. Join several with `&`, which, unlike `and`, measures them all."""

    evidence: Evidence
    checks: tuple[Json, ...]

    @property
    def verdict(self) -> str:
        return combine(check["verdict"] for check in self.checks)

    def __bool__(self) -> bool:
        self.evidence.last_was_false = self.verdict != "pass"
        return self.verdict == "pass"

    def __and__(self, other: Finding) -> Finding:
        return Finding(self.evidence, self.checks + other.checks)

    def __repr__(self) -> str:
        return "\n".join(map(describe_check, self.checks))


class Evidence:
    """Every comparison made here counts toward the verdict, whether or not the test asserts it.

    `values` is a measurement, a 1-D array, a `difference` or `ratio`, a grid, or a dict of these, which must all hold.
    """

    def __init__(self, is_control: bool = False) -> None:
        self.checks: list[Json] = []
        self.context: list[Json] = []
        self.notes: list[str] = []
        self.figures: list[Json] = []
        self.sets: list[Json] = []
        self.last_was_false = False
        self._is_control = is_control

    def above(self, values: Any, bar: float = 0, *, label: str | None = None) -> Finding:
        return self._compare(values, Region(low=_finite(bar)), label)

    def below(self, values: Any, bar: float = 0, *, label: str | None = None) -> Finding:
        return self._compare(values, Region(high=_finite(bar)), label)

    def within(self, values: Any, margin: float, *, of: float = 0, label: str | None = None) -> Finding:
        """For "no effect": the whole interval lies within ±margin. An interval that merely includes 0 is not enough."""
        if not _finite(margin) > 0:
            raise CircuitcheckError(f"the margin must be above 0, found {margin}")
        return self._compare(values, Region(_finite(of) - margin, of + margin), label)

    def reproduces(self, measured: Any, published: str | Mapping[str, str], *, label: str | None = None) -> Finding:
        """The mean comes out as printed, to the printed precision. With a dict, `measured[name]` does for each."""
        wanted: list[tuple[Any, str, str | None]]
        if isinstance(published, Mapping):
            wanted = [(measured[name], figure, _joined(label, name)) for name, figure in published.items()]
        else:
            wanted = [(measured, published, label)]
        return self._keep([reproduced(self._noted(values), figure, name) for values, figure, name in wanted])

    def in_top(self, sweep: Measurement, names: Names, count: int) -> Finding:
        """Each head (or "layer 7" of `sweep.by_layer()`) is among the `count` largest in at least 95% of resamples."""
        if not 0 < count < len(sweep.names):
            raise CircuitcheckError(f"cannot take the top {count} of {len(sweep.names)}")
        chosen = [names] if isinstance(names, str) and names in sweep.names else list(sweep.each(names))
        return self._keep(list(ranked(self._noted(sweep), chosen, count)))

    def beats_chance(self, result: Chance, *, label: str | None = None) -> Finding:
        """Ablating the heads lowers the logit difference more than ablating random ones does, at p ≤ 0.025."""
        self._noted(result.drop)
        return self._keep([beyond_chance(result, label)])

    def not_above(self, values: Any, bar: float = 0, *, label: str | None = None) -> Finding:
        """For negative controls only: passes when `above` would not. That is no evidence of absence; `within` is."""
        if not self._is_control:
            raise CircuitcheckError("not_above is for claims whose id starts with 'control-'; use within or below")
        found = self.above(values, bar, label=label)
        for check in found.checks:
            inverted = "inconclusive" if check["caveat"] else "refuted" if check["verdict"] == "pass" else "pass"
            check.update(verdict=inverted, negated=True, p=None, needed=None)
        return found

    def show(self, values: Any, *, label: str | None = None) -> None:
        """Put an estimate and its interval in the report, with no bearing on the verdict."""
        self.context += [shown(self._noted(each), name) for name, each in _named(values, label)]

    def note(self, text: str) -> None:
        self.notes.append(str(text))

    def figure(self, figure: Json) -> None:
        self.figures.append(figure)

    def summary(self) -> Json:
        """The verdict, with the figures of the check that decides it."""
        worst = deciding(self.checks)
        p_values = [check.get("p") for check in self.checks]
        return {
            **{key: worst[key] for key in ("verdict", "estimate", "low", "high", "n")},
            # All parts must hold, so the largest p-value is the claim's (an intersection-union test).
            "p": None if None in p_values else max(p for p in p_values if p is not None),
            **{key: getattr(self, key) for key in ("checks", "context", "notes", "figures", "sets")},
        }

    def _compare(self, values: Any, region: Region, label: str | None) -> Finding:
        return self._keep(
            [
                (across if isinstance(each, Grid) else compared)(self._noted(each), region, name)
                for name, each in _named(values, label)
            ]
        )

    def _keep(self, checks: list[Json]) -> Finding:
        if not checks:
            raise CircuitcheckError("there is nothing to compare: the dict is empty")
        self.checks += checks
        return Finding(self, tuple(checks))

    def _noted(self, values: Any) -> Any:
        for each in values.cells.values() if isinstance(values, Grid) else [values]:
            for prompts in (source.prompts for source in measurements(each)):
                facts = {
                    "name": prompts.name,
                    "n": len(prompts),
                    "dropped": prompts.dropped,
                    "repeats": prompts.repeats,
                }
                facts["bos"] = "varied" if isinstance(values, Grid) and "bos" in values.choices else prompts.bos
                if facts not in self.sets:
                    self.sets.append(facts)
        return values


def _named(values: Any, label: str | None) -> Iterator[tuple[str | None, Any]]:
    if not isinstance(values, Mapping):
        yield label, values
        return
    for name, each in values.items():
        own = label or getattr(next(iter(each.cells.values())) if isinstance(each, Grid) else each, "label", "")
        yield from _named(each, own if own.startswith(str(name)) else f"{name}: {own}".removesuffix(": "))


def _joined(label: str | None, name: str) -> str:
    return f"{label}: {name}" if label else name


def _finite(bar: float) -> float:
    if not math.isfinite(bar):
        raise CircuitcheckError(f"the bar must be a finite number, found {bar}")
    return float(bar)
