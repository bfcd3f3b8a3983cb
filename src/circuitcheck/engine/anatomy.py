"""A model's layout, with the weights by which its parts read and write. Both runs rely on it."""

from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from circuitcheck.engine.jobs import Site
from circuitcheck.engine.layout import Layout
from circuitcheck.engine.weights import Norm, Reader, Unembedding, Writer


@dataclass(frozen=True, kw_only=True)
class Anatomy(Layout):
    unembedding: Unembedding
    groups: dict[int, int]
    """For each layer, how many heads share their keys and values."""
    readers: dict[Site, Reader]
    writers: dict[Site, Writer]
    final_norm: Norm | None
    """None unless it `adds_up`."""

    def without_weights(self) -> Layout:
        return Layout(**{each.name: getattr(self, each.name) for each in fields(Layout)})

    @property
    def device(self) -> torch.device:
        """Where activations are edited and read, if the model is spread over several."""
        return self.unembedding.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.unembedding.weight.dtype

    @property
    def state(self) -> Site:
        return "state", self.n_layers

    def indices(self, values: object) -> Tensor:
        return self.upload(np.asarray(values, np.int64))

    def upload(self, array: np.ndarray) -> Tensor:
        """To the device, without waiting for it to finish its work. Floats take the model's precision."""
        dtype = self.dtype if array.dtype.kind == "f" else None
        host = torch.from_numpy(array)
        return (host.pin_memory() if self.device.type == "cuda" else host).to(self.device, dtype, non_blocking=True)

    def zeros(self, *shape: int) -> Tensor:
        return self.unembedding.weight.new_zeros(shape)
