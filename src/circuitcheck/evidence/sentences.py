"""Numbers and checks in words."""

import math
from dataclasses import replace

from circuitcheck.evidence.choices import cell_words, failing_boxes, option_words
from circuitcheck.evidence.results import (
    RATE_GAP,
    AnyCheck,
    ChanceCheck,
    Estimate,
    FigureCheck,
    GridCheck,
    IntervalCheck,
    RankCheck,
    Result,
)

VERDICT_WORDS = {
    "pass": "PASS",
    "refuted": "FAIL, refuted",
    "inconclusive": "FAIL, inconclusive",
    "skipped": "skipped",
    "error": "error",
}
_PERCENTAGES = ("rate", RATE_GAP)


def number(value: float | None, missing: str = "n/a") -> str:
    """Three decimals, or more where that would hide a small value."""
    if value is None:
        return missing
    digits = 3 if value == 0 else min(max(1 - math.floor(math.log10(abs(value))), 3), 9)
    return f"{value:+.{digits}f}".replace("-", "−")


def plain_number(value: float, unit: str = "") -> str:
    """For a bar or a tick, which is round."""
    return (f"{100 * value:g}%" if unit in _PERCENTAGES else f"{value:g}").replace("-", "−")


def unit_of(row: Estimate) -> str:
    """The unit that it is shown in. A rate that was scaled beyond 1 is no longer one."""
    if isinstance(row, RankCheck):
        return "rank"
    if row.unit not in _PERCENTAGES:
        return row.unit
    if any(abs(end or 0) > 1 for end in (row.estimate, row.low, row.high)):
        return ""
    return RATE_GAP if len(row.inputs) > 1 or (row.low or 0) < 0 else row.unit


def parts_of(row: Estimate) -> list[Estimate]:
    """Each group of its breakdown, in its unit."""
    return [replace(part, unit=unit_of(row)) for part in row.parts]


def amount(value: float | None, unit: str, missing: str = "n/a") -> str:
    if value is None:
        return missing
    if unit in _PERCENTAGES:
        sign, digits = "+" * (unit == RATE_GAP and value != 0), ".1f" if value == 0 or abs(value) >= 0.001 else ".2g"
        return f"{100 * value:{sign}{digits}}%".replace("-", "−")
    return f"{value:,.0f}" if unit in ("rank", "count") else number(value)


def bounds(row: Estimate) -> str:
    """A count that was simply observed has none."""
    if (unit := unit_of(row)) == "count" and row.low is None and row.high is None:
        return ""
    return f"[{amount(row.low, unit, '−∞')}, {amount(row.high, unit, '+∞')}]"


def unit_word(row: Estimate) -> str:
    """Empty where the number says it."""
    return {"rate": "", "count": "", RATE_GAP: "difference"}.get(unit_of(row), unit_of(row))


def span(row: Estimate) -> str:
    return f"{amount(row.estimate, unit_of(row))} {bounds(row)}".strip()


def span_in_unit(row: Estimate) -> str:
    return f"{span(row)} {unit_word(row)}".strip()


def size(row: Estimate) -> str:
    if widening := row.widening:
        return f"n = {row.n}" + (f", {widening:.1f}× wider for what the prompts share" if widening >= 1.05 else "")
    return f"n = {row.n}" + (f" in {row.units} clusters" if row.units not in (None, row.n) else "")


def p_value(p: float) -> str:
    return "< 0.001" if p < 0.001 else f"= {p:.3f}"


def listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def requirement(check: IntervalCheck | GridCheck) -> str:
    low, high = (None if edge is None else plain_number(edge, unit_of(check)) for edge in check.bar)
    if low and high:
        return f"between {low} and {high}"
    return f"above {low}" if low else f"below {high}"


def chance_p(check: ChanceCheck) -> str:
    """From the counts, since a negative control keeps no `p`."""
    return f"p {p_value((check.as_good + 1) / (len(check.null) + 1))}"


def against_rivals(check: ChanceCheck) -> str:
    return f"{check.as_good} of {len(check.null)} random {check.rivals} did at least as much: {chance_p(check)}"


