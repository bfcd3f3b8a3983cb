"""Editing one head's key or value where a group of heads shares them.

The edit is for that head alone. So the layer's attention runs once for each place in a group, and each head keeps the
output of its own turn.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from circuitcheck.engine.hooked.bridge import Reached


class Turns:
    def __init__(self, attend: Callable[..., Any], n_heads: int, group: int) -> None:
        self._attend, self._n_heads, self._group = attend, n_heads, group
        self._outputs: list[Tensor] = []

    def attend(self, *args: Any, **options: Any) -> Any:
        """In place of the attention's forward method."""
        self._outputs = []
        for _ in range(self._group - 1):
            with suppress(Reached):
                self._attend(*args, **options)
        return self._attend(*args, **options)

    def shared(self, per_head: Tensor) -> Tensor:
        """From every head's own keys or values to those of the heads whose turn it is."""
        return self._by_place(per_head)[..., len(self._outputs), :].flatten(-2)

    def gather(self, activation: Tensor, hook: Any) -> Tensor:
        """The first hook on the heads' outputs. It ends each turn but the last."""
        self._outputs.append(self._by_place(activation.flatten(2))[..., len(self._outputs), :])
        if len(self._outputs) < self._group:
            raise Reached
        return torch.stack(self._outputs, -2).reshape(activation.shape)

    def _by_place(self, x: Tensor) -> Tensor:
        """To [..., group, place in it, d_head]."""
        return x.unflatten(-1, (self._n_heads // self._group, self._group, -1))
