"""Scoring a model's edges, by gradients or by patching each."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from circuitcheck.core.circuit import Circuit, Parts
from circuitcheck.core.circuit_files import write_graph
from circuitcheck.core.errors import CircuitcheckError, PromptError
from circuitcheck.core.interventions import patch
from circuitcheck.core.numbers import numbers as finite_numbers
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.measures.arguments import takes_model_and_prompts
from circuitcheck.measures.edge_scores import EdgeScores
from circuitcheck.measures.patching import patch_heads
from circuitcheck.measures.queries import edge_numbers, query
from circuitcheck.measures.scoring import METRICS, Metric, better
from circuitcheck.prompts.twins import matches
lazy from circuitcheck.engine.model import Model

_METHODS = {"eap": "EAP", "eap-ig": "EAP-IG", "exact": "exact patching"}
_MOST_VALUES = 2**22
"""Of prompts × edges at once, and of groups × edges that are kept."""
_FEWEST_GROUPS, _MOST_GROUPS = 16, 128
_PATCHED_AT_ONCE = 128


@takes_model_and_prompts
def score_edges(
    model: Model,
    prompts: PromptSet,
    method: str = "eap-ig",
    *,
    metric: Metric = "logit",
    edges: Parts | None = None,
    steps: int = 5,
) -> EdgeScores:
    """How much the metric would fall if each edge, or each of `edges`, alone carried the corrupted twin's value.

    "exact" patches them one by one. "eap" takes a linear estimate from the clean run's gradient, and "eap-ig" from the
    mean gradient of `steps` runs between the twin's embeddings and the prompt's (Hanna et al. 2024).
    """
    if method not in _METHODS:
        raise CircuitcheckError(f"unknown method {method!r}; expected one of {', '.join(_METHODS)}")
    if not isinstance(steps, int) or steps < 1:
        raise CircuitcheckError(f"steps must be a whole number from 1, found {steps!r}")
    numbers = np.arange(len(model.graph)) if edges is None else edge_numbers(model, Circuit(edges))
    matches(model.tokeniser, prompts)
    if method == "exact":
        pieces = _patched(model, prompts, numbers, metric)
    else:
        fractions = (1.0,) if method == "eap" else tuple(step / steps for step in range(steps))
        pieces = _estimated(model, prompts, numbers, _with_gradient(model, prompts, method, metric), fractions)

    first_half: frozenset[str] = frozenset()
    with suppress(PromptError):  # They cannot be split.
        first_half = frozenset(prompts.halves()[0].texts)
    clusters = np.unique(prompts.clusters, return_inverse=True)[1]
    n_groups = min(clusters.max() + 1, np.clip(_MOST_VALUES // len(numbers), _FEWEST_GROUPS, _MOST_GROUPS))
    sides, groups = np.array([text not in first_half for text in prompts.texts], int), clusters % n_groups
    sums, counts = np.zeros((2, n_groups, len(numbers)), np.float32), np.zeros((2, n_groups))
    np.add.at(counts, (sides, groups), 1)
    for rows, columns, values in pieces:
        for row, own in zip(rows, finite_numbers(values, prompts.take(rows)), strict=True):
            sums[sides[row], groups[row], columns] += own
    again = partial(score_edges, model, method=method, metric=metric, edges=edges, steps=steps)
    return EdgeScores(model.graph, numbers, sums, counts, prompts, first_half, _METHODS[method], metric, again)


def save_circuit(circuit: Parts, file: str | os.PathLike[str], model: Model | None = None) -> None:
    """Write edges as the JSON of EAP-IG and MIB. `model` is needed unless they came from its scores."""
    circuit = Circuit(circuit)
    if model:
        edge_numbers(model, circuit)
    if not ((graph := model.graph if model else circuit.graph) and graph.d_model and circuit.edges):
        raise CircuitcheckError(f"the file holds the model's shape, so saving {circuit} needs edges and model=")
    write_graph(graph, circuit, file)


Pieces = Iterator[tuple[list[int], slice, np.ndarray]]
"""Some prompts, some of the edges, and their [prompt, edge] scores."""


def _estimated(
    model: Model, prompts: PromptSet, numbers: np.ndarray, metric: str, fractions: tuple[float, ...]
) -> Pieces:
    for rows in _in_pieces(prompts, len(model.graph)):
        asked = query(model, prompts.take(rows), [patch("input->logits", "corrupt")])
        effects = model.executor(asked.cases, asked.job).edge_effects(metric, fractions)
        yield rows, slice(None), effects[:, numbers] * better(metric)


def _patched(model: Model, prompts: PromptSet, numbers: np.ndarray, metric: Metric) -> Pieces:
    for rows in _in_pieces(prompts, _PATCHED_AT_ONCE * model.graph.d_model // 8):
        some = prompts.take(rows)
        for start in range(0, len(numbers), _PATCHED_AT_ONCE):
            edges = model.graph.edges(numbers[columns := slice(start, start + _PATCHED_AT_ONCE)])
            yield rows, columns, patch_heads(model, some, edges, direction="corrupt", metric=metric).values


def _in_pieces(prompts: PromptSet, values_each: int) -> list[list[int]]:
    """Like prompts together, since they share their first rows."""
    order = sorted(range(len(prompts)), key=prompts.texts.__getitem__)
    count = min(-(-len(order) * values_each // _MOST_VALUES), len(order))
    return [some.tolist() for some in np.array_split(order, count)]


def _with_gradient(model: Model, prompts: PromptSet, method: str, metric: Metric) -> str:
    if not isinstance(metric, str) or metric not in METRICS:
        raise CircuitcheckError(f"{method} takes the metrics {', '.join(METRICS)}; for your own, use 'exact'")
    if metric == "kl" and method == "eap":
        raise CircuitcheckError("KL divergence has no gradient on the clean run, where eap takes it; use 'eap-ig'")
    if metric == "log_probability":
        for row, answers in zip(prompts, model.tokeniser.continuations(prompts), strict=True):
            answers._replace(incorrect=()).single(row, method)
    elif metric != "kl":
        model.tokeniser.answers(prompts, f"{method} of a {METRICS[metric].label}")
    return metric
