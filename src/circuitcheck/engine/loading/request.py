"""Which model is wanted, and how."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Request:
    """The arguments of `load_model`."""

    given: Any
    tokenizer: Any
    revision: str | None
    device: str | None
    device_map: Any
    precision: str
    value_biases: str
    run: str | None
