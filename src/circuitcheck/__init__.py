"""Turn an interpretability claim into a statistical test.

Names load on first use: pytest imports this package on every run, and must not pay for NumPy or torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from circuitcheck.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name.startswith("_") and name != "__all__":
            raise AttributeError(name)
        return getattr(import_module("circuitcheck.api"), name)

    def __dir__() -> list[str]:
        return import_module("circuitcheck.api").__all__
