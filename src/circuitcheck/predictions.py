"""What a model predicts, with or without an intervention. Every result has one row per prompt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from circuitcheck.errors import CircuitcheckError, PromptError
from circuitcheck.interventions import Edit, Hooks, Intervention
from circuitcheck.measurement import Measurement
from circuitcheck.prompts.sets import PromptSet
from circuitcheck.queries import Metric, scores

if TYPE_CHECKING:
    from circuitcheck.engine.model import Model

METRICS = {"logit": ("logit difference", "logits"), "probability": ("probability difference", "probability")}


def measure(
    model: Model,
    prompts: PromptSet,
    metric: Metric,
    intervention: Intervention | None = None,
    *,
    corrupted: bool = False,
) -> Measurement:
    """Any metric: "logit", "probability", or your own `metric(logits, prompt)` that returns one number.

    `corrupted` scores the corrupted prompts against the clean prompts' answers.
    """
    label, unit = describe(metric)
    if corrupted and isinstance(intervention, Edit):
        raise CircuitcheckError("corrupted=True cannot be combined with an ablation or a patch")
    values = scores(model, prompts, _listed(intervention), metric, corrupted)[:, 0].astype(float)
    return Measurement(values, prompts, _under(f"corrupted {label}" if corrupted else label, intervention), unit)


def measure_each(model: Model, prompts: PromptSet, metric: Metric, edits: Sequence[Edit]) -> Measurement:
    """[prompt, edit], in shared batches. The edits may differ only in their parts and receivers."""
    label, unit = describe(metric)
    return Measurement(scores(model, prompts, edits, metric).astype(float), prompts, label, unit)


def logit_diff(model: Model, prompts: PromptSet, intervention: Intervention | None = None) -> Measurement:
    """logit(correct) − logit(incorrect) at the last token; for sets, the log ratio of their summed probabilities."""
    return measure(model, prompts, "logit", intervention)


def prob_diff(model: Model, prompts: PromptSet, intervention: Intervention | None = None) -> Measurement:
    """P(correct) − P(incorrect) at the last token, each summed over its set."""
    return measure(model, prompts, "probability", intervention)


def top_token(model: Model, prompts: PromptSet, intervention: Intervention | None = None) -> Measurement:
    """The likeliest next token of the whole vocabulary, as text."""
    top = _top_ids(model, prompts, intervention)
    return replace(top, values=np.array([model.tokeniser.decode(token) for token in top.values.tolist()], object))


def accuracy(model: Model, prompts: PromptSet, intervention: Intervention | None = None) -> Measurement:
    """Whether the likeliest token of the whole vocabulary is a correct answer."""
    correct = [answers.correct for answers in model.tokeniser.answers(prompts)]
    return _top_ids(model, prompts, intervention).isin(correct).labelled(_under("accuracy", intervention))


def drop_unpatchable(model: Model, prompts: PromptSet) -> PromptSet:
    """Leave out pairs that are identical or differ in token length. The report counts them."""
    kept = [index for index, problem in enumerate(model.tokeniser.pair_problems(prompts)) if not problem]
    if not kept:
        raise PromptError(f"{prompts.name}: every clean and corrupted pair is identical or differs in token length")
    return replace(prompts.take(kept), dropped=prompts.dropped + len(prompts) - len(kept))


def describe(metric: Metric) -> tuple[str, str]:
    """A metric's label and unit."""
    if callable(metric):
        return getattr(metric, "__name__", "metric").strip("<>").replace("_", " "), ""
    if metric not in METRICS:
        raise CircuitcheckError(f"unknown metric {metric!r}; expected {', '.join(METRICS)} or a function")
    return METRICS[metric]


def _top_ids(model: Model, prompts: PromptSet, intervention: Intervention | None) -> Measurement:
    tokens = scores(model, prompts, _listed(intervention), "top")[:, 0]
    if tokens.min() < 0:
        raise PromptError(f"{prompts[int(tokens.argmin())].place}: the model's logits are NaN")
    return Measurement(tokens, prompts, _under("top token", intervention))


def _listed(intervention: Intervention | None) -> list[Edit] | Hooks | None:
    if not isinstance(intervention, Edit | Hooks | None):
        raise CircuitcheckError(f"expected ablate(...), patch(...) or hook(...), found {intervention!r:.60}")
    return [intervention] if isinstance(intervention, Edit) else intervention


def _under(label: str, intervention: Intervention | None) -> str:
    return f"{label} with {intervention}" if intervention else label
