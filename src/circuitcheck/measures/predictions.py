"""What a model predicts, with or without an intervention. Every result has one row per prompt."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from circuitcheck.core.circuit import Roles
from circuitcheck.core.errors import CircuitcheckError, PromptError
from circuitcheck.core.interventions import Intervention, checked
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.measures.arguments import takes_model_and_prompts
from circuitcheck.measures.queries import query
from circuitcheck.measures.reference_error import with_reference_error
from circuitcheck.measures.scoring import Metric, Scorer
from circuitcheck.prompts.twins import pair_problems
lazy from circuitcheck.engine.model import Model


@takes_model_and_prompts
def measure(
    model: Model,
    prompts: PromptSet,
    metric: Metric,
    intervention: Intervention | None = None,
    *,
    corrupted: bool = False,
) -> Measurement:
    """Any metric: "logit", "probability", "log_probability", "kl", or your own `metric(logits, prompt)`.

    "kl" is KL(intact ‖ this run) over the whole vocabulary at the last token; intact is the clean prompt, unedited.
    `corrupted` scores the corrupted prompts against the clean prompts' answers.
    """
    if corrupted and checked(intervention).edits:
        raise CircuitcheckError("corrupted=True cannot be combined with an ablation or a patch")
    found = measure_each(model, prompts, metric, [checked(intervention)], corrupted)[:, 0]
    return found.labelled(_under(f"corrupted {found.label}" if corrupted else found.label, intervention))


def measure_each(
    model: Model,
    prompts: PromptSet,
    metric: Metric,
    interventions: Sequence[Intervention],
    corrupted: bool = False,
    *,
    for_intervals: bool = True,
) -> Measurement:
    """[prompt, intervention], in shared batches. They may differ only in their parts, directions and receivers."""
    asked = query(model, prompts, interventions, corrupted)
    found = Scorer(model, prompts, asked).measure(metric)
    # A user's hook may keep what it sees, so it is not run twice.
    if not (for_intervals and asked.drawn) or (asked.job and asked.job.has_hooks):
        return found
    again = partial(measure_each, model, prompts, metric, for_intervals=False)
    return with_reference_error(found, interventions, asked.drawn, again)


@takes_model_and_prompts
def logit_diff(model: Model, prompts: PromptSet, intervention: Intervention | None = None) -> Measurement:
    """log P(correct) − log P(incorrect), which for single tokens is the difference of their logits."""
    return measure(model, prompts, "logit", intervention)


@takes_model_and_prompts
def prob_diff(model: Model, prompts: PromptSet, intervention: Intervention | None = None) -> Measurement:
    """P(correct) − P(incorrect), each summed over its set."""
    return measure(model, prompts, "probability", intervention)


@takes_model_and_prompts
def log_prob(model: Model, prompts: PromptSet, intervention: Intervention | None = None) -> Measurement:
    """log P(correct), summed over an answer's tokens. It needs no incorrect answer."""
    return measure(model, prompts, "log_probability", intervention)


@takes_model_and_prompts
def top_token(model: Model, prompts: PromptSet, intervention: Intervention | None = None) -> Measurement:
    """The likeliest next token of the whole vocabulary, as text."""
    top = _scorer(model, prompts, intervention).top_tokens().labelled(_under("top token", intervention))
    return replace(top, values=np.array([model.tokeniser.decode(token) for token in top.values.tolist()], object))


@takes_model_and_prompts
def accuracy(model: Model, prompts: PromptSet, intervention: Intervention | None = None) -> Measurement:
    """Whether the likeliest token of the whole vocabulary is a correct answer; for a longer answer, each in turn."""
    return _scorer(model, prompts, intervention).is_correct().labelled(_under("accuracy", intervention))


@takes_model_and_prompts
def drop_unpatchable(model: Model, prompts: PromptSet, at: Roles | None = None) -> PromptSet:
    """Leave out pairs that cannot be patched `at` those roles, or at every token. The report counts them."""
    problems = pair_problems(model.tokeniser, prompts, at)
    if not (kept := [index for index, problem in enumerate(problems) if not problem]):
        raise PromptError(f"{prompts.name}: no pair can be patched; in {prompts[0].place}, {problems[0]}")
    return replace(prompts.take(kept), dropped=prompts.dropped + len(prompts) - len(kept))


def _scorer(model: Model, prompts: PromptSet, intervention: Intervention | None) -> Scorer:
    return Scorer(model, prompts, query(model, prompts, [checked(intervention)]))


def _under(label: str, intervention: Intervention | None) -> str:
    return f"{label} with {intervention}" if intervention else label
