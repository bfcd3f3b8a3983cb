"""A direction, or a subspace, among the activations at some site."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.origins import Choice, Origin
from circuitcheck.core.parts import Names, Part, parse_parts


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Direction:
    """`Direction("L6RESID", vector)` goes wherever parts are ablated or patched, and only its component is changed.

    Several rows span a subspace. The site is the residual stream or an MLP's output, or several of those.
    """

    sites: tuple[Part, ...]
    vectors: np.ndarray
    """[row, d_model], at the length that they were given."""
    name: str
    choice: Choice | None
    """Set if it was fitted, so that it gets no verdict on the prompts that it was fitted to."""

    def __init__(self, site: Names, vector: Any, name: str = "", choice: Choice | None = None) -> None:
        sites = parse_parts(site)
        if odd := [part for part in sites if part.kind not in ("resid", "mlp")]:
            raise CircuitcheckError(
                f"a direction lies in the residual stream (L6RESID) or an MLP's output, not {odd[0]}"
            )
        try:
            vectors = np.array(vector.detach().cpu().double().numpy() if hasattr(vector, "detach") else vector, float)
        except TypeError, ValueError:
            raise CircuitcheckError(f"expected a vector of numbers, found {vector!r:.60}") from None
        if vectors.ndim not in (1, 2) or not vectors.size or not np.isfinite(vectors).all():
            raise CircuitcheckError(f"expected a finite vector, or one in each row; found the shape {vectors.shape}")
        vectors = np.atleast_2d(vectors)
        if np.linalg.matrix_rank(vectors, rtol=1e-6) < len(vectors):
            problem = "is zero" if len(vectors) == 1 else f"has {len(vectors)} rows that are not independent"
            raise CircuitcheckError(f"the direction {problem}; give each vector as one row")
        vectors.flags.writeable = False
        kind = "a direction" if len(vectors) == 1 else f"a subspace of {len(vectors)} dimensions"
        choice = choice or next(iter(Origin.of_names(*sites).choices), None)
        vars(self).update(sites=sites, vectors=vectors, name=name or kind, choice=choice)

    @cached_property
    def basis(self) -> np.ndarray:
        """Orthonormal rows with the same span."""
        return np.linalg.qr(self.vectors.T)[0].T

    def moved_to(self, site: Names) -> Direction:
        """The same vectors at another site."""
        return Direction(site, self.vectors, self.name, self.choice)

    def __repr__(self) -> str:
        return f"<{self.name} in {' '.join(map(str, self.sites))}>"
