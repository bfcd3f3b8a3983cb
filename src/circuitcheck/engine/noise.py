"""What is added to the embeddings of tokens that carry noise."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from circuitcheck.prompts.noise import noise_of, plain


class Noise:
    def __init__(self, embedding: Tensor, scale: float) -> None:
        """`scale` is what the model multiplies its embedding by."""
        self._embedding, self._scale = embedding, scale

    def added_to(self, embedded: Tensor, ids: np.ndarray) -> Tensor:
        if not (noisy := ids != plain(ids)).any():
            return embedded
        noise = np.zeros(embedded.shape, np.float32)
        noise[noisy] = [noise_of(token, embedded.shape[-1]) for token in ids[noisy].tolist()]
        return embedded + (torch.from_numpy(noise) * self._spread).to(embedded)

    @cached_property
    def _spread(self) -> float:
        return float(self._embedding.std()) * self._scale
