"""Questions about a set of heads: is it special, is it enough, is each one needed, does it hold on new prompts?"""

from __future__ import annotations

import math
import random
from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from circuitcheck.errors import CircuitcheckError
from circuitcheck.interventions import Roles, ablate, patch
from circuitcheck.measurement import Measurement
from circuitcheck.parts import Names, Part, all_heads
from circuitcheck.patching import patch_effect
from circuitcheck.predictions import logit_diff, measure, measure_each
from circuitcheck.prompts.sets import PromptSet
from circuitcheck.queries import checked_heads, plain_items
from circuitcheck.stats.samples import SEED, Statistic, ratio

if TYPE_CHECKING:
    from circuitcheck.engine.model import Model

RANDOM_SETS = 199


def ablation_effect(
    model: Model, prompts: PromptSet, parts: Names, method: str = "zero", *, at: Roles | None = None
) -> Measurement:
    """Logit difference with the parts ablated, minus without."""
    edit = ablate(parts, method, at=at)
    return (logit_diff(model, prompts, edit) - logit_diff(model, prompts)).labelled(f"change with {edit}")


@dataclass(frozen=True)
class Chance:
    drop: Measurement
    """How much ablating the heads lowers the logit difference."""
    null: np.ndarray
    """[random set]: the mean of the same for each random set."""


def chance(
    model: Model,
    prompts: PromptSet,
    heads: Names,
    method: str = "zero",
    *,
    at: Roles | None = None,
    sets: int = RANDOM_SETS,
    seed: int = SEED,
) -> Chance:
    """Ablate the heads, and `sets` other sets with as many heads in the same layers."""
    edit = ablate(checked_heads(model, heads), method, at=at)
    rivals = [replace(edit, parts=parts) for parts in random_head_sets(edit.parts, model.n_heads, sets, seed)]
    drops = logit_diff(model, prompts) - measure_each(model, prompts, "logit", [edit, *rivals])
    return Chance(drops[:, 0].labelled(f"drop with {edit}"), drops.mean()[1:])


def random_head_sets(heads: tuple[Part, ...], n_heads: int, count: int, seed: int) -> list[tuple[Part, ...]]:
    """Distinct sets other than `heads`. They may overlap it: leaving those out would make the p-value too small."""
    per_layer = sorted(Counter(head.layer for head in heads).items())
    others = math.prod(math.comb(n_heads, size) for _, size in per_layer) - 1
    if others < count:
        raise CircuitcheckError(
            f"only {others} other sets have as many heads in the same layers, not {count}; pass sets={others} "
            "(a pass needs at least 39), or rank single heads with evidence.in_top"
        )
    generator, drawn = random.Random(seed), dict.fromkeys([tuple(sorted(heads))])
    while len(drawn) <= count:
        units = [(layer, sorted(generator.sample(range(n_heads), size))) for layer, size in per_layer]
        drawn[tuple(Part(layer, "z", unit) for layer, chosen in units for unit in chosen)] = None
    return list(drawn)[1:]


def sufficiency(model: Model, prompts: PromptSet, heads: Names) -> Statistic:
    """The share of the logit difference that is kept when every other head is mean-ablated."""
    share = ratio(_alone(model, prompts, checked_heads(model, heads)), logit_diff(model, prompts))
    return replace(share, label="share of the logit difference kept by these heads alone")


def minimality(model: Model, prompts: PromptSet, heads: Names) -> dict[str, Measurement]:
    """For each head, how much logit difference the circuit, running alone, loses without it."""
    circuit = checked_heads(model, heads)
    whole = _alone(model, prompts, circuit)
    return {
        str(head): (whole - _alone(model, prompts, tuple(set(circuit) - {head}))).labelled("loss without it")
        for head in circuit
    }


def restored_share(model: Model, prompts: PromptSet, parts: Names, *, at: Roles | None = None) -> Statistic:
    """The share of the gap between the corrupted and the clean run that restoring the parts together closes."""
    edit = patch(parts, at=at)
    gap = logit_diff(model, prompts) - measure(model, prompts, "logit", corrupted=True)
    share = ratio(patch_effect(model, prompts, edit), gap.labelled("clean − corrupted logit difference"))
    return replace(share, label=f"share of the gap closed with {edit}")


@dataclass(frozen=True)
class Discovery:
    parts: list[str]
    """Best first."""
    held_out: PromptSet
    """Prompts from clusters that had no say in choosing them."""


def discover(scores: Measurement, count: int, *, test_on: PromptSet | None = None, seed: int = SEED) -> Discovery:
    """Pick the `count` best heads on one half of the clusters, and hand back the other half to test them on.

    `test_on` is a larger set with the same clusters, if `scores` was measured on a subset or on `halves()[0]`.
    """
    whole = test_on or scores.prompts
    first, second = whole.halves(seed)
    return Discovery(scores.on(first).top(count), second.named(f"{whole.name}, held-out half"))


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
        executor = model.executor.randomised(seed * networks + network)
        values[share] = executor.scores(plain_items(model, prompts.take(share)), None, "logit")[:, 0]
    rows = tuple(replace(row, cluster=f"network {index}") for row, index in zip(prompts, network_of, strict=True))
    return Measurement(values, replace(prompts, rows=rows), "logit difference with random weights", "logits")


def _alone(model: Model, prompts: PromptSet, heads: tuple[Part, ...]) -> Measurement:
    others = [head for head in all_heads(model.n_layers, model.n_heads) if head not in heads]
    return logit_diff(model, prompts, ablate(others, "mean") if others else None).labelled("logit difference, alone")
