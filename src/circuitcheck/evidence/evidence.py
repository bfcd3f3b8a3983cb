"""The `evidence` fixture: it judges measurements against a claim and keeps what the report needs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.numbers import is_count
from circuitcheck.core.origins import Journal, Origin
from circuitcheck.core.parts import Names
from circuitcheck.evidence.bars import Amount, Bar, finite
from circuitcheck.evidence.checks import (
    across,
    beyond_chance,
    compared,
    deciding,
    inverted,
    measurements,
    plain_sizes,
    ranked,
    reproduced,
    shown,
)
from circuitcheck.evidence.claims import ClaimCase
from circuitcheck.evidence.results import AnyCheck, Estimate, Figure, Result, SetFacts
from circuitcheck.evidence.sentences import describe_check
from circuitcheck.measures.chance import Chance
from circuitcheck.measures.grids import Grid
from circuitcheck.stats.samples import mean
from circuitcheck.stats.verdicts import Region, combine


@dataclass(frozen=True, repr=False)
class Finding:
    """True only for a pass. Join several with `&`, which, unlike `and`, measures them all."""

    evidence: Evidence
    checks: tuple[AnyCheck, ...]

    @property
    def verdict(self) -> str:
        return combine(check.verdict for check in self.checks)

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
        self.checks: list[AnyCheck] = []
        self.context: list[Estimate] = []
        self.notes: list[str] = []
        self.figures: list[Figure] = []
        self.sets: list[SetFacts] = []
        self.journal = Journal()
        self.last_was_false = False
        self._is_control = is_control
        self._origin = Origin()
        self._prompts: set[str] = set()

    def above(self, values: Any, bar: Amount = 0, *, label: str | None = None) -> Finding:
        return self._compare(values, Bar(bar, lambda low: Region(low=low)), label)

    def below(self, values: Any, bar: Amount = 0, *, label: str | None = None) -> Finding:
        return self._compare(values, Bar(bar, lambda high: Region(high=high)), label)

    def within(self, values: Any, margin: Amount, *, of: float = 0, label: str | None = None) -> Finding:
        """For "no effect": the whole interval lies within ±margin. An interval that merely includes 0 is not enough."""

        def around(margin: float) -> Region:
            if not margin > 0:
                raise CircuitcheckError(f"the margin must be above 0, found {margin}")
            return Region(finite(of) - margin, of + margin)

        return self._compare(values, Bar(margin, around), label)

    def reproduces(self, measured: Any, published: str | Mapping[str, str], *, label: str | None = None) -> Finding:
        """The mean comes out as printed, to the printed precision. With a dict, `measured[name]` does for each."""
        wanted: list[tuple[Any, str, str | None]]
        if isinstance(published, Mapping):
            wanted = [(measured[name], figure, _joined(label, name)) for name, figure in published.items()]
        else:
            wanted = [(measured, published, label)]
        return self._keep([reproduced(self._noted(values), figure, name) for values, figure, name in wanted])

    def in_top(self, sweep: Measurement, names: Names, count: int) -> Finding:
        """Each head (or "layer 7" of `sweep.by_layer()`) is among the `count` largest, by its rank's 95% interval."""
        _expect(sweep, Measurement, "a measurement of many parts, such as patch_heads(...)")
        if not is_count(count, len(sweep.names) - 1):
            raise CircuitcheckError(f"cannot take the top {count} of {len(sweep.names)}")
        if not (known := sweep.known(names)):
            raise CircuitcheckError("there is nothing to rank: no part is named")
        return self._keep(list(ranked(self._noted(sweep), known, count)))

    def beats_chance(self, result: Chance, *, label: str | None = None) -> Finding:
        """The intervention lowers the metric more than it does on random heads or directions, at p ≤ 0.025."""
        _expect(result, Chance, "chance(...) or overlap(...)")
        self._noted(result.drop)
        return self._keep([beyond_chance(result, label)])

    def not_above(self, values: Any, bar: Amount = 0, *, label: str | None = None) -> Finding:
        """For negative controls: no value, nor any cell of a grid, passes `above`. To claim no effect, use `within`."""
        self._require_control("not_above")
        return self._compare(values, Bar(bar, lambda low: Region(low=low)), label, negated=True)

    def rejects(self, finding: Finding) -> Finding:
        """For negative controls: turns any finding around, so that each of its comparisons must not pass."""
        self._require_control("rejects")
        _expect(finding, Finding, "a finding, such as evidence.above(...)")
        turned = {id(check): inverted(check) for check in finding.checks}
        self.checks = [turned.get(id(check), check) for check in self.checks]
        return Finding(self, tuple(turned.values()))

    def show(self, values: Any, *, label: str | None = None) -> None:
        """Put an estimate and its interval in the report, with no bearing on the verdict."""
        self.context += [shown(self._noted(each), name) for name, each in _named(values, label)]

    def note(self, text: str) -> None:
        self.notes.append(str(text))

    def figure(self, figure: Figure) -> None:
        _expect(figure, Figure, "head_map(...), heatmap(...) or interval_chart(...)")
        self.figures.append(figure)

    def result(self, case: ClaimCase) -> Result:
        worst, origin = deciding(self.checks), self._origin | self.journal.origin
        p_values = [check.p for check in self.checks if check.p is not None]
        return Result(
            **vars(replace(case, prompts=" and ".join(dict.fromkeys(each.name for each in self.sets)) or case.prompts)),
            verdict=worst.verdict,
            estimate=worst.estimate,
            low=worst.low,
            high=worst.high,
            n=worst.n,
            # All parts must hold, so the largest p-value is the claim's (an intersection-union test).
            p=max(p_values) if len(p_values) == len(self.checks) else None,
            checks=tuple(self.checks),
            context=tuple(self.context),
            notes=tuple(self.notes),
            figures=tuple(self.figures),
            sets=tuple(self.sets),
            models=origin.models,
            runs=origin.runs,
            methods=origin.methods,
            prompts_checksum=xxhash.xxh3_64_hexdigest(" ".join(sorted(self._prompts)).encode()),
        )

    def _require_control(self, method: str) -> None:
        if not self._is_control:
            raise CircuitcheckError(f"{method} is for claims whose id starts with 'control-'; use within or below")

    def _compare(self, values: Any, bar: Bar, label: str | None, negated: bool = False) -> Finding:
        def check(each: Any, name: str | None) -> AnyCheck:
            if isinstance(each, Grid):
                return across(each, bar, name, negated)
            found = compared(each, bar.of(mean(each).unit), name)
            return inverted(found) if negated else found

        return self._keep([check(self._noted(each), name) for name, each in _named(values, label)])

    def _keep(self, checks: list[AnyCheck]) -> Finding:
        if not checks:
            raise CircuitcheckError("there is nothing to compare: the dict is empty")
        self.checks += checks
        return Finding(self, tuple(checks))

    def _noted(self, values: Any) -> Any:
        for size in plain_sizes(values):
            note = f"{size} plain numbers, not a measurement, were each taken as independent and exact."
            if note not in self.notes:
                self.notes.append(note)
        for source in measurements(values):
            facts = _facts(source, isinstance(values, Grid) and len(values.choices.get("bos", ())) > 1)
            if facts not in self.sets:
                self.sets.append(facts)
            self._origin |= source.origin
            self._prompts.add(_fingerprint(source))
        return values


