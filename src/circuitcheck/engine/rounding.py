"""Checks made on loading: that the engine follows the model, and how far rounding moves its logits."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from circuitcheck.core.errors import ModelError
from circuitcheck.engine.forward import Tap, embed, forward
from circuitcheck.engine.hooks import last_states
from circuitcheck.engine.network import Network, converted
from circuitcheck.engine.packing import Rows, Tree
from circuitcheck.prompts.tokens import Tokens

PROBE = "When the old ferry reached the island in 1912, Ruth told her brother that the keys to the house were"
_TOLERANCE = {"float32": 2e-3, "float64": 2e-3, "tf32": 0.05, "float16": 0.1, "bfloat16": 0.5}
_WORDS_READ = 512
# The probe is one text, and cannot see the rounding of the weights themselves.
_MARGIN = 3


def logit_rounding(network: Network, bridge: Any, tokens: Tokens, name: str, precision: str) -> float:
    """A bound on how far rounding moves a difference of two logits, judged against the same weights in float64."""
    tree = Tree()
    tree.add(tokens)
    rows = Rows.of(network, tree)
    x = embed(network, tree, rows)
    ours, theirs = network.final_norm(forward(network, rows, x, Tap()))[0], last_states(bridge, [tokens])
    error = float((ours[-1:] - theirs).float().norm() / theirs.float().norm())
    if not math.isfinite(error):
        raise ModelError(f"{name} overflows in {precision}: its activations are not finite; use more precision")
    if error > _TOLERANCE[precision]:
        raise ModelError(f"{name} cannot be run exactly: the engine and TransformerLens differ by {error:.2%}")

    fine = torch.float32 if network.device.type == "mps" else torch.float64
    x = x.to(fine)
    for layer, block in enumerate(network.blocks):  # One at a time, so that memory does not grow.
        x = forward(replace(network, blocks=(converted(block, fine),) * (layer + 1)), rows, x, Tap(), start=layer)
    exact = converted(network.final_norm, fine)(x)[0]
    words = network.unembedding.weight[:: max(len(network.unembedding.weight) // _WORDS_READ, 1)].to(fine)

    def spread(states: Tensor, truth: Tensor) -> float:
        return math.sqrt(2) * float(((states.to(fine) - truth) @ words.T).std(-1).max())

    return _MARGIN * max(spread(ours, exact), spread(theirs, exact[-1:]), 1e-12)
