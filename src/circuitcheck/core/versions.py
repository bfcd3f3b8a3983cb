"""The libraries whose versions can change a result."""

from importlib.metadata import version

LIBRARIES = ("circuitcheck", "torch", "transformer-lens", "transformers", "tokenizers", "numpy", "scipy")


def versions() -> dict[str, str]:
    return {library: version(library) for library in LIBRARIES}