def _expect(given: object, kind: Any, wanted: str) -> None:
    if not isinstance(given, kind):
        raise CircuitcheckError(f"expected {wanted}, found {given!r:.60}")


def _facts(source: Measurement, bos_varies: bool) -> SetFacts:
    prompts = source.prompts
    return SetFacts(
        name=str(prompts.name),
        n=len(prompts),
        dropped=prompts.dropped,
        repeats=prompts.repeats,
        bos="varied" if bos_varies else _has_bos(source),
        design=str(prompts.design),
        chat=any(row.speakers for row in prompts),
    )


def _has_bos(source: Measurement) -> bool:
    asked = source.prompts.bos
    return all(stamp.bos for stamp in source.origin.models) if asked == "auto" else bool(asked)


def _fingerprint(source: Measurement) -> str:
    prompts = source.prompts
    rows = sorted(repr((r.text, r.correct, r.incorrect, r.corrupted, r.cluster, *r.speakers)) for r in prompts)
    options = filter(None, (prompts.per_token, prompts.noise))  # Only if set, so that earlier records still match.
    return xxhash.xxh3_64_hexdigest(ascii((rows, _has_bos(source), prompts.sampled, *options)).encode())


def _named(values: Any, label: str | None) -> Iterator[tuple[str | None, Any]]:
    if not isinstance(values, Mapping):
        yield label, values
        return
    for name, each in values.items():
        own = label or getattr(next(iter(each.cells.values())) if isinstance(each, Grid) else each, "label", "")
        yield from _named(each, own if own.startswith(str(name)) else f"{name}: {own}".removesuffix(": "))


def _joined(label: str | None, name: str) -> str:
    return f"{label}: {name}" if label else name
