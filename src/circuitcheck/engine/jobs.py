"""What the engine is asked to run, as plain tuples. A job's repr is its identity in the store."""

from typing import NamedTuple

from circuitcheck.parts import Part
from circuitcheck.prompts.tokens import Answers, Tokens


class Case(NamedTuple):
    """One prompt."""

    tokens: Tokens
    donor: Tokens = ()
    """The prompt whose activations are put in."""
    edited: Tokens = ()
    """The positions to edit."""

    def donor_position(self, position: int) -> int:
        """Prompts line up from the end. First tokens go with each other, as their activations are like no others."""
        shifted = position + len(self.donor) - len(self.tokens)
        return min(max(shifted, 1), len(self.donor) - 1) if position else 0


class Item(NamedTuple):
    """A case, its answers, and the positions that are read."""

    case: Case
    answers: Answers
    positions: Tokens = ()


class Variant(NamedTuple):
    """One intervention, run on every case. With no parts it is the unedited run, which costs nothing more."""

    parts: tuple[Part, ...]
    receivers: tuple[Part, ...] = ()
    """If any, only these see the change. The kind "resid" after the last layer stands for the logits."""


class Job(NamedTuple):
    variants: tuple[Variant, ...]
    fill: str
    """What replaces an activation: "zero", "mean" or "donor"."""
    reference: tuple[Case, ...] = ()
    """The prompts and positions that a mean is taken over."""