def describe_check(check: AnyCheck) -> str:
    return f"{check.label}: {explain(check)}"


def describe_failures(result: Result) -> list[str]:
    return [describe_check(check) for check in result.checks if check.verdict != "pass"]


def explain(check: AnyCheck) -> str:
    caveat = f" No verdict: {check.caveat}." if check.caveat else ""
    if check.negated and not isinstance(check, IntervalCheck):
        caveat += " This is a negative control, so it must not pass."
    if isinstance(check, FigureCheck):
        quote = repr if check.estimate is None else str
        return f"published {quote(check.published)}, measured {quote(check.measured)}.{caveat}"
    if isinstance(check, RankCheck):
        return (
            f"{check.estimate:.0f} (95% interval {check.low:.0f} to {check.high:.0f}, {size(check)}); "
            f"a pass needs the whole interval in the top {check.bar[1] - 0.5:.0f}.{caveat}"
        )
    measured = span_in_unit(check) + (f" (95% interval, {size(check)})" if bounds(check) else "")
    if isinstance(check, ChanceCheck):
        is_ruled_out = check.verdict == "refuted" and not check.negated
        return (
            f"{measured}; {against_rivals(check)}, and a pass needs p ≤ 0.025."
            f"{' That is too many to be bad luck in the draws.' * is_ruled_out}{caveat}"
        )
    is_turned = (check.cells[0] if isinstance(check, GridCheck) else check).negated
    needs = "the control needs it not wholly" if is_turned else "the claim needs all of it"
    sentence = f"{measured}; {needs} {requirement(check)}.{caveat}{_close_call(check)}{_next_step(check)}"
    return _explain_grid(check, sentence) if isinstance(check, GridCheck) else sentence


def _close_call(check: IntervalCheck | GridCheck) -> str:
    low, high = check.low, check.high
    if low is None or high is None or low == 0 or check.caveat:  # A rate's interval can end at exactly 0.
        return ""
    gap = min(abs(end - edge) for end in (low, high) for edge in check.bar if edge is not None)
    return (
        " This is a close call: another seed or kind of interval could change it." if gap < 0.06 * (high - low) else ""
    )


def _next_step(check: IntervalCheck | GridCheck) -> str:
    if not ((needed := check.needed) and check.units):
        return ""
    if check.widening:  # More prompts from the same words would not help.
        times = f"{needed / check.units:,.0f}" if needed > 10 * check.units else f"{needed / check.units:.1f}"
        return (
            f" About {times} times as many of everything sampled would settle it (80% power), if the estimate is right."
        )
    what = "prompts" if check.units == check.n else "clusters"
    rough = round(needed, 2 - len(str(needed))) if needed > 100 else needed
    many = "Over a million" if needed > 1e6 else f"About {rough:,}"
    return f" {many} {what} would settle it (80% power), if the estimate is right."


def _explain_grid(check: GridCheck, deciding: str) -> str:
    cells = check.cells
    passing = sum(cell.verdict == "pass" for cell in cells)
    sentences = [f"{passing} of {len(cells)} method combinations pass.", _where_it_fails(check)]
    if check.left_out:
        sentences.append(f"The margin is in logits, so {check.left_out} cells in other units are left out.")
    if (
        len(bars := {cell.unit: requirement(cell) for cell in cells if not cell.caveat}) > 1
        and len(set(bars.values())) > 1
    ):
        sentences.append(f"The bar is {listed([f'{bar} in {unit}' for unit, bar in bars.items()])}.")
    return " ".join(filter(None, [*sentences, f"The weakest ({cell_words(check.choices)}) gives {deciding}"]))


def _where_it_fails(check: GridCheck) -> str:
    if len({cell.verdict == "pass" for cell in check.cells}) == 1:
        return ""
    if (boxes := failing_boxes(check.cells)) is None:
        return "The rest follow no simple pattern."
    ways = [
        listed([" or ".join(option_words(choice, option) for option in options) for choice, options in box.items()])
        + " together" * (len(box) > 1)
        for box in boxes
    ]
    return f"It fails only with {'; or with '.join(ways)}."
