"""One comparison with a bar, of each kind."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.prompt import show_answers
from circuitcheck.evidence.bars import Bar, require_doubt
from circuitcheck.evidence.results import (
    RATE_GAP,
    Cell,
    ChanceCheck,
    Check,
    Estimate,
    FigureCheck,
    Flip,
    GridCheck,
    IntervalCheck,
    RankCheck,
    Table,
)
from circuitcheck.measures.chance import FEWEST_SETS, Chance
from circuitcheck.measures.grids import Grid
from circuitcheck.stats.intervals import Interval, interval, least_rate
from circuitcheck.stats.ranks import rank_intervals
from circuitcheck.stats.samples import Statistic, mean
from circuitcheck.stats.verdicts import Region, against_chance, combine

# Float32 rounding can carry a mean across the edge of its last printed digit.
_ROUNDING = 2e-5


def measurements(values: Any) -> list[Measurement]:
    return [source for source in _sources(values) if isinstance(source, Measurement)]


def plain_sizes(values: Any) -> list[int]:
    """The lengths of any arrays among them, which say nothing of their prompts."""
    return [len(source) for source in _sources(values) if np.ndim(source) and not isinstance(source, Measurement)]


def shown(values: Any, label: str | None = None) -> Estimate:
    """An estimate with its interval, its per-prompt points, and its parts, but no verdict."""
    return _described(values, interval(values), label)


def estimated(values: Any, label: str) -> Estimate:
    return replace(_row(interval(values), label), unit=_unit(values))


def compared(values: Any, region: Region, label: str | None, detail: bool = True) -> IntervalCheck:
    found, statistic = interval(values), mean(values)
    if (least := least_rate(values)) is not None:
        require_doubt(region, least)
    verdict = region.judge(found.low, found.high)
    if verdict != "inconclusive":  # An interval that is open at one end can still settle it at the other.
        found = replace(found, caveat=None)
    described = _described(values, found, label) if detail else _row(found, label or statistic.label)
    check = IntervalCheck(
        **vars(replace(described, unit=_unit(values))),
        bar=(_number(region.low), _number(region.high)),
        verdict=verdict,
        p=region.p_value(found),
        needed=region.units_needed(found) if verdict == "inconclusive" else None,
    )
    if verdict == "inconclusive" and region.judge(found.low + found.rounding, found.high - found.rounding) != verdict:
        check = _withheld(check, "the model's rounding could decide this; run it at a higher --precision")
    return _withheld(check, _selection(values))


def across(grid: Grid, bar: Bar, label: str | None, negated: bool = False) -> GridCheck:
    """Every cell must pass."""
    units = {mean(values).unit for values in grid.cells.values()}
    cells = []
    for chosen, values in grid.cells.items():
        region, missing = bar.in_grid(mean(values).unit, units)
        check = _withheld(compared(values, region, None, detail=False), missing)
        cell = Cell(**vars(check), choices=dict(zip(grid.choices, map(_option, chosen), strict=True)))
        cells.append(inverted(cell) if negated else cell)
    figures: dict[str, Any] = vars(deciding(cells)) | {"kind": "grid", "label": str(label or cells[0].label)}
    return GridCheck(**figures, cells=tuple(cells), flips=_flips(cells))


def inverted[C: Check](check: C) -> C:
    """For a negative control: it passes if the check, though it could have, did not."""
    verdict = "inconclusive" if check.caveat else "refuted" if check.verdict == "pass" else "pass"
    return replace(check, verdict=verdict, negated=True, p=None, needed=None)


def reproduced(measured: Any, published: str, label: str | None) -> FigureCheck:
    """Compare with a figure as it was printed: "0.1074", "75%", or text such as a token."""
    if not isinstance(published, str):
        raise CircuitcheckError(f"give the published figure as text, '{published}', so that its precision is known")
    label = str(label or getattr(measured, "label", "value"))
    if isinstance(measured, str):
        verdict = "pass" if measured == published else "refuted"
        return FigureCheck(label=label, estimate=None, n=1, published=published, measured=measured, verdict=verdict)
    try:
        printed = Decimal(published.replace("−", "-").removesuffix("%"))
        digits = -int(printed.as_tuple().exponent)
    except InvalidOperation, ValueError:
        raise CircuitcheckError(f"cannot read the published figure {published!r} as a number") from None
    has_interval = isinstance(measured, Statistic | Grid) or np.ndim(measured)
    found = shown(measured, label) if has_interval else Estimate(label=label, estimate=_number(measured), n=1)
    if found.estimate is None:
        raise CircuitcheckError(f"{label}: the measured value is NaN or infinite")
    scale, suffix = (100, "%") if published.endswith("%") else (1, "")
    step = 10.0**-digits / scale
    miss = abs(found.estimate - float(printed) / scale) - step / 2
    check = FigureCheck(
        **vars(replace(found, caveat=None)),
        published=published,
        measured=f"{found.estimate * scale:.{max(digits, 0) + 1}f}{suffix}",
        verdict="pass" if miss <= min(_ROUNDING, step / 5) else "refuted",
    )
    is_too_coarse = found.rounding > step and miss <= found.rounding
    return _withheld(check, "the model's rounding is coarser than the printed figure" if is_too_coarse else None)


def ranked(sweep: Measurement, names: list[str], top: int) -> Iterator[RankCheck]:
    """A check for each, and for several another of them together, which can refute a list when no one part does."""
    each = {name: sweep[name] for name in names}
    columns, region = [sweep.names.index(name) for name in each], Region(high=top + 0.5)
    groups = {group: rank_intervals(some, columns, top) for group, some in _groups(sweep)}
    subjects = [(f"rank of {name}", _points(own, str(own.label)), _selection(own)) for name, own in each.items()]
    together = (f"worst rank of the {len(each)} parts", None, next((why for *_, why in subjects if why), None))
    for index, (found, share) in enumerate(rank_intervals(sweep, columns, top)):
        label, table, selection = [*subjects, together][index]
        parts = tuple(_row(ranks[index][0], group) for group, ranks in groups.items())
        rank = replace(_row(found, f"{label} by {sweep.label}"), parts=parts, table=table)
        verdict = "inconclusive" if found.caveat else region.judge(found.low, found.high)
        yield _withheld(RankCheck(**vars(rank), bar=(None, region.high), verdict=verdict, share=share), selection)


def beyond_chance(result: Chance, label: str | None) -> ChanceCheck:
    drop, null = result.drop, result.null.tolist()
    if isinstance(drop, Measurement):
        found = shown(drop, label)
    else:
        found = Estimate(label=label or result.label, estimate=drop, n=1, unit="count")
    verdict, p, as_good = against_chance(found.estimate or 0, null, found.rounding)
    check = ChanceCheck(
        **vars(found),
        verdict=verdict,
        p=p,
        as_good=as_good,
        null=null,
        rivals=result.rivals,
    )
    if verdict == "inconclusive" and len(null) < FEWEST_SETS:
        return _withheld(check, f"nothing can pass against fewer than {FEWEST_SETS} random {result.rivals}")
    return _withheld(check, _selection(result.drop) or (check.caveat if verdict == "pass" else None))


def deciding[C: Check](checks: Sequence[C]) -> C:
    """The check with the worst verdict, and among those the weakest evidence."""
    verdict = combine(check.verdict for check in checks)
    return max((check for check in checks if check.verdict == verdict), key=lambda check: check.p or 0)


def _selection(values: Any) -> str | None:
    for source in measurements(values):
        for choice in source.origin.choices:
            if not choice.names and not choice.seen.isdisjoint(source.prompts.identities):
                return "the direction was fitted to some of these prompts, which flatters it; test it on `.held_out`"
            if not choice.seen.isdisjoint(source.prompts.identities):
                return (
                    f"the parts were chosen from {choice.among} by their results on these same prompts, which flatters "
                    "them; use discover(sweep, count), which holds prompts back to test them on"
                )
    return None


def _withheld[C: Check](check: C, reason: str | None) -> C:
    return replace(check, verdict="inconclusive", caveat=reason, p=None, needed=None) if reason else check


def _sources(values: Any) -> list[Any]:
    each = values.cells.values() if isinstance(values, Grid) else [values]
    return [source for some in each for source in _inputs(some)]


def _inputs(values: Any) -> tuple[Any, ...]:
    return values.inputs if isinstance(values, Statistic) else (values,)


def _described(values: Any, found: Interval, label: str | None) -> Estimate:
    statistic = mean(values)
    row = replace(
        _row(found, label or statistic.label),
        unit=_unit(values),
        caveat=found.caveat or _selection(values),
        parts=tuple(estimated(some, group) for group, some in _groups(values)),
    )
    if not isinstance(values, Statistic):
        return replace(row, table=_points(values, row.label), has_points=True)
    inputs = [source for source in measurements(values) if source.values.ndim == 1]
    return replace(row, inputs=tuple(shown(source, f"{source.label} ({source.prompts.name})") for source in inputs))


def _unit(values: Any) -> str:
    is_yes_or_no = not isinstance(values, Statistic) and np.asarray(values).dtype == bool
    unit = mean(values).unit or ("rate" if is_yes_or_no else "")
    is_of_two = len(_inputs(values)) > 1 or getattr(values, "rates", None) is not None
    return RATE_GAP if unit == "rate" and is_of_two else unit


def _row(found: Interval, label: str) -> Estimate:
    return Estimate(
        label=str(label),
        estimate=_number(found.estimate),
        low=_number(found.low),
        high=_number(found.high),
        n=found.n,
        units=found.units,
        caveat=found.caveat,
        rounding=float(found.rounding),
        widening=found.widening,
    )


def _points(values: Any, label: str) -> Table:
    numbers = [float(f"{value:.6g}") for value in np.asarray(values, float).tolist()]
    if isinstance(values, Measurement):
        return Table(
            name=str(values.prompts.name),
            label=label,
            prompts=values.prompts.texts,
            values=numbers,
            correct=[show_answers(row.correct) for row in values.prompts],
            incorrect=[show_answers(row.incorrect) for row in values.prompts],
        )
    return Table(name="values", label=label, prompts=[f"value {at + 1}" for at in range(len(numbers))], values=numbers)


def _groups(values: Any) -> Iterator[tuple[str, Any]]:
    """The same quantity within each group of the prompts' breakdown column."""
    sources = _inputs(values)
    columns = {source.prompts.breakdown if isinstance(source, Measurement) else None for source in sources}
    if len(columns) == 1 and (column := columns.pop()):
        split = [source.by(column) for source in sources]
        groups = set.intersection(*map(set, split))
        for group in sorted(groups) if len(groups) > 1 else ():
            some = tuple(each[group] for each in split)
            yield f"{column}: {group}", replace(values, inputs=some) if isinstance(values, Statistic) else some[0]


def _flips(cells: list[Cell]) -> tuple[Flip, ...]:
    """The most decisive first."""
    found = []
    for choice in cells[0].choices:
        rivals: dict[tuple[str, ...], list[Cell]] = {}
        for cell in cells:
            rivals.setdefault(tuple(v for k, v in cell.choices.items() if k != choice), []).append(cell)
        split = [same for same in rivals.values() if len({cell.verdict == "pass" for cell in same}) == 2]
        failing = dict.fromkeys(cell.choices[choice] for same in split for cell in same if cell.verdict != "pass")
        if split:
            found.append(Flip(choice=choice, flipped=len(split), of=len(rivals), fails_with=list(failing)))
    return tuple(sorted(found, key=lambda flip: -flip.flipped / flip.of))


def _option(value: Any) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
