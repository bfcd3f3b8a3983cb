"""Loading a model. Torch is imported only when one is loaded, so collecting tests stays quick."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from circuitcheck.engine.model import Model

DEFAULT_MODEL = "openai-community/gpt2"


def load_model(
    name: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    revision: str | None = None,
    device: str | None = None,
    precision: str = "float32",
    cache: str | os.PathLike[str] | None = None,
) -> Model:
    """Load a model from the Hugging Face hub or a folder. Code that ships with a model is never run.

    The device is CUDA when present, else the CPU. `cache` is a folder that keeps measurements between runs.
    """
    from circuitcheck.engine.loading import load

    return load(os.fspath(name), revision, device, precision, None if cache is None else Path(cache))
