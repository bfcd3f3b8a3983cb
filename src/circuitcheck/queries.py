"""Translating prompts and interventions into the engine's terms."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from circuitcheck.engine.jobs import Case, Item, Job, Variant
from circuitcheck.errors import CircuitcheckError, PromptError
from circuitcheck.interventions import DIRECTIONS, Edit, Hooks, Roles
from circuitcheck.parts import HEAD_INPUTS, Names, Part, parse_heads
from circuitcheck.prompts.sets import Prompt, PromptSet
from circuitcheck.prompts.tokens import Tokens

if TYPE_CHECKING:
    from circuitcheck.engine.model import Model


@dataclass(frozen=True)
class Scored:
    """What a user's metric is told about the prompt that it scores."""

    row: Prompt
    tokens: list[int]
    correct: list[int]
    incorrect: list[int]


Metric = str | Callable[[Any, Scored], Any]
"""Either "logit", "probability", or a function of the last token's logits and the prompt."""


def checked_heads(model: Model, heads: Names) -> tuple[Part, ...]:
    parts, network = parse_heads(heads), model.executor.network
    for part in parts:
        network.check(part)
    return parts


def plain_items(model: Model, prompts: PromptSet, roles: Roles | None = None, corrupted: bool = False) -> list[Item]:
    tokeniser = model.tokeniser
    tokens = tokeniser.corrupted(prompts) if corrupted else tokeniser.prompts(prompts)
    positions = [()] * len(prompts) if roles is None else tokeniser.positions(prompts, roles)
    return list(map(Item, map(Case, tokens), tokeniser.answers(prompts), positions))


def edited_items(model: Model, prompts: PromptSet, edit: Edit) -> list[Item]:
    cases = _cases(model, prompts, edit)
    if edit.method in DIRECTIONS:
        pairs = zip(cases, model.tokeniser.corrupted(prompts), strict=True)
        restore = edit.method == "restore"
        cases = [Case(*((other, c.tokens) if restore else (c.tokens, other)), c.edited) for c, other in pairs]
    elif edit.method == "resample":
        donors = _donors(model, prompts, edit)
        cases = [case._replace(donor=donors[case.tokens]) for case in cases]
    return list(map(Item, cases, model.tokeniser.answers(prompts)))


def scores(
    model: Model,
    prompts: PromptSet,
    edits: Sequence[Edit] | Hooks | None,
    metric: Metric,
    corrupted: bool = False,
) -> np.ndarray:
    """[prompt, edit]. The edits differ only in their parts and receivers, so they run in the same batches."""
    job: Any = None
    if edits is None or isinstance(edits, Hooks):
        asked, job = plain_items(model, prompts, corrupted=corrupted), edits and model.hooked(edits.hooks)
    else:
        first = edits[0]
        asked = edited_items(model, prompts, first)
        reference = _cases(model, _reference(prompts, first), first) if first.method == "mean" else []
        fill = first.method if first.method in ("zero", "mean") else "donor"
        job = Job(_variants(model, edits), fill, tuple(sorted(reference)))
    if isinstance(metric, str):
        return model.executor.scores(asked, job, metric)

    def score(logits: Any, index: int) -> float:
        case, answers, _ = asked[index]
        value = metric(logits, Scored(prompts[index], list(case.tokens), *map(list, answers)))
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise CircuitcheckError(f"{prompts[index].place}: the metric gave {value!r:.60}, not one number") from None

    return model.executor.scores(asked, job, score)


def _cases(model: Model, prompts: PromptSet, edit: Edit) -> list[Case]:
    tokens = model.tokeniser.prompts(prompts)
    everywhere = (tuple(range(len(sequence))) for sequence in tokens)
    edited = everywhere if edit.at is None else model.tokeniser.positions(prompts, edit.at)
    return [Case(sequence, edited=positions) for sequence, positions in zip(tokens, edited, strict=True)]


def _reference(prompts: PromptSet, edit: Edit) -> PromptSet:
    return replace(edit.reference or prompts, bos=prompts.bos)


def _donors(model: Model, prompts: PromptSet, edit: Edit) -> dict[Tokens, Tokens]:
    """A seeded partner for each prompt, never itself, whatever order the prompts come in."""

    def shuffled(some: PromptSet) -> list[Tokens]:
        distinct = set(model.tokeniser.prompts(some))
        return sorted(distinct, key=lambda tokens: hashlib.sha256(repr((edit.seed, tokens)).encode()).digest())

    pool, donors = shuffled(_reference(prompts, edit)), {}
    for index, tokens in enumerate(shuffled(prompts)):
        donors[tokens] = pool[(index + (pool[index % len(pool)] == tokens)) % len(pool)]
        if donors[tokens] == tokens:
            raise PromptError(f"{prompts.name}: resample ablation needs at least two different prompts")
    return donors


def _variants(model: Model, edits: Sequence[Edit]) -> tuple[Variant, ...]:
    network, variants = model.executor.network, []
    for edit in edits:
        inputs = () if isinstance(edit.to, str) else tuple(sorted(edit.to))
        for part in edit.parts + inputs:
            network.check(part)
        for receiver in inputs:
            if receiver.kind not in HEAD_INPUTS:
                raise CircuitcheckError(f"a path ends at 'logits' or at a head's input, like L9H9.q; not at {receiver}")
        for sender in edit.parts if edit.to else ():
            if sender.kind in HEAD_INPUTS:
                raise CircuitcheckError(f"a path starts at a head, an MLP or a neuron; not at {sender}")
            if inputs and sender.layer >= inputs[0].layer:
                raise CircuitcheckError(f"no path leads from {sender} to {inputs[0]}, which is not in a later layer")
        variants.append(
            Variant(tuple(sorted(edit.parts)), (Part(model.n_layers, "resid"),) if edit.to == "logits" else inputs)
        )
    return tuple(variants)
