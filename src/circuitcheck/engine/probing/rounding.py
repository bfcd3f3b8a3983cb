"""How far rounding moves a model's logits: the same text is run in two ways that round differently."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.hooked.run import HookedRun
from circuitcheck.engine.packed.forward import Rows, embed, forward, untapped
from circuitcheck.engine.packed.run import PackedRun
from circuitcheck.engine.packed.tree import Tree
from circuitcheck.engine.tensors import map_tensors
from circuitcheck.prompts.tokens import Tokens

_WORDS_READ = 512
# The probe is one text, and cannot see the rounding of the layers' weights.
_MARGIN = 3
_PRODUCTS = {"linear", "matmul", "addmm", "bmm", "baddbmm", "einsum", "_grouped_mm", "scaled_dot_product_attention"}
_TF32_BITS = -(2**13)
"""A mask: of float32's 23 bits after the point, TF32 has 10."""
_KEPT_IN_FLOAT32 = {"softmax", "rsqrt", "cos", "sin"}
"""Many architectures take these steps so, even in float64."""


def logit_rounding(hooked: HookedRun, packed: PackedRun | None, probe: Tokens, precision: str) -> float:
    """A bound on how far rounding moves a difference of two logits, in either run."""
    anatomy, spreads = hooked.anatomy, []
    # In these two, a step can round in a way that the packed run's float64 does not show.
    if packed is None or precision in ("tf32", "float64"):
        plain = hooked.record([probe], {anatomy.state}).values[anatomy.state][0]
        spreads += [_spread(anatomy, plain, _jittered(hooked, probe, _Coarsest(precision)))]
    if packed:
        ours, exact = packed.record([probe], {anatomy.state}).values[anatomy.state][0], _in_float64(packed, probe)
        spreads += [_spread(anatomy, ours, exact), _spread(anatomy, hooked.bridge.last_states([probe]), exact[-1:])]
    return _MARGIN * max(*spreads, 1e-12)


def _spread(anatomy: Anatomy, states: Tensor, others: Tensor) -> float:
    fine, unembedding = _finest(anatomy), anatomy.unembedding
    states, words = states.to(fine), unembedding.weight[:: max(len(unembedding.weight) // _WORDS_READ, 1)].to(fine)
    variance = ((states - others) @ words.T).var(-1)
    if anatomy.dtype.itemsize == 2:
        # Loading may have rounded each weight by about this much. In GPT-2 that outweighs all the rest.
        variance += states.square() @ (words * torch.finfo(anatomy.dtype).eps / 4).square().mean(0)
    return math.sqrt(2 * variance.max()) * abs(unembedding.scale)


def _in_float64(packed: PackedRun, probe: Tokens) -> Tensor:
    anatomy, network, tree = packed.anatomy, packed.network, Tree()
    tree.add(probe)
    rows, fine = Rows.of(anatomy, network, tree), _finest(anatomy)
    x = embed(anatomy, network, packed.noise, tree, rows, untapped).to(fine)
    for layer in network.layers:  # One at a time, so that memory does not grow.
        alone = replace(network, layers=(map_tensors(layer, lambda tensor: tensor.to(fine)),))
        x = forward(alone, rows, x, untapped)
    return map_tensors(network.final_norm, lambda tensor: tensor.to(fine))(x)[0]


def _jittered(hooked: HookedRun, probe: Tokens, steps: _Coarsest) -> Tensor:
    """Not every architecture runs in float64. Moving each layer's input by its last bit makes all else round anew."""
    anatomy, found = hooked.anatomy, []
    points = [name for name in hooked.bridge.points if name == "embed.hook_out" or _is_a_layers_input(name)]
    keep = (hooked.bridge.point(anatomy.state), lambda activation, hook: found.append(activation[0]))
    with steps:
        hooked.bridge.last_states([probe], [*((name, lambda x, hook: steps.jitter(x)) for name in points), keep])
    return found[0].to(anatomy.device)


class _Coarsest(TorchFunctionMode):
    """Takes each step as roughly as another device or batch might. cuBLAS uses TF32 on some shapes only."""

    def __init__(self, precision: str) -> None:
        self._is_tf32, self._generator = precision == "tf32", torch.Generator().manual_seed(0)

    def jitter(self, x: Tensor) -> Tensor:
        signs = torch.randint(2, x.shape, generator=self._generator).to(x) * 2 - 1
        return x * (1 + signs * torch.finfo(x.dtype).eps)

    def __torch_function__(self, step: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_tf32 and step.__name__ in _PRODUCTS:
            args = map_tensors(args, _cut_to_tf32)
        found = step(*args, **kwargs or {})
        return self.jitter(found) if step.__name__ in _KEPT_IN_FLOAT32 else found


def _cut_to_tf32(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & _TF32_BITS).view(x.dtype) if x.dtype == torch.float32 else x


def _is_a_layers_input(name: str) -> bool:
    return name.startswith("blocks.") and name.split(".")[2:] == ["hook_in"]


def _finest(anatomy: Anatomy) -> torch.dtype:
    return torch.float32 if anatomy.device.type == "mps" else torch.float64
