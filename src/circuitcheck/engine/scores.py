"""From what the unembedding reads, [case, variant, d_model], to each case's and variant's score, in float32."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.jobs import Case
from circuitcheck.engine.tensors import widened
from circuitcheck.prompts.tokens import Tokens

Score = Callable[[Anatomy, Tensor, Sequence[Case]], Tensor]
UserScore = Callable[[Tensor, Case], float]
"""Takes one prompt's logits."""


def scores_of(anatomy: Anatomy, states: Tensor, cases: Sequence[Case], score: str | UserScore, rows: int) -> Tensor:
    """[case, variant, ...], a few at a time where a row is as long as the vocabulary. `rows` is a batch's."""
    answers = max(len(side) for case in cases for side in case.answers)
    step = max(32 * rows // max(states.shape[1], answers) if score == "logit" else rows // 4 // states.shape[1], 1)
    chunks = [slice(at, at + step) for at in range(0, len(states), step)]
    if isinstance(score, str):
        return torch.cat([SCORES[score](anatomy, states[some], cases[some]) for some in chunks])
    values = [
        [score(logits, case) for logits in per_variant]
        for some in chunks
        for per_variant, case in zip(anatomy.unembedding.logits(states[some]), cases[some], strict=True)
    ]
    return torch.tensor(values, dtype=torch.double)


def logit_difference(anatomy: Anatomy, states: Tensor, cases: Sequence[Case]) -> Tensor:
    """Only the answers' logits are computed. For sets it is the log ratio of summed probabilities."""
    unembedding = anatomy.unembedding
    # Logits can be in the thousands; measuring them from one answer's keeps their difference's last digits.
    origin = widened(unembedding.weight[anatomy.indices([case.answers.correct[:1] for case in cases])])
    if unembedding.cap:  # A cap needs the logits themselves.
        origin = torch.zeros_like(origin)

    def side(sets: Sequence[Tokens]) -> Tensor:
        tokens, padding = _padded(anatomy, sets)
        products = widened(states) @ (unembedding.weight[tokens] - origin).mT
        if unembedding.bias is not None:
            products = products + unembedding.bias[tokens][:, None]
        return (unembedding.finish(products) + padding[:, None]).logsumexp(-1)

    correct, incorrect = zip(*(case.answers for case in cases), strict=True)
    return side(correct) - side(incorrect)


def probabilities(anatomy: Anatomy, states: Tensor, cases: Sequence[Case]) -> Tensor:
    """[case, variant, 2]: of the correct answers, and of the incorrect ones."""
    logs = _log_softmax(anatomy, states)

    def side(sets: Sequence[Tokens]) -> Tensor:
        tokens, padding = _padded(anatomy, sets)
        chosen = logs.gather(-1, tokens[:, None].expand(-1, states.shape[1], -1))
        return (chosen + padding[:, None]).exp().sum(-1)

    correct, incorrect = zip(*(case.answers for case in cases), strict=True)
    return torch.stack([side(correct), side(incorrect)], -1)


def top_token(anatomy: Anatomy, states: Tensor, cases: Sequence[Case]) -> Tensor:
    """[case, variant, 2]: its id, and its lead over the next likeliest."""
    best = anatomy.unembedding.logits(states).topk(2)
    return torch.stack([best.indices[..., 0].to(best.values), best.values[..., 0] - best.values[..., 1]], -1)


def log_probabilities(anatomy: Anatomy, states: Tensor, cases: Sequence[Case]) -> Tensor:
    """[case, variant, token]: of each correct token. Every case has as many."""
    tokens = anatomy.indices([case.answers.correct for case in cases])[:, None].expand(-1, states.shape[1], -1)
    return _log_softmax(anatomy, states).gather(-1, tokens)


def divergence(anatomy: Anatomy, states: Tensor, cases: Sequence[Case]) -> Tensor:
    """KL(first ‖ variant), for each variant after the first."""
    logs = _log_softmax(anatomy, states)
    # Each term of this form is at least zero, so a small divergence is not lost among large terms that cancel.
    first, gaps = logs[:, :1].exp(), logs[:, 1:] - logs[:, :1]
    return (torch.where(gaps < 1, first * gaps.expm1(), logs[:, 1:].exp() - first) - first * gaps).sum(-1).clamp(min=0)


def objective(anatomy: Anatomy, metric: str, states: Tensor, intact: Tensor, cases: Sequence[Case]) -> Tensor:
    """A metric of one-token answers, in a form that has a gradient."""
    if metric == "kl":
        return divergence(anatomy, torch.cat([intact, states], 1), cases)
    if metric == "logit":
        return logit_difference(anatomy, states, cases)
    correct, incorrect = probabilities(anatomy, states, cases).unbind(-1)
    return correct - incorrect if metric == "probability" else correct.log()


SCORES: dict[str, Score] = {
    "logit": logit_difference,
    "probability": probabilities,
    "log_probabilities": log_probabilities,
    "kl": divergence,
    "top": top_token,
}


def _log_softmax(anatomy: Anatomy, states: Tensor) -> Tensor:
    """On a CPU, torch's own loses a vocabulary's smallest terms, which raises every probability. `sum` does not."""
    logits = anatomy.unembedding.logits(states)
    logits = logits - logits.detach().amax(-1, keepdim=True)
    return logits.sub_(logits.exp().sum(-1, keepdim=True).log())


def _padded(anatomy: Anatomy, sets: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
    """Token ids as a rectangle, and 0 or -inf for whether each is real."""
    lengths = np.array([len(tokens) for tokens in sets])
    real = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(real.shape, np.int64)
    tokens[real] = np.concatenate(sets)
    return anatomy.indices(tokens), anatomy.upload(np.where(real, 0, -np.inf))
