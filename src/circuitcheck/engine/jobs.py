"""What the engine is asked to run, as plain tuples. Their reprs are their identity in the store."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from circuitcheck.core.parts import Part
from circuitcheck.prompts.tokens import Answers, Tokens

Site = tuple[str, int]
"""A kind of activation and its layer.

The kinds are those of parts. One more "resid" follows the last layer, and then "state", which the unembedding reads.
Edges also lead from ("input", 0), the token embedding.
"""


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
    acts: bool = True
    """False if it only supplies the donor's keys, for another slot's attention patterns."""


class Case(NamedTuple):
    """One prompt, as the engine sees it."""

    tokens: Tokens
    placements: tuple[Placement, ...]
    """One for each slot of the job."""
    answers: Answers
    read_at: Tokens = ()
    """The positions that a reading adds up."""
    number: int = 0
    """Its place among the user's prompts, which has no bearing on its values."""
    baseline: Tokens = ()
    """For KL divergence, the prompt whose unedited run it is measured from."""

    @property
    def pools(self) -> tuple[str, ...]:
        return tuple(placement.pool for placement in self.placements if placement.pool)

    @property
    def sequences(self) -> tuple[Tokens, ...]:
        """Its own tokens, and its donors'."""
        return (self.tokens, *(placement.donor for placement in self.placements if placement.donor))


class Change(NamedTuple):
    part: Part
    slot: int
    along: str = ""
    """If set, the key of the job's vectors along which alone the part is changed."""


class Wiring(NamedTuple):
    edges: tuple[int, ...]
    """By their numbers in the model's graph."""
    spares: bool
    """Whether it is all the others that are replaced."""


class Variant(NamedTuple):
    """One intervention, run on every case. With no parts it is the unedited run, which costs nothing more."""

    changes: tuple[Change, ...]
    """Where two slots edit one value, the later wins."""
    receivers: tuple[Part, ...] = ()
    """If any, only these see the change. The kind "resid" after the last layer stands for the logits."""
    wiring: Wiring | None = None
    """In a job on edges, which has one slot, this takes the place of the rest."""

    @property
    def changed(self) -> tuple[Change, ...]:
        """The parts whose values differ from the unedited run's first."""
        return tuple(Change(receiver, 0) for receiver in self.receivers) or self.changes


class UserHook(NamedTuple):
    name: str
    call: Callable[..., Any]
    """Takes the activation, TransformerLens's hook point, and the batch's `cases`."""


class Job(NamedTuple):
    """Interventions that edit the same positions from the same sources, and differ in their parts."""

    variants: tuple[Variant, ...]
    fills: tuple[str, ...]
    """For each slot, what replaces an activation: "zero", "mean" or "donor"; or "steer", which adds to it."""
    pools: Mapping[str, Pool]
    """By a digest of their contents, so a case that names one says all there is to say."""
    steps: tuple[int | UserHook, ...]
    """The slots and the user's hooks, in the order that they act."""
    vectors: Mapping[str, np.ndarray]
    """[row, width], by a digest of their contents: an orthonormal basis, or what "steer" adds."""
    covering: Mapping[int, int]
    """For a slot that patches patterns, the slot that has the same donors at every position."""
    writers: tuple[Site, ...] = ()
    """Set in a job on edges: the sites that edges lead from."""

    @property
    def has_hooks(self) -> bool:
        return any(isinstance(step, UserHook) for step in self.steps)

    def sites(self, fill: str) -> set[Site]:
        """The sites that get this fill."""
        if self.writers:
            return set(self.writers if fill in self.fills else ())
        parts = (part for variant in self.variants for part, slot, _ in variant.changes if self.fills[slot] == fill)
        return {(part.kind, part.layer) for part in parts}
