"""Folding value biases: moving the constant part of each head's value into its layer's output bias.

Attention sums to one, so the logits do not change. But "zero a head" and a head's DLA do. Folded is the convention of
TransformerLens's processed weights, which published figures use. The constant includes what a LayerNorm's bias adds.
"""

from typing import Any

import torch
from torch import Tensor

from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.hooked.bridge import Bridge
from circuitcheck.engine.tensors import matches, per_head
from circuitcheck.engine.weights import Linear
from circuitcheck.prompts.tokens import Tokens


def fold_value_biases(bridge: Bridge, anatomy: Anatomy, probe: Tokens) -> str | None:
    """In place, so that hooks see the same values. If that would change the model, it is left raw, with the reason."""
    constants: dict[int, Tensor] = {}
    for layer in anatomy.layers("z"):
        reader, block = anatomy.readers.get(("v", layer)), bridge.blocks[layer]
        if reader is None:
            if _has_biases(block.attn, block.submodules.get("ln1")):
                return f"the values of layer {layer} are not one projection of the residual stream"
            continue
        values, norm_bias = reader.projection, reader.norm.bias if reader.norm else None
        terms = [] if values.bias is None else [_exact(values.bias)]
        terms += [] if norm_bias is None else [_exact(values.weight) @ _exact(norm_bias)]
        if terms and (constant := sum(terms[1:], terms[0])).any():
            constants[layer] = constant
    if gated := constants.keys() - anatomy.plain_attention or _layers_with_sinks(bridge, list(constants), probe):
        return f"in layer {min(gated)} a sink or a gate scales the values, so their bias is no constant"

    for layer, constant in constants.items():
        attention = bridge.blocks[layer].attn
        output = Linear.of(attention.o)
        assert output
        _add_bias(attention.o, _exact(output.weight) @ per_head(constant, anatomy.n_heads, anatomy.widths["v", layer]))
        _add_bias(attention.v, -constant)
    return None


def _layers_with_sinks(bridge: Bridge, layers: list[int], probe: Tokens) -> set[int]:
    found = set()

    def watch(layer: int) -> Any:
        def check(pattern: Tensor, hook: Any) -> None:
            total = pattern.sum(-1, keepdim=True)
            if not matches(total, torch.ones_like(total)):
                found.add(layer)

        return bridge.point(("pattern", layer)), check

    if layers:
        bridge.last_states([probe], list(map(watch, layers)))
    return found


def _add_bias(component: Any, amount: Tensor) -> None:
    """Qwen2, for one, has value biases but no output bias to take them."""
    module = component.original_component
    if module.bias is None:
        module.bias = torch.nn.Parameter(module.weight.new_zeros(len(amount)))
    module.bias.add_(amount.to(module.bias))


def _has_biases(*components: Any) -> bool:
    parameters = (each for component in components if component for each in component.named_parameters())
    return any(name.endswith("bias") and bool(values.any()) for name, values in parameters)


def _exact(x: Tensor) -> Tensor:
    return x.cpu().double()
