"""From what the unembedding reads, [case, variant, d_model], to each case's and variant's result, in float32."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from circuitcheck.engine.network import Network, widened
from circuitcheck.engine.packing import indices, upload
from circuitcheck.prompts.tokens import Answers, Tokens

Readout = Callable[[Network, Tensor, Sequence[Answers]], Tensor]


def logit_difference(network: Network, states: Tensor, answers: Sequence[Answers]) -> Tensor:
    """Only the answers' logits are computed. For sets it is the log ratio of summed probabilities."""
    unembedding = network.unembedding
    # Logits can be in the thousands; measuring them from one answer's keeps their difference's last digits.
    origin = widened(unembedding.weight[indices(network, [answer.correct[:1] for answer in answers])])

    def side(sets: Sequence[Tokens]) -> Tensor:
        tokens, padding = _padded(network, sets)
        logits = widened(states) @ (unembedding.weight[tokens] - origin).mT
        if unembedding.bias is not None:
            logits = logits + unembedding.bias[tokens][:, None]
        return (logits + padding[:, None]).logsumexp(-1)

    correct, incorrect = zip(*answers, strict=True)
    return side(correct) - side(incorrect)


def probabilities(network: Network, states: Tensor, answers: Sequence[Answers]) -> Tensor:
    """[case, variant, 2]: of the correct answers, and of the incorrect ones."""
    every = functional.softmax(network.unembedding.precisely(states), -1)

    def side(sets: Sequence[Tokens]) -> Tensor:
        tokens, padding = _padded(network, sets)
        chosen = every.gather(-1, tokens[:, None].expand(-1, states.shape[1], -1))
        return (chosen * padding.exp()[:, None]).sum(-1)

    correct, incorrect = zip(*answers, strict=True)
    return torch.stack([side(correct), side(incorrect)], -1)


def top_token(network: Network, states: Tensor, answers: Sequence[Answers]) -> Tensor:
    """[case, variant, 2]: its id, and its lead over the next likeliest."""
    best = network.unembedding.precisely(states).topk(2)
    return torch.stack([best.indices[..., 0].to(best.values), best.values[..., 0] - best.values[..., 1]], -1)


READOUTS: dict[str, Readout] = {"logit": logit_difference, "probability": probabilities, "top": top_token}


def answer_directions(network: Network, answers: Sequence[Answers]) -> Tensor:
    """[case, d_model]. Meaningful for single answers only; callers refuse sets."""
    correct, incorrect = indices(network, [(answer.correct[0], answer.incorrect[0]) for answer in answers]).T
    return network.unembedding.weight[correct] - network.unembedding.weight[incorrect]


def _padded(network: Network, sets: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
    """Token ids as a rectangle, and 0 or -inf for whether each is real."""
    lengths = np.array([len(tokens) for tokens in sets])
    real = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(real.shape, np.int64)
    tokens[real] = np.concatenate(sets)
    return indices(network, tokens), upload(network, np.where(real, 0, -np.inf))
