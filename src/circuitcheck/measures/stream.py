"""Reading activations and the residual stream, and fitting directions to them."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from circuitcheck.core.circuit import Roles, Where, role_names
from circuitcheck.core.directions import Direction
from circuitcheck.core.errors import CircuitcheckError, PromptError
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.origins import Choice, Origin
from circuitcheck.core.parts import Names, Part, parse_parts
from circuitcheck.core.prompt import Prompt
from circuitcheck.core.prompt_set import PromptSet
from circuitcheck.measures.arguments import takes_model_and_prompts
from circuitcheck.measures.queries import Query, plain_cases
from circuitcheck.measures.scoring import Metric, Scorer
from circuitcheck.stats.samples import SEED
lazy from circuitcheck.engine.model import Model

_MOST_TOKENS = 4096


@takes_model_and_prompts
def activations(
    model: Model, prompts: PromptSet, part: Names, *, at: Roles = "last", corrupted: bool = False
) -> Measurement:
    """[prompt, width]: one part's activation, averaged over the tokens of the roles. A neuron's is [prompt]."""
    (named, *others), roles = parse_parts(part), role_names(at)
    if others or named.kind in ("attn", "pattern"):
        raise CircuitcheckError(f"expected one head, MLP, neuron or residual stream, such as L6RESID; found {part!r}")
    model.layout.check(named)
    executor = model.executor(plain_cases(model, prompts, roles, corrupted))
    values = executor.activations(Part(*named)).astype(float)
    rounding = model.rounding * np.sqrt(np.square(values).mean(1, keepdims=True)).clip(1)
    label, origin = f"{named} at {' and '.join(roles)}", executor.origin | Origin.of_names(named)
    found = Measurement(values, prompts, label, rounding=rounding, origin=origin)
    return found[:, 0] if named.kind == "neuron" else found


@takes_model_and_prompts
def logit_lens(model: Model, prompts: PromptSet, metric: Metric = "logit") -> Measurement:
    """[prompt, layer]: the metric if the model stopped as it enters each layer; the last is the model's own.

    The residual stream at the last token goes through the final norm, with that layer's own scale, and the unembedding.
    """
    streams = [Part(layer, "resid") for layer in range(model.n_layers + 1)]
    model.layout.require_path(streams[0], "the logit lens")
    found = Scorer(model, prompts, Query(plain_cases(model, prompts)), lens=True).measure(metric)
    return replace(found, label=f"{found.label} by the logit lens", names=tuple(map(str, streams)))


@dataclass(frozen=True)
class Fit:
    direction: Direction
    held_out: PromptSet
    """Prompts that share no cluster or other sampled level with those that it was fitted to."""


@takes_model_and_prompts
def fit_direction(
    model: Model,
    prompts: PromptSet,
    site: Names,
    toward: Callable[[Prompt], bool] | None = None,
    *,
    at: Roles = "last",
    name: str = "the fitted direction",
    seed: int = SEED,
) -> Fit:
    """The difference of means on one of the prompts' `halves`, and the other half to test it on.

    It points from the prompts for which `toward` is false to those for which it is true, or by default from the twins
    to the prompts. Its length is the distance between the two means, which is then the unit of `steer`.
    """
    first, second = prompts.halves(seed)
    if toward is None:
        _require_one_way_twins(model, first)
        ours, theirs = (activations(model, first, site, at=at, corrupted=each).values for each in (False, True))
    else:
        chosen, values = np.array([bool(toward(row)) for row in first]), activations(model, first, site, at=at).values
        if chosen.all() or not chosen.any():
            raise PromptError(
                f"{prompts.name}: `toward` is {chosen[0]} for all of the half that a direction is fitted to"
            )
        ours, theirs = values[chosen], values[~chosen]
    direction = Direction(site, ours.mean(0) - theirs.mean(0), name, Choice((), 0, first.identities))
    return Fit(direction, second.named(f"{prompts.name}, held-out half"))


def random_directions(
    model: Model, prompts: PromptSet, like: Direction, roles: Where, count: int, seed: int
) -> list[Direction]:
    """As many rows as `like`, each as long, drawn from a normal with the activations' covariance at those roles.

    Activations lie in few dimensions. An isotropic direction misses them, so removing it harms nothing and any real
    one beats it.
    """
    model.layout.check(like.sites[0])
    cases = sorted(plain_cases(model, prompts, roles))
    # With no roles, the first token is left out: its activations are huge, and would be all of the covariance.
    tokens = [(case, at) for case in cases for at in (case.read_at if roles else range(1, len(case.tokens)))]
    chosen = random.Random(seed).sample(tokens, min(len(tokens), _MOST_TOKENS))
    asked = [case._replace(tokens=case.tokens[: at + 1], read_at=(at,)) for case, at in chosen]
    values = model.executor(asked).activations(Part(*like.sites[0])).astype(float) if asked else np.zeros((1, 1))
    centred, rows = values - values.mean(0), len(like.vectors)
    if np.linalg.matrix_rank(centred, tol=1e-4 * np.linalg.norm(values)) <= rows:
        raise PromptError(f"{prompts.name}: {like.sites[0]} varies too little among them to draw other directions from")
    drawn = np.random.default_rng(seed).normal(size=(count, rows, len(centred))) @ centred
    drawn *= np.linalg.norm(like.vectors, axis=1, keepdims=True) / np.linalg.norm(drawn, axis=2, keepdims=True)
    return [Direction(like.sites, vectors) for vectors in drawn]


def _require_one_way_twins(model: Model, prompts: PromptSet) -> None:
    """In a balanced set the twins are the prompts again, so their difference would be noise."""
    answers = model.tokeniser.continuations(prompts)
    correct = {each.correct for each in answers}
    if not prompts.noise and (
        mixed := [row for row, each in zip(prompts, answers, strict=True) if each.incorrect in correct]
    ):
        raise PromptError(
            f"{mixed[0].place}: its incorrect answer is another prompt's correct one, so the twins' differences would "
            "cancel; say which prompts the direction points to, as in toward=lambda row: row['number'] == 'plural'"
        )
