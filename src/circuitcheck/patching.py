"""Activation patching: sweeps over parts, direct paths, and a quick linear screen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from circuitcheck.errors import CircuitcheckError
from circuitcheck.interventions import Edit, Roles, patch
from circuitcheck.measurement import Measurement
from circuitcheck.parts import HEAD_INPUTS, Names, Part, all_heads, parse_parts
from circuitcheck.predictions import measure_each
from circuitcheck.prompts.sets import PromptSet
from circuitcheck.queries import Metric, edited_items

if TYPE_CHECKING:
    from circuitcheck.engine.model import Model


def patch_effect(model: Model, prompts: PromptSet, edit: Edit, metric: Metric = "logit") -> Measurement:
    """How far one patch moves its run toward the other: patched − corrupted, or, if it corrupts, clean − patched."""
    return _effects(model, prompts, [edit], [edit.parts[0]], metric, ()).labelled(f"effect of {edit}")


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
    template = patch("L0H0", direction, at=at, to=to)
    layers = model.n_layers if isinstance(template.to, str) else min([model.n_layers, *(p.layer for p in template.to)])
    parts = all_heads(layers, model.n_heads) if heads is None else parse_parts(heads)
    shape = (layers, model.n_heads) if heads is None else (len(parts),)
    return _effects(model, prompts, [replace(template, parts=(part,)) for part in parts], parts, metric, shape)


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
    template = patch(sender, direction, at=at)
    after = max(part.layer for part in template.parts)
    receivers = [part for part in all_heads(model.n_layers, model.n_heads, into) if part.layer > after]
    edits = [replace(template, to=(receiver,)) for receiver in receivers]
    return _effects(model, prompts, edits, receivers, metric, (model.n_layers - after - 1, model.n_heads))


def screen(model: Model, prompts: PromptSet, units: str = "heads", *, at: Roles | None = None) -> Measurement:
    """[prompt, layer, unit]: attribution patching, a first-order estimate of restoring each head or neuron.

    It costs about three forward passes in all. It is approximate: confirm what it finds with `patch_effect`.
    """
    kinds = {"heads": "z", "neurons": "neuron"}
    if units not in kinds:
        raise CircuitcheckError(f"cannot screen {units!r}; expected heads or neurons")
    values = model.executor.linear_effects(edited_items(model, prompts, patch("L0H0", at=at)), kinds[units])
    names = tuple(map(str, all_heads(values.shape[1], values.shape[2], kinds[units])))
    return Measurement(values, prompts, "estimated patching effect", "logits", names)


def _effects(
    model: Model,
    prompts: PromptSet,
    edits: Sequence[Edit],
    names: Sequence[Part],
    metric: Metric,
    shape: tuple[int, ...],
) -> Measurement:
    if not edits:
        raise CircuitcheckError("there is no path to patch: a receiver must be in a later layer than its sender")
    if edits[0].method not in ("restore", "corrupt"):
        raise CircuitcheckError(f"expected a patch(...), found {edits[0]}")
    scores = measure_each(model, prompts, metric, [replace(edits[0], parts=(), to=()), *edits])
    change = scores.values[:, 1:] - scores.values[:, :1]
    values = (change if edits[0].method == "restore" else -change).reshape(len(prompts), *shape)
    return Measurement(values, prompts, "patching effect", scores.unit, tuple(map(str, names)) if shape else ())
