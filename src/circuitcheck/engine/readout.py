"""From what the unembedding reads, [case, variant, d_model], to one number per case and variant."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor
from torch.nn import functional

from circuitcheck.engine.network import Network
from circuitcheck.engine.packing import indices, upload
from circuitcheck.prompts.tokens import Answers, Tokens

Readout = Callable[[Network, Tensor, Sequence[Answers]], Tensor]


def logit_difference(network: Network, states: Tensor, answers: Sequence[Answers]) -> Tensor:
    """Only the answers' logits are computed. For sets it is the log ratio of summed probabilities."""
    unembedding = network.unembedding
    # Logits can be in the thousands; measuring them from one answer's keeps their difference's last digits.
    origin = unembedding.weight[indices(network, [answer.correct[:1] for answer in answers])]

    def side(sets: Sequence[Tokens]) -> Tensor:
        tokens, padding = _padded(network, sets)
        logits = states @ (unembedding.weight[tokens] - origin).mT
        if unembedding.bias is not None:
            logits = logits + unembedding.bias[tokens][:, None]
        return (logits + padding[:, None]).logsumexp(-1)

    correct, incorrect = zip(*answers, strict=True)
    return side(correct) - side(incorrect)


def probability_difference(network: Network, states: Tensor, answers: Sequence[Answers]) -> Tensor:
    probabilities = functional.softmax(network.unembedding(states), -1)

    def side(sets: Sequence[Tokens]) -> Tensor:
        tokens, padding = _padded(network, sets)
        chosen = probabilities.gather(-1, tokens[:, None].expand(-1, states.shape[1], -1))
        return (chosen * padding.exp()[:, None]).sum(-1)

    correct, incorrect = zip(*answers, strict=True)
    return side(correct) - side(incorrect)


def top_token(network: Network, states: Tensor, answers: Sequence[Answers]) -> Tensor:
    best = network.unembedding(states).max(-1)
    return best.indices.masked_fill(best.values.isnan(), -1)


READOUTS: dict[str, Readout] = {"logit": logit_difference, "probability": probability_difference, "top": top_token}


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
