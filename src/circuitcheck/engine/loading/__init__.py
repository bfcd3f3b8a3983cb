"""Loading a model. Torch is imported only when one is loaded, so collecting tests stays quick."""

import os
from pathlib import Path
from typing import Any

from circuitcheck.engine.loading.request import Request
lazy from circuitcheck.engine.loading.recall import recall_or_load
lazy from circuitcheck.engine.model import Model
lazy from circuitcheck.engine.store import Store

DEFAULT_MODEL = "openai-community/gpt2"
DEFAULT_CACHE_MB = 1000


def load_model(
    name: Any = DEFAULT_MODEL,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    device: str | None = None,
    device_map: str | dict[str, Any] | None = None,
    precision: str = "float32",
    value_biases: str = "folded",
    run: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    cache_mb: float = DEFAULT_CACHE_MB,
) -> Model:
    """Load a causal language model from the Hugging Face hub or a folder. Code that ships with a model is never run.

    In place of a name, give a transformers model, a PEFT model or a TransformerLens bridge. It is copied, so yours is
    never changed, and later changes to it are not seen. `tokenizer` is needed if it does not name its own.

    The device is CUDA when present, else the CPU; a model in memory stays where it is. `device_map` is accelerate's.
    `value_biases` is "folded", as in TransformerLens's processed weights, or "raw", as plain hooks see them.
    `run` is "packed" or "hooked"; by default the packed run serves wherever it agrees with the model.
    `cache` is a folder that keeps up to `cache_mb` megabytes of measurements between runs. With one, a model from the
    hub that has been loaded before is loaded again only when something must be computed.
    """
    store = Store(None if cache is None else Path(cache), cache_mb)
    return recall_or_load(Request(name, tokenizer, revision, device, device_map, precision, value_biases, run), store)
