"""Activation patching: sweeps over parts, direct paths, and a quick linear screen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from circuitcheck.core.circuit import Circuit, Roles, role_names
from circuitcheck.core.edges import are_edges
from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.interventions import DIRECTIONS, Edit, Intervention, checked, patch
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.parts import HEAD_INPUTS, Names, Part, parse_parts
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.measures.arguments import takes_model_and_prompts
from circuitcheck.measures.predictions import measure_each
from circuitcheck.measures.queries import query
from circuitcheck.measures.scoring import Metric, better
lazy from circuitcheck.engine.model import Model

_KINDS = {"output": "z"}
_TRACED = {"resid": "resid", "attention": "attn", "mlp": "mlp"}


@takes_model_and_prompts
def patch_effect(model: Model, prompts: PromptSet, edit: Intervention, metric: Metric = "logit") -> Measurement:
    """How far a patch moves its run toward the other: patched − corrupted, or, if it corrupts, clean − patched.

    Ablations and hooks that are added to the patch act in both runs.
    """
    return _effects(model, prompts, [edit], [], metric, ()).labelled(f"effect of {edit}")


@takes_model_and_prompts
def patch_heads(
    model: Model,
    prompts: PromptSet,
    heads: Any = None,
    *,
    site: str = "output",
    direction: str = "restore",
    at: Roles | None = None,
    to: Names | None = None,
    metric: Metric = "logit",
) -> Measurement:
    """The `patch_effect` of each head alone: [prompt, layer, head], or [prompt, part] for the parts or edges named.

    `site` is what is patched in a sweep of all heads: "output", "pattern", "q", "k" or "v".
    With `to`, only the direct path to the logits or to those inputs is patched, from every earlier layer.
    """
    if site not in ("output", "pattern", *HEAD_INPUTS) or (heads is not None and site != "output"):
        raise CircuitcheckError(f"site={site!r}: expected output, pattern, q, k or v, or else names like L7H3.pattern")
    if (named := Circuit(heads) if isinstance(heads, Circuit) or are_edges(heads) else None) and named.edges:
        edits = [patch(named.with_edges([edge]), direction, at=at, to=to) for edge in named.edges]
        return _effects(model, prompts, edits, list(map(str, named.edges)), metric, (len(edits),))
    layers = model.n_layers if to is None or to == "logits" else min(part.layer for part in parse_parts(to))
    if heads is None:
        parts = [
            part for part in model.layout.parts(_KINDS.get(site, site), "a sweep over heads") if part.layer < layers
        ]
    else:
        parts = list(parse_parts(heads))
    shape = (-1, model.n_heads) if heads is None else (len(parts),)
    return _effects(model, prompts, [patch(part, direction, at=at, to=to) for part in parts], parts, metric, shape)


@takes_model_and_prompts
def patch_mlps(
    model: Model, prompts: PromptSet, *, direction: str = "restore", at: Roles | None = None, metric: Metric = "logit"
) -> Measurement:
    """[prompt, layer]: the `patch_effect` of each MLP alone."""
    mlps = model.layout.parts("mlp", "a sweep over MLPs")
    return patch_heads(model, prompts, mlps, direction=direction, at=at, metric=metric)


@takes_model_and_prompts
def trace(
    model: Model,
    prompts: PromptSet,
    at: Roles,
    site: str = "resid",
    *,
    direction: str = "restore",
    metric: Metric = "logit",
) -> Measurement:
    """[prompt, layer, role]: the `patch_effect` of each layer's "resid", "attention" or "mlp", at each role alone.

    A cell is named like "L6RESID@subject", which `patch` and `ablate` take too.
    """
    if site not in _TRACED:
        raise CircuitcheckError(f"cannot trace {site!r}; expected {', '.join(_TRACED)}")
    roles, present = (
        tuple(dict.fromkeys(role_names(at))),
        model.layout.parts("z" if site == "attention" else site, "a trace"),
    )
    parts = [Part(layer, _TRACED[site]) for layer in sorted({part.layer for part in present})]
    edits = [patch(part, direction, at=[role]) for part in parts for role in roles]
    names = [f"{part}@{role}" for part in parts for role in roles]
    return _effects(model, prompts, edits, names, metric, (len(parts), len(roles)))


@takes_model_and_prompts
def patch_receivers(
    model: Model,
    prompts: PromptSet,
    sender: Names,
    into: str,
    *,
    direction: str = "restore",
    at: Roles | None = None,
    metric: Metric = "logit",
) -> Measurement:
    """[prompt, later layer, head]: the direct path from `sender` into each later head's "q", "k" or "v"."""
    if into not in HEAD_INPUTS:
        raise CircuitcheckError(f"unknown input {into!r}; expected q, k or v")
    senders = parse_parts(sender)
    after = max(part.layer for part in senders)
    receivers = [part for part in model.layout.parts(into, "path patching") if part.layer > after]
    edits = [patch(senders, direction, at=at, to=receiver) for receiver in receivers]
    return _effects(model, prompts, edits, receivers, metric, (-1, model.n_heads))


@takes_model_and_prompts
def screen(model: Model, prompts: PromptSet, units: str = "heads", *, at: Roles | None = None) -> Measurement:
    """[prompt, layer, unit]: attribution patching, a first-order estimate of restoring each head or neuron.

    It costs about three forward passes in all. It is approximate: confirm what it finds with `patch_effect`.
    """
    kinds = {"heads": "z", "neurons": "neuron"}
    if units not in kinds:
        raise CircuitcheckError(f"cannot screen {units!r}; expected heads or neurons")
    parts = model.layout.parts(kinds[units], f"a screen of {units}")
    model.tokeniser.answers(prompts, "a screen")
    asked = query(model, prompts, [patch(parts[0], at=at)])
    executor = model.executor(asked.cases, asked.job)
    values, names = executor.linear_effects(kinds[units]), tuple(map(str, parts))
    return Measurement(
        values, prompts, "estimated patching effect", "logits", names, model.rounding, executor.origin | asked.origin
    )


def _effects(
    model: Model,
    prompts: PromptSet,
    edits: Sequence[Intervention],
    names: Sequence[Part | str],
    metric: Metric,
    shape: tuple[int, ...],
) -> Measurement:
    if not edits:
        raise CircuitcheckError("there is no path to patch: a receiver must be in a later layer than its sender")
    patches = [edit for edit in checked(edits[0]).edits if edit.method in DIRECTIONS]
    if not patches:
        raise CircuitcheckError(f"expected a patch(...), found {edits[0]}")
    nothing = Edit(Circuit.of(()), patches[0].method)
    unpatched = Intervention(tuple(nothing if step in patches else step for step in edits[0].steps))
    scores = measure_each(model, prompts, metric, [*edits, unpatched])
    change = (scores[:, :-1] - scores[:, -1]) * (better(metric) * (1 if patches[0].method == "restore" else -1))
    named = tuple(name if isinstance(name, str) else str(Part(*name)) for name in names)
    return replace(
        change[:, np.arange(len(edits)).reshape(shape)], label="patching effect", unit=scores.unit, names=named
    )
