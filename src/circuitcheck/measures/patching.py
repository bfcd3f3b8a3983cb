"""Activation patching: sweeps over parts, direct paths, and a quick linear screen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from circuitcheck.core.circuit import Circuit, Roles
from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.interventions import DIRECTIONS, Edit, Intervention, checked, patch
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.parts import HEAD_INPUTS, Names, Part, all_heads, parse_parts
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.measures.predictions import Metric, measure_each
from circuitcheck.measures.queries import query

if TYPE_CHECKING:
    from circuitcheck.engine.model import Model


def patch_effect(model: Model, prompts: PromptSet, edit: Intervention, metric: Metric = "logit") -> Measurement:
    """How far a patch moves its run toward the other: patched − corrupted, or, if it corrupts, clean − patched.

    Ablations and hooks that are added to the patch act in both runs.
    """
    return _effects(model, prompts, [edit], [], metric, ()).labelled(f"effect of {edit}")


def patch_heads(
    model: Model,
    prompts: PromptSet,
    heads: Names | None = None,
    *,
    direction: str = "restore",
    at: Roles | None = None,
    to: Names | None = None,
    metric: Metric = "logit",
) -> Measurement:
    """The `patch_effect` of each head alone: [prompt, layer, head], or [prompt, part] for those named.

    With `to`, only the direct path to the logits or to those inputs is patched, from every earlier layer.
    """
    layers = model.n_layers if to is None or to == "logits" else min(part.layer for part in parse_parts(to))
    parts = all_heads(layers, model.n_heads) if heads is None else parse_parts(heads)
    shape = (layers, model.n_heads) if heads is None else (len(parts),)
    return _effects(model, prompts, [patch(part, direction, at=at, to=to) for part in parts], parts, metric, shape)


def patch_mlps(
    model: Model, prompts: PromptSet, *, direction: str = "restore", at: Roles | None = None, metric: Metric = "logit"
) -> Measurement:
    """[prompt, layer]: the `patch_effect` of each MLP alone."""
    mlps = [Part(layer, "mlp") for layer in range(model.n_layers)]
    return patch_heads(model, prompts, mlps, direction=direction, at=at, metric=metric)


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
    receivers = [part for part in all_heads(model.n_layers, model.n_heads, into) if part.layer > after]
    edits = [patch(senders, direction, at=at, to=receiver) for receiver in receivers]
    return _effects(model, prompts, edits, receivers, metric, (model.n_layers - after - 1, model.n_heads))


def screen(model: Model, prompts: PromptSet, units: str = "heads", *, at: Roles | None = None) -> Measurement:
    """[prompt, layer, unit]: attribution patching, a first-order estimate of restoring each head or neuron.

    It costs about three forward passes in all. It is approximate: confirm what it finds with `patch_effect`.
    """
    kinds = {"heads": "z", "neurons": "neuron"}
    if units not in kinds:
        raise CircuitcheckError(f"cannot screen {units!r}; expected heads or neurons")
    asked = query(model, prompts, [patch("L0H0", at=at)])
    values = model.executor.linear_effects(asked.items, kinds[units])
    names = tuple(map(str, all_heads(values.shape[1], values.shape[2], kinds[units])))
    return Measurement(values, prompts, "estimated patching effect", "logits", names, model.rounding, asked.origin)


def _effects(
    model: Model,
    prompts: PromptSet,
    edits: Sequence[Intervention],
    names: Sequence[Part],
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
    change = scores[:, :-1] - scores[:, -1]
    values = (change.values if patches[0].method == "restore" else -change.values).reshape(len(prompts), *shape)
    rounding, named = change.rounding.reshape(values.shape), tuple(str(Part(*name)) for name in names)
    return Measurement(values, prompts, "patching effect", scores.unit, named, rounding, scores.origin)
