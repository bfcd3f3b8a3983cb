"""The same measurement under crossed method choices."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from circuitcheck.core.circuit import Circuit, Parts
from circuitcheck.core.edges import parse_names
from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.interventions import DIRECTIONS, METHODS, Reference, ablate
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.parts import Names
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.measures.arguments import takes_model_and_prompts
from circuitcheck.measures.patching import patch_heads
from circuitcheck.measures.predictions import drop_unpatchable, measure
lazy from circuitcheck.engine.model import Model

METRICS = ("logit", "probability")


@dataclass(frozen=True)
class Grid:
    choices: dict[str, tuple[Any, ...]]
    cells: dict[tuple[Any, ...], Any]
    """Keyed by one option of each choice."""

    def map(self, function: Callable[..., Any], *others: Grid) -> Grid:
        """Apply `function` cell by cell. A grid that lacks a choice is used for each of its options."""
        grids = (self, *others)
        choices = {name: options for each in grids for name, options in each.choices.items()}
        for name, options in (choice for each in grids for choice in each.choices.items()):
            if set(options) != set(choices[name]):
                raise CircuitcheckError(
                    f"the grids' options for {name} differ, {options} and {choices[name]}, so a cell would be lost"
                )
        return grid(
            lambda **chosen: function(*(each.cells[tuple(chosen[name] for name in each.choices)] for each in grids)),
            **choices,
        )

    def each(self, names: Names | Circuit) -> dict[str, Grid]:
        parts = names.edges if isinstance(names, Circuit) else parse_names(names)
        return {str(part): self.map(operator.itemgetter(str(part))) for part in parts}

    def __sub__(self, other: Grid) -> Grid:
        return self.map(operator.sub, other)


def grid(function: Callable[..., Any], /, **choices: Iterable[Any]) -> Grid:
    """Call `function` with every combination of the choices."""
    options = {name: tuple(values) for name, values in choices.items()}
    if not options or not all(options.values()):
        raise CircuitcheckError("a grid needs at least one choice, and every choice at least one option")
    cells = {chosen: function(**dict(zip(options, chosen, strict=True))) for chosen in product(*options.values())}
    return Grid(options, cells)


def bos_grid(prompts: PromptSet, function: Callable[..., Any], /, **choices: Iterable[Any]) -> Grid:
    """`function(prompts, ...)` with and without the BOS token, crossed with any other choices."""
    return grid(lambda bos, **chosen: function(prompts.with_bos(bos), **chosen), bos=(True, False), **choices)


@takes_model_and_prompts
def score_grid(model: Model, prompts: PromptSet, ablated: Parts | None = None, *, reference: Reference = None) -> Grid:
    """BOS or not × logit or probability difference, and with `ablated` heads also × zero, mean or resample."""

    def score(bos: bool, metric: str, method: str = "") -> Measurement:
        edit = None if ablated is None else ablate(ablated, method, reference=reference)
        return measure(model, prompts.with_bos(bos), metric, edit)

    return grid(score, bos=_bos_options(model), **({} if ablated is None else {"method": METHODS}), metric=METRICS)


@takes_model_and_prompts
def ablation_grid(model: Model, prompts: PromptSet, heads: Parts, *, reference: Reference = None) -> Grid:
    """The change that ablation makes, over all the choices of `score_grid`."""
    change = score_grid(model, prompts, heads, reference=reference) - score_grid(model, prompts)
    return change.map(lambda cell: cell.labelled(f"change from ablating {Circuit(heads)}"))


@takes_model_and_prompts
def patching_grid(
    model: Model, prompts: PromptSet, heads: Names | Circuit, corruptions: Sequence[str] = ()
) -> dict[str, Grid]:
    """Each head's or edge's patching effect: BOS or not × restoring or corrupting × logit or probability difference.

    `corruptions` names further columns of corrupted prompts to cross with the prompts' own. Pairs that do not line up
    are left out of a cell, and the report counts them.
    """

    @cache
    def pairs(corruption: str) -> PromptSet:
        return drop_unpatchable(model, prompts if corruption == "corrupted" else prompts.corrupted_by(corruption))

    def effects(bos: bool, corruption: str, direction: str, metric: str) -> Measurement:
        return patch_heads(model, pairs(corruption).with_bos(bos), heads, direction=direction, metric=metric)

    corruption = ("corrupted", *corruptions)
    return grid(effects, bos=_bos_options(model), corruption=corruption, direction=DIRECTIONS, metric=METRICS).each(
        heads
    )


def _bos_options(model: Model) -> tuple[bool, ...]:
    """A BOS is no reasonable choice for a model whose prompts never start with one."""
    return (True, False) if model.tokeniser.start else (False,)
