"""What was sampled: the factors whose levels some values share."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from circuitcheck.core.errors import CircuitcheckError

FEWEST_UNITS = 5
ALL_ELSE = "whatever else the prompts have in common"

Clusters = Sequence[Any] | Mapping[str, Sequence[Any]]
"""A label for each value, or such labels for each of several factors."""


@dataclass(frozen=True)
class Factor:
    name: str
    levels: Sequence[tuple[str, ...]]
    """For each value. It can have several, as when two names come from one list, or none."""

    @property
    def size(self) -> int:
        return len({level for some in self.levels for level in some})

    @property
    def counted(self) -> str:
        return f"{self.name} ({self.size})"

    def __str__(self) -> str:
        example = min((level for some in self.levels for level in some), default="").rpartition(": ")[2]
        return f"{self.name} ({self.size}, such as “{example[:30]}”)"


@dataclass(frozen=True, eq=False)
class Design:
    size: int
    identities: Sequence[str] | None = None
    """Values with the same one, here or in another measurement, belong to the same prompt."""
    sampled: tuple[Factor, ...] = ()
    fixed: tuple[str, ...] = ()
    conditions: Sequence[Hashable] | None = None
    """Each value's combination of fixed conditions. What differs between those is no error of sampling."""

    @classmethod
    def declared(cls, size: int, identities: Sequence[str] | None, factors: Sequence[Factor]) -> Design:
        """A factor with few levels is a fixed condition."""
        sampled = tuple(factor for factor in factors if factor.size >= FEWEST_UNITS)
        fixed = [factor for factor in factors if factor.size < FEWEST_UNITS]
        conditions = list(zip(*(factor.levels for factor in fixed), strict=True)) or None
        return cls(size, identities, sampled, tuple(factor.counted for factor in fixed), conditions)

    @classmethod
    def of_clusters(cls, size: int, identities: Sequence[str] | None, factors: Sequence[Factor]) -> Design:
        """Clusters are named in order to be resampled, so if all are too few there is no interval."""
        design = cls.declared(size, identities, factors)
        return design if design.sampled else cls(size, identities, tuple(factors))

    @classmethod
    def of_labels(cls, size: int, clusters: Clusters) -> Design:
        factors = []
        for name, labels in (clusters if isinstance(clusters, Mapping) else {"cluster": clusters}).items():
            if isinstance(labels, str):
                raise CircuitcheckError(f"expected a label for each value, such as prompts.column({labels!r})")
            if len(labels) != size:
                raise CircuitcheckError(f"{len(labels)} {name} labels for {size} values")
            factors.append(Factor(name, [(f"{name}: {label}",) for label in labels]))
        return cls.of_clusters(size, None, factors)

    def __str__(self) -> str:
        sampled = ", ".join(map(str, self.sampled)) or "prompts, each on its own"
        return f"Sampled: {sampled}. Fixed: {', '.join(self.fixed) or ALL_ELSE}."
