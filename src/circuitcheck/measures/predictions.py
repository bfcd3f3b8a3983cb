"""What a model predicts, with or without an intervention. Every result has one row per prompt."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from circuitcheck.core.circuit import Roles
from circuitcheck.core.errors import CircuitcheckError, PromptError
from circuitcheck.core.interventions import Intervention, checked
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.origins import Origin
from circuitcheck.core.prompt import Prompt
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.engine.jobs import Case
from circuitcheck.measures.arguments import takes_model_and_prompts
from circuitcheck.measures.queries import query
from circuitcheck.prompts.roles import twin_problems

if TYPE_CHECKING:
    from circuitcheck.engine.model import Model

METRICS = {"logit": ("logit difference", "logits"), "probability": ("probability difference", "probability")}


@dataclass(frozen=True)
class Scored:
    """What a user's metric is told about the prompt that it scores."""

    row: Prompt
    tokens: list[int]
    correct: list[int]
    incorrect: list[int]


Metric = str | Callable[[Any, Scored], Any]
"""Either "logit", "probability", or a function of the last token's logits and the prompt."""


@takes_model_and_prompts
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
    if corrupted and checked(intervention).edits:
        raise CircuitcheckError("corrupted=True cannot be combined with an ablation or a patch")
    found = measure_each(model, prompts, metric, [checked(intervention)], corrupted)[:, 0]
    return found.labelled(_under(f"corrupted {found.label}" if corrupted else found.label, intervention))


def measure_each(
    model: Model, prompts: PromptSet, metric: Metric, interventions: Sequence[Intervention], corrupted: bool = False
) -> Measurement:
    """[prompt, intervention], in shared batches. They may differ only in their parts and receivers."""
    if callable(metric):
        label, unit = getattr(metric, "__name__", "metric").strip("<>").replace("_", " "), ""
    elif metric in METRICS:
        label, unit = METRICS[metric]
    else:
        raise CircuitcheckError(f"unknown metric {metric!r}; expected {', '.join(METRICS)} or a function")
    values, origin = _scores(model, prompts, interventions, metric, corrupted)
    if metric == "probability":  # An error in a logit moves a probability in proportion to its size.
        values, scale = values[..., 0] - values[..., 1], values.sum(-1)
    else:
        # Of your own metric only the size is known: about 1 is taken as logits, and less as a probability.
        scale = 1 if metric == "logit" else np.maximum(abs(values).clip(0.01, 1), abs(values) / 10)
    return Measurement(values, prompts, label, unit, rounding=model.rounding * scale, origin=origin)


@takes_model_and_prompts
def logit_diff(model: Model, prompts: PromptSet, intervention: Intervention | None = None) -> Measurement:
    """logit(correct) − logit(incorrect) at the last token; for sets, the log ratio of their summed probabilities."""
    return measure(model, prompts, "logit", intervention)


@takes_model_and_prompts
def prob_diff(model: Model, prompts: PromptSet, intervention: Intervention | None = None) -> Measurement:
    """P(correct) − P(incorrect) at the last token, each summed over its set."""
    return measure(model, prompts, "probability", intervention)


@takes_model_and_prompts
def top_token(model: Model, prompts: PromptSet, intervention: Intervention | None = None) -> Measurement:
    """The likeliest next token of the whole vocabulary, as text."""
    top = _top_ids(model, prompts, intervention)
    return replace(top, values=np.array([model.tokeniser.decode(token) for token in top.values.tolist()], object))


@takes_model_and_prompts
def accuracy(model: Model, prompts: PromptSet, intervention: Intervention | None = None) -> Measurement:
    """Whether the likeliest token of the whole vocabulary is a correct answer."""
    correct = [answers.correct for answers in model.tokeniser.answers(prompts)]
    return _top_ids(model, prompts, intervention).isin(correct).labelled(_under("accuracy", intervention))


@takes_model_and_prompts
def drop_unpatchable(model: Model, prompts: PromptSet, at: Roles | None = None) -> PromptSet:
    """Leave out pairs that are identical, differ in token length, or do not line up `at` some roles.

    The report counts them.
    """

    def without(some: PromptSet, problems: Sequence[str | None]) -> PromptSet:
        if not (kept := [index for index, problem in enumerate(problems) if not problem]):
            raise PromptError(f"{some.name}: no pair can be patched; in {some[0].place}, {problems[0]}")
        return replace(some.take(kept), dropped=some.dropped + len(some) - len(kept))

    pairs = without(prompts, model.tokeniser.pair_problems(prompts))
    return pairs if at is None else without(pairs, twin_problems(model.tokeniser, pairs, at))


def _scores(
    model: Model, prompts: PromptSet, interventions: Sequence[Intervention], metric: Metric, corrupted: bool = False
) -> tuple[np.ndarray, Origin]:
    def score(logits: Any, case: Case) -> float:
        row = prompts[case.number]
        value = metric(logits, Scored(row, list(case.tokens), *map(list, case.answers)))  # type: ignore[operator]
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise CircuitcheckError(f"{row.place}: the metric gave {value!r:.60}, not one number") from None

    executor = query(model, prompts, interventions, corrupted)
    return executor.scores(score if callable(metric) else metric).astype(float), executor.origin


def _top_ids(model: Model, prompts: PromptSet, intervention: Intervention | None) -> Measurement:
    values, origin = _scores(model, prompts, [checked(intervention)], "top")
    tokens, leads = values[:, 0].T
    if np.isnan(leads).any():
        raise PromptError(f"{prompts[int(np.isnan(leads).argmax())].place}: the model's logits are NaN")
    label = _under("top token", intervention)
    return Measurement(tokens.astype(int), prompts, label, rounding=leads <= model.rounding, origin=origin)


def _under(label: str, intervention: Intervention | None) -> str:
    return f"{label} with {intervention}" if intervention else label
