"""What the same intervention does to random heads or edges, or along random directions."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from circuitcheck.core.circuit import Circuit, Parts, Roles
from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.interventions import Intervention, Reference, ablate, only
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.numbers import is_count
from circuitcheck.core.parts import Part
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.core.random_circuits import random_circuits, with_other_heads
from circuitcheck.measures.arguments import takes_model_and_prompts
from circuitcheck.measures.predictions import measure, measure_each
from circuitcheck.measures.queries import checked_heads, edge_numbers
from circuitcheck.measures.scoring import Metric, better
from circuitcheck.measures.stream import random_directions
from circuitcheck.stats.samples import SEED
from circuitcheck.stats.verdicts import stopping_point
lazy from circuitcheck.engine.model import Model

RANDOM_SETS, FEWEST_SETS = 199, 39
_FIRST_RIVALS = 24


@dataclass(frozen=True)
class Chance:
    drop: Measurement | float
    """How much the intervention lowers the metric, or raises the KL divergence; or a count, which has no prompts."""
    null: np.ndarray
    """[rival]: the mean of the same for each."""
    rivals: str = "sets"
    label: str = ""
    """For a count."""


@takes_model_and_prompts
def chance(
    model: Model,
    prompts: PromptSet,
    heads: Parts | Intervention,
    method: str | None = None,
    *,
    at: Roles | None = None,
    reference: Reference = None,
    metric: Metric = "logit",
    sets: int = RANDOM_SETS,
    seed: int = SEED,
    stop_early: bool = True,
) -> Chance:
    """Ablate the heads (by zero), and `sets` other sets with as many heads in the same layers, at the same roles.

    A direction's rivals are random directions with the activations' covariance. In place of what to ablate, one
    intervention can be given, such as `steer(direction, -2)`. With `only(circuit)`, what is compared is how much each
    keeps alone, and its MLPs are in every rival. Edges always run alone, against random connected circuits of as many.

    With `stop_early`, the draws end once so many have done better that the rest could not change the verdict.
    """
    _require_sets(sets)
    if isinstance(heads, Intervention):
        edit = heads
    elif (circuit := Circuit(heads, at)).edges:
        edit = only(circuit, method or "mean", reference=reference)
    else:
        edit = ablate(circuit, method or "zero", reference=reference)
    if len(edit.steps) != 1 or not edit.edits or edit.edits[0].method == "restore":
        raise CircuitcheckError(
            f"expected one ablate(...), only(...), steer(...) or patch(..., 'corrupt'), found {edit}"
        )
    if edit.edits[0].is_of_edges and not edit.edits[0].all_other:
        raise CircuitcheckError(
            "ablating almost any connected circuit cuts the model off from its input, so none beats chance that way; "
            "give the edges themselves, or only(edges), to compare what they keep alone"
        )
    if edit is heads and (method or "zero", at, reference) != ("zero", None, None):
        raise CircuitcheckError("an intervention states its own method, roles and reference")
    kind, rivals = _rivals(model, prompts, edit.edits[0].circuit, sets, seed)
    if edit.edits[0].all_other:
        base, sign = measure(model, prompts, metric, edit.on(Circuit.of(()))), better(metric)
        label = f"gain over the empty circuit with {edit}"
    else:
        base, sign = measure(model, prompts, metric), -better(metric)
        label = f"{'drop' if better(metric) > 0 else 'rise'} with {edit}"

    def effects(edits: Iterable[Intervention], for_intervals: bool = False) -> Measurement:
        return (measure_each(model, prompts, metric, list(edits), for_intervals=for_intervals) - base) * sign

    # Measured apart, so that circuits or directions with the same rivals share those runs.
    own = effects([edit], for_intervals=True)[:, 0].labelled(label, base.unit)
    null, count = np.empty(0), _FIRST_RIVALS if stop_early else sets
    while more := list(islice(rivals, count)):
        null = np.append(null, effects(map(edit.on, more)).mean())
        if stop_early and (end := stopping_point(own.mean() + own.rounding.mean(), null, sets)):
            return Chance(own, null[:end], kind)
        # If none has done as well yet, all will probably be needed, and one large job is quicker.
        count = len(null) if (null >= own.mean()).any() else sets
    return Chance(own, null, kind)


def overlap(first: Circuit, second: Circuit, *, sets: int = RANDOM_SETS, seed: int = SEED) -> Chance:
    """How many edges two circuits share, and how many they would if the second had other heads of the same layers.

    Any two real circuits share far more than random ones do, since all lean on the same few MLPs. These rivals keep
    that, and the second's whole shape, so what is tested is whether the two use the same heads in the same way.
    """
    _require_sets(sets)
    graphs = {each.graph for each in (first, second) if isinstance(each, Circuit) and each.edges}
    if len(graphs - {None}) != 1 or not all(isinstance(each, Circuit) and each.edges for each in (first, second)):
        raise CircuitcheckError("expected two circuits of edges for one model, from scores.top(...) or a graph's file")
    (graph,) = filter(None, graphs)
    ours, theirs = graph.numbers(first.edges), graph.numbers(second.edges)
    shared = [np.isin(each, ours).sum() for each in [theirs, *with_other_heads(graph, theirs, sets, seed)]]
    return Chance(int(shared[0]), np.array(shared[1:], float), "circuits", f"edges shared by {first} and {second}")


def _require_sets(sets: int) -> None:
    if sets != 0 and not is_count(sets):
        raise CircuitcheckError(f"sets is how many random rivals to draw, found {sets!r}")


def _rivals(model: Model, prompts: PromptSet, circuit: Circuit, count: int, seed: int) -> tuple[str, Iterator[Circuit]]:
    if circuit.edges:
        graph, size = model.graph, len(edge_numbers(model, circuit))
        return "circuits", (circuit.with_edges(graph.edges(each)) for each in random_circuits(graph, size, count, seed))
    if circuit.along:
        where = min(circuit.members)[1]
        directions = random_directions(model, prompts, circuit.along, where, count, seed)
        return "directions", (Circuit(each, where) for each in directions)
    mlps = [member for member in circuit.members if member[0].kind == "mlp"]
    heads, roles = zip(*sorted(set(circuit.members) - set(mlps) or mlps), strict=True)
    drawn = random_head_sets(checked_heads(model, heads), model.n_heads, count, seed)
    return "sets", (Circuit.of([*zip(parts, roles, strict=True), *mlps]) for parts in drawn)


def other_sets(heads: Iterable[Part], n_heads: int) -> int:
    """How many have as many heads in the same layers."""
    return math.prod(math.comb(n_heads, size) for size in Counter(head.layer for head in heads).values()) - 1


def random_head_sets(heads: tuple[Part, ...], n_heads: int, count: int, seed: int) -> list[tuple[Part, ...]]:
    """Distinct sets other than `heads`. They may overlap it: leaving those out would make the p-value too small."""
    per_layer = sorted(Counter(head.layer for head in heads).items())
    if (others := other_sets(heads, n_heads)) < count:
        raise CircuitcheckError(
            f"only {others} other sets have as many heads in the same layers, not {count}; pass sets={others} "
            f"(a pass needs at least {FEWEST_SETS}), or rank single heads with evidence.in_top"
        )
    generator, drawn = random.Random(seed), dict.fromkeys([tuple(sorted(heads))])
    while len(drawn) <= count:
        units = [(layer, sorted(generator.sample(range(n_heads), size))) for layer, size in per_layer]
        drawn[tuple(Part(layer, "z", unit) for layer, chosen in units for unit in chosen)] = None
    return list(drawn)[1:]
