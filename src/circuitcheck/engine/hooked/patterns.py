"""Donors' attention patterns in the place of a layer's own. Patterns are [branch × sequence, head, query, key]."""

from typing import Any

import torch
from torch import Tensor


def replaced(chosen: Tensor, donors: Tensor, patterns: Tensor, hook: Any = None) -> Tensor:
    """A hook on the patterns. `chosen` and `donors` are from `Editor.patterns`."""
    by_query = patterns.transpose(1, 2)
    rows = by_query.reshape(len(chosen), -1, *by_query.shape[2:]).to(donors)
    found = torch.where(chosen[..., None], donors[..., : rows.shape[-1]], rows)
    return found.reshape(by_query.shape).transpose(1, 2).to(patterns)


class Remix:
    """Where a hook on the patterns only shows them, the heads' outputs are mixed again from their values."""

    def __init__(self, chosen: Tensor, donors: Tensor) -> None:
        self._chosen, self._donors = chosen, donors

    def keep_values(self, values: Tensor, hook: Any) -> None:
        self._values = values

    def outputs(self, z: Tensor, hook: Any) -> Tensor:
        batch, length, n_heads = *z.shape[:2], self._chosen.shape[-1]
        patterns = replaced(self._chosen, self._donors, z.new_zeros(batch, n_heads, length, length))
        values = self._values.repeat_interleave(n_heads // self._values.shape[2], 2).transpose(1, 2)
        is_chosen = self._chosen.reshape(batch, length, n_heads, 1).to(z.device)
        return torch.where(is_chosen, (patterns @ values).transpose(1, 2), z.reshape(*is_chosen.shape[:3], -1)).view_as(
            z
        )
