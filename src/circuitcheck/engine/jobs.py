"""What the engine is asked to run, as plain tuples. Their reprs are their identity in the store."""

from collections.abc import Mapping
from typing import NamedTuple

from circuitcheck.core.parts import Part
from circuitcheck.prompts.tokens import Answers, Tokens


class Member(NamedTuple):
    """One reference prompt of a pool."""

    tokens: Tokens
    positions: Tokens
    """For each of the pool's means, the position that it adds to it."""
    weight: float


Pool = tuple[Member, ...]


class Placement(NamedTuple):
    """Where one slot of a job edits one prompt, and where the values come from."""

    positions: Tokens
    sources: Tokens = ()
    """For each position: the donor's position, or which of the pool's means."""
    donor: Tokens = ()
    pool: str = ""


class Case(NamedTuple):
    """One prompt, with a placement for each slot of the job."""

    tokens: Tokens
    placements: tuple[Placement, ...] = ()

    @property
    def pools(self) -> tuple[str, ...]:
        return tuple(placement.pool for placement in self.placements if placement.pool)


class Item(NamedTuple):
    """A case, its answers, and the positions that are read."""

    case: Case
    answers: Answers
    positions: Tokens = ()


class Variant(NamedTuple):
    """One intervention, run on every case. With no parts it is the unedited run, which costs nothing more."""

    parts: tuple[tuple[Part, int], ...]
    """Each with its slot. Where two slots edit one value, the later wins."""
    receivers: tuple[Part, ...] = ()
    """If any, only these see the change. The kind "resid" after the last layer stands for the logits."""


class Job(NamedTuple):
    variants: tuple[Variant, ...]
    fills: tuple[str, ...]
    """For each slot, what replaces an activation: "zero", "mean" or "donor"."""
    pools: Mapping[str, Pool]
    """By a digest of their contents, so a case that names one says all there is to say."""

    def sites(self, fill: str) -> set[tuple[str, int]]:
        """The kinds and layers that get this fill."""
        parts = (part for variant in self.variants for part, slot in variant.parts if self.fills[slot] == fill)
        return {(part.kind, part.layer) for part in parts}
