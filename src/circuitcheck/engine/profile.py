"""What loading finds out about a model. It is enough to check a question, and to find a stored answer."""

from dataclasses import dataclass, field

from circuitcheck.core.graph import Graph
from circuitcheck.engine.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Profile:
    name: str
    revision: str | None
    precision: str
    device: str
    device_name: str
    weights: str
    """Their checksum."""
    identity: str
    """Changes whenever the model's outputs could."""
    value_biases: str
    """As they are: "folded" or "raw"."""
    layout: Layout
    vocabulary: int
    context: int
    why_hooked: str | None = field(compare=False)
    """It may quote a difference, whose last digits vary as `rounding` does."""
    graph: Graph | None
    """None if the hooked run serves."""
    untried_windows: tuple[int, ...]
    """Sliding windows that the probe was too short to cross."""
    rounding: float = field(compare=False)
    """It is itself rounding, so another number of threads gives another."""
