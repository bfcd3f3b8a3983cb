"""Questions about a circuit: is it enough, is it needed, does it hold on new prompts?"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from circuitcheck.core.circuit import Circuit, Parts, Roles
from circuitcheck.core.interventions import Reference, ablate, only, patch
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.measures.arguments import takes_model_and_prompts
from circuitcheck.measures.edge_scores import EdgeScores, Stability
from circuitcheck.measures.patching import patch_effect
from circuitcheck.measures.predictions import measure, measure_each
from circuitcheck.measures.queries import Query, plain_cases
from circuitcheck.measures.scoring import Metric, Scorer, better
from circuitcheck.stats.samples import SEED, Statistic, ratio
lazy from circuitcheck.engine.model import Model

_NOTHING = Circuit.of(())


@takes_model_and_prompts
def ablation_effect(
    model: Model,
    prompts: PromptSet,
    parts: Parts,
    method: str = "zero",
    *,
    at: Roles | None = None,
    reference: Reference = None,
    metric: Metric = "logit",
) -> Measurement:
    """The metric with the parts ablated, minus without."""
    edit = ablate(parts, method, at=at, reference=reference)
    return (measure(model, prompts, metric, edit) - measure(model, prompts, metric)).labelled(f"change with {edit}")


@takes_model_and_prompts
def sufficiency(
    model: Model,
    prompts: PromptSet,
    circuit: Parts,
    method: str = "mean",
    *,
    reference: Reference = None,
    metric: Metric = "logit",
) -> Statistic:
    """The share of the behaviour that the circuit keeps when it runs alone: (circuit − empty) / (intact − empty).

    "Empty" is the run with the circuit ablated too, so whatever survives every ablation is credited to no circuit.
    """
    alone = only(circuit, method, reference=reference)
    intact, kept, empty = (measure(model, prompts, metric, each) for each in (None, alone, alone.on(_NOTHING)))
    share = ratio((kept - empty).labelled("circuit − empty"), (intact - empty).labelled("intact − empty"))
    return replace(share, label=f"share of the {intact.label} kept with {alone}")


@takes_model_and_prompts
def necessity(
    model: Model,
    prompts: PromptSet,
    circuit: Parts,
    method: str = "mean",
    *,
    reference: Reference = None,
    metric: Metric = "logit",
) -> Statistic:
    """The share of the behaviour that is lost without the circuit: (intact − without) / (intact − empty)."""
    circuit = Circuit(circuit)
    edit, emptied = (
        ablate(circuit, method, reference=reference),
        only(circuit, method, reference=reference).on(_NOTHING),
    )
    intact, without, empty = (measure(model, prompts, metric, each) for each in (None, edit, emptied))
    share = ratio((intact - without).labelled("intact − without it"), (intact - empty).labelled("intact − empty"))
    return replace(share, label=f"share of the {intact.label} lost with {edit}")


@takes_model_and_prompts
def minimality(
    model: Model,
    prompts: PromptSet,
    circuit: Parts,
    method: str = "mean",
    *,
    reference: Reference = None,
    metric: Metric = "logit",
    parts: Parts | None = None,
) -> dict[str, Measurement]:
    """For each of its parts or edges, or of those in `parts`, how much the circuit, running alone, loses without it.

    For a circuit of edges, `parts` may also be its `.nodes`.
    """
    circuit = Circuit(circuit)
    alone, named = only(circuit, method, reference=reference), Circuit(circuit if parts is None else parts)
    tested = named.edges or named.parts
    scores = measure_each(model, prompts, metric, [alone, *(alone.on(circuit.without(part)) for part in tested)])
    label = f"loss without it, with {alone}"
    return {
        str(part): ((scores[:, 0] - scores[:, at]) * better(metric)).labelled(label, scores.unit)
        for at, part in enumerate(tested, 1)
    }


@takes_model_and_prompts
def restored_share(
    model: Model, prompts: PromptSet, parts: Parts, *, at: Roles | None = None, metric: Metric = "logit"
) -> Statistic:
    """The share of the gap between the corrupted and the clean run that restoring the parts together closes."""
    edit = patch(parts, at=at)
    clean, corrupted = (measure(model, prompts, metric, corrupted=each) for each in (False, True))
    gap = ((clean - corrupted) * better(metric)).labelled(f"clean − corrupted {clean.label}", clean.unit)
    share = ratio(patch_effect(model, prompts, edit, metric), gap)
    return replace(share, label=f"share of the gap closed with {edit}")


@dataclass(frozen=True)
class Discovery:
    parts: Any
    """Their names, best first; or for edges, a `Circuit`."""
    held_out: PromptSet
    """Prompts that share no cluster or other sampled level with those that chose them."""
    stability: Stability | None = None
    """For edges: how far the choice would change with other prompts."""


def discover(
    scores: Measurement | EdgeScores, count: int, *, test_on: PromptSet | None = None, seed: int = SEED
) -> Discovery:
    """Pick the `count` best heads or edges on one of the prompts' `halves`, and hand back the other to test them on.

    `test_on` is the whole set, if `scores` was measured on a subset or on `halves()[0]`.
    """
    whole = test_on or scores.prompts
    first, second = whole.halves(seed)
    own, held_out = scores.on(first), second.named(f"{whole.name}, held-out half")
    return Discovery(own.top(count), held_out, own.stability(count) if isinstance(own, EdgeScores) else None)


@takes_model_and_prompts
def untrained_logit_diff(model: Model, prompts: PromptSet, networks: int = 8, seed: int = SEED) -> Measurement:
    """Logit difference under random weights, for a negative control.

    One random network can favour an answer on every prompt, by luck. So the clusters are shared out among several
    networks, and the networks become the clusters.
    """
    number = {cluster: index % networks for index, cluster in enumerate(sorted(set(prompts.clusters)))}
    network_of = np.array([number[cluster] for cluster in prompts.clusters])
    values = np.zeros(len(prompts))
    for network in sorted(set(number.values())):
        share = np.flatnonzero(network_of == network)
        some = prompts.take(share)
        found = Scorer(model, some, Query(plain_cases(model, some)), seed * networks + network).measure("logit")
        values[share] = found.values[:, 0]
    # The networks are the sample here; what the prompts share is no source of a preference.
    rows = (
        replace(row, columns={**row.columns, "network": str(at)}) for row, at in zip(prompts, network_of, strict=True)
    )
    shared_out = replace(prompts, rows=tuple(rows)).sampling("network")
    label = "logit difference with random weights"
    return Measurement(values, shared_out, label, "logits", rounding=model.rounding, origin=found.origin)
