"""Ways to change a run: ablations, patches and users' own hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from circuitcheck.errors import CircuitcheckError
from circuitcheck.parts import Names, Part, parse_parts
from circuitcheck.prompts.sets import PromptSet

METHODS = ("zero", "mean", "resample")
DIRECTIONS = ("restore", "corrupt")

Roles = str | Iterable[str]


@dataclass(frozen=True)
class Edit:
    parts: tuple[Part, ...]
    method: str
    """One of METHODS for an ablation, or of DIRECTIONS for a patch."""
    at: tuple[str, ...] | None = None
    reference: PromptSet | None = None
    seed: int = 0
    to: tuple[Part, ...] | str = ()
    """For a path: the head inputs that see the change, or "logits"."""

    def __str__(self) -> str:
        named = " ".join(map(str, self.parts)) if len(self.parts) <= 10 else f"{len(self.parts)} parts"
        done = {"restore": "restored", "corrupt": "corrupted"}.get(self.method, f"{self.method}-ablated")
        path = self.to if isinstance(self.to, str) else " ".join(map(str, self.to))
        return f"{named} {done}" + (f" at {', '.join(self.at)}" if self.at else "") + (path and f" toward {path}")


@dataclass(frozen=True)
class Hooks:
    hooks: tuple[tuple[str, Callable[..., Any]], ...]

    def __add__(self, other: Hooks) -> Hooks:
        return Hooks(self.hooks + other.hooks)

    def __str__(self) -> str:
        return "hooked at " + ", ".join(name for name, _ in self.hooks)


Intervention = Edit | Hooks


def ablate(
    parts: Names, method: str = "zero", *, at: Roles | None = None, reference: PromptSet | None = None, seed: int = 0
) -> Edit:
    """Replace the output of heads, MLPs or neurons, everywhere or `at` some roles.

    "mean" puts in its average over those positions of the `reference` prompts (by default, the ones measured), and
    "resample" its value on another of them, chosen by `seed`.
    """
    return Edit(parse_parts(parts), _one_of("method", method, METHODS), _roles(at), reference, seed)


def patch(parts: Names, direction: str = "restore", *, at: Roles | None = None, to: Names | None = None) -> Edit:
    """Put clean activations into the corrupted run ("restore"), or corrupted ones into the clean run ("corrupt").

    With `to` ("logits", or inputs such as "L9H9.q") only the direct path there carries the change.
    """
    receivers = () if to is None else "logits" if to == "logits" else parse_parts(to)
    return Edit(parse_parts(parts), _one_of("direction", direction, DIRECTIONS), _roles(at), to=receivers)


def hook(name: str, function: Callable[..., Any]) -> Hooks:
    """A TransformerLens hook, `function(activation, hook)`. Add several together with +."""
    return Hooks(((name, function),))


def _roles(at: Roles | None) -> tuple[str, ...] | None:
    return None if at is None else tuple(at.split() if isinstance(at, str) else at)


def _one_of(what: str, value: str, allowed: tuple[str, ...]) -> str:
    if value not in allowed:
        raise CircuitcheckError(f"unknown {what} {value!r}; expected one of {', '.join(allowed)}")
    return value
