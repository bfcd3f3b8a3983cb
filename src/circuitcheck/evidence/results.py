"""What a run found, from one estimate up to the report, and the one place where that becomes JSON.

docs/formats.md describes the fields. One that was added to a schema has a default, so that older files still open.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, TypeAdapter

from circuitcheck.core.origins import ModelStamp
from circuitcheck.evidence.claims import ClaimCase

T = TypeVar("T")
Sometimes = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
"""Left out of the JSON where it does not apply."""
Range = tuple[float | None, float | None]
"""None is an unbounded end."""
RATE_GAP = "difference of rates"
"""The unit of one rate less another."""


@dataclass(frozen=True, kw_only=True)
class Table:
    """Per-prompt values."""

    name: str
    label: str
    prompts: list[str]
    values: list[float]
    correct: Sometimes[list[str]] = None
    incorrect: Sometimes[list[str]] = None


@dataclass(frozen=True, kw_only=True)
class Estimate:
    label: str
    estimate: float | None
    low: float | None = None
    high: float | None = None
    n: int
    units: Sometimes[int] = None
    caveat: str | None = None
    """Why it can have no verdict."""
    rounding: float = 0.0
    widening: float | None = None
    unit: str = ""
    parts: tuple[Estimate, ...] = ()
    """The same within each group of the prompts' breakdown."""
    table: Sometimes[Table] = None
    has_points: bool = False
    """Whether the table is on the estimate's own scale."""
    inputs: tuple[Estimate, ...] = ()
    """Of a ratio or a difference."""


@dataclass(frozen=True, kw_only=True)
class Check(Estimate):
    """One comparison."""

    kind: str
    verdict: str
    p: float | None = None
    needed: int | None = None
    """How many units would settle it."""
    negated: bool = False
    """A negative control: it passes if the comparison did not."""


@dataclass(frozen=True, kw_only=True)
class IntervalCheck(Check):
    kind: Literal["interval"] = "interval"
    bar: Range


@dataclass(frozen=True, kw_only=True)
class Cell(IntervalCheck):
    choices: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Flip:
    """A choice that, with all else equal, decides whether a cell passes."""

    choice: str
    flipped: int
    of: int
    fails_with: list[str]


@dataclass(frozen=True, kw_only=True)
class GridCheck(Check):
    """Its figures are those of the cell that decides it."""

    kind: Literal["grid"] = "grid"
    bar: Range
    choices: dict[str, str]
    cells: tuple[Cell, ...]
    flips: tuple[Flip, ...]
    left_out: Sometimes[int] = None
    """Cells that version 0.1 did not judge."""


@dataclass(frozen=True, kw_only=True)
class RankCheck(Check):
    kind: Literal["rank"] = "rank"
    bar: tuple[None, float]
    share: float


@dataclass(frozen=True, kw_only=True)
class ChanceCheck(Check):
    kind: Literal["chance"] = "chance"
    as_good: int
    null: list[float]
    rivals: str = "sets"
    """Or "directions", or "circuits"."""


@dataclass(frozen=True, kw_only=True)
class FigureCheck(Check):
    kind: Literal["figure"] = "figure"
    published: str
    measured: str


AnyCheck = IntervalCheck | GridCheck | RankCheck | ChanceCheck | FigureCheck


@dataclass(frozen=True, kw_only=True)
class Heatmap:
    kind: Literal["heatmap"] = "heatmap"
    title: str
    values: list[list[float]]
    rows: list[str]
    columns: list[str]
    centre: float = 0.0
    marked: tuple[int, ...] = ()
    """Cells to outline, counted row by row, as are those `standing_out`."""
    standing_out: Sometimes[tuple[int, ...]] = None
    cells: Sometimes[tuple[Estimate, ...]] = None
    """Each with its interval, row by row."""


@dataclass(frozen=True, kw_only=True)
class IntervalChart:
    kind: Literal["intervals"] = "intervals"
    title: str
    rows: tuple[Estimate, ...]


@dataclass(frozen=True, kw_only=True)
class Line:
    label: str
    sizes: tuple[int, ...]
    """Rising numbers of edges."""
    points: tuple[Estimate, ...]
    """The share of the behaviour kept at each."""


@dataclass(frozen=True, kw_only=True)
class CurveChart:
    kind: Literal["curves"] = "curves"
    title: str
    lines: tuple[Line, ...]


@dataclass(frozen=True, kw_only=True)
class Link:
    """One edge of a circuit."""

    writer: str
    reader: str
    into: str = ""
    """For a head: "q", "k" or "v"."""
    score: float | None = None
    chosen: float | None = None
    """The share of resamples in which it is chosen again."""


@dataclass(frozen=True, kw_only=True)
class Diagram:
    kind: Literal["diagram"] = "diagram"
    title: str
    nodes: dict[str, int]
    """Each with its depth: 0 for "input", 2 × layer + 1 for a head, one more for an MLP, and most for "logits"."""
    links: tuple[Link, ...]
    marked: tuple[str, ...] = ()
    left_out: int = 0
    """Edges of the circuit that are not drawn."""


Figure = Heatmap | IntervalChart | CurveChart | Diagram


@dataclass(frozen=True, kw_only=True)
class SetFacts:
    """Of one prompt set that a claim used."""

    name: str
    n: int
    dropped: int
    repeats: int
    bos: bool | Literal["varied"]
    design: str = ""
    chat: bool = False


@dataclass(frozen=True, kw_only=True)
class Result(ClaimCase):
    """One case's outcome, with the figures of the check that decides it."""

    verdict: str
    message: str = ""
    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    n: int | None = None
    p: float | None = None
    p_holm: float | None = None
    checks: tuple[Annotated[AnyCheck, Field(discriminator="kind")], ...] = ()
    context: tuple[Estimate, ...] = ()
    notes: tuple[str, ...] = ()
    figures: tuple[Annotated[Figure, Field(discriminator="kind")], ...] = ()
    sets: tuple[SetFacts, ...] = ()
    models: tuple[ModelStamp, ...] = ()
    runs: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    prompts_checksum: str | None = None
    record: str | None = None
    """How it differs from the recorded case, apart from its verdict."""
    source: str = ""
    """Of its test."""


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    suite: str
    title: str
    about: str
    model: str | None = None
    """This, `revision`, `weights` and `precision` are set if the run has just one model."""
    revision: str | None = None
    weights: str | None = None
    precision: str | None = None
    device: str | None = None
    models: tuple[ModelStamp, ...] = ()
    versions: dict[str, str]
    seed: int | None = None
    resamples: int | None = None
    reused: int | None = None
    computed: int | None = None
    command: str
    finished: str
    seconds: float
    partial: str | None
    missing: tuple[str, ...] = ()
    conclusion: str = ""
    glossary: dict[str, str] = field(default_factory=dict)
    other_reports: dict[str, str] = field(default_factory=dict)
    """The page of each of the study's other suites."""
    commit: str | None = None
    setup: tuple[str, ...] = ()
    """Shell lines to run before `command`."""

    @property
    def all_models(self) -> tuple[ModelStamp, ...]:
        if self.models or not self.model:
            return self.models
        return (ModelStamp(self.model, self.revision, self.weights or "", self.precision or "", self.device or ""),)


@dataclass(frozen=True, kw_only=True)
class Report:
    schema: Literal[1] = 1
    run: RunFacts
    results: tuple[Result, ...]


def to_json(value: Any) -> Any:
    """Plain lists, dicts, numbers and text."""
    return _adapter(type(value)).dump_python(value, warnings="error")


def from_json[T](kind: type[T], stored: Any) -> T:
    return _adapter(kind).validate_python(stored)


_adapter: Any = cache(TypeAdapter)
