"""Ways to change a run: ablations, patches and users' own hooks. They combine with `+`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from circuitcheck.core.circuit import Circuit, Parts, Roles
from circuitcheck.core.directions import Direction
from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.parts import Names, Part, parse_parts
from circuitcheck.core.prompt_set import PromptSet

METHODS = ("zero", "mean", "resample")
DIRECTIONS = ("restore", "corrupt")

Reference = PromptSet | str | None
"""Prompts, or the name of a column that holds one for each row. None is the corrupted twins, if there are any."""


@dataclass(frozen=True)
class Edit:
    circuit: Circuit
    method: str
    """One of METHODS, one of DIRECTIONS for the twin's values, "steer", or "own": what it gave to the reference."""
    reference: Reference = None
    seed: int = 0
    to: tuple[Part, ...] | str = ()
    """For a path: the head inputs that see the change, or "logits"."""
    all_other: tuple[str, ...] = ()
    """If any, the circuit is what is spared, and all else of these kinds is replaced."""
    amount: float = 0.0
    """How many times its vector `steer` adds."""

    @property
    def is_of_edges(self) -> bool:
        return bool(self.circuit.edges) or "edge" in self.all_other

    def __str__(self) -> str:
        if self.method == "steer":
            return f"{self.amount:+g} × {self.circuit}".replace("-", "−", self.amount < 0)
        done = {"restore": "restored", "corrupt": "corrupted"}.get(self.method, f"{self.method}-ablated")
        if self.all_other:
            others = "" if self.is_of_edges else "heads and MLPs " if "mlp" in self.all_other else "heads "
            return f"all {others}but {self.circuit} {done}"
        path = self.to if isinstance(self.to, str) else " ".join(map(str, self.to))
        return f"{self.circuit} {done}" + (path and f" toward {path}")


@dataclass(frozen=True)
class Hook:
    name: str
    function: Callable[..., Any]

    def __str__(self) -> str:
        return f"a hook at {self.name}"


@dataclass(frozen=True)
class Intervention:
    steps: tuple[Edit | Hook, ...] = ()
    """Where two meet at one activation, the later sees, or overwrites, what the earlier put there."""

    def __post_init__(self) -> None:
        if len(self.steps) > 1 and any(edit.to for edit in self.edits):
            raise CircuitcheckError("a path (to=) is measured against the unedited run, so it cannot be combined")
        if any(edit.is_of_edges and (edit.to or len(self.steps) > 1) for edit in self.edits):
            raise CircuitcheckError("edges combine with nothing else, and take no to=; name them all in one circuit")
        if {edit.method for edit in self.edits} >= set(DIRECTIONS):
            raise CircuitcheckError(
                "'restore' edits the corrupted run and 'corrupt' the clean one; they do not combine"
            )

    @property
    def edits(self) -> list[Edit]:
        return [step for step in self.steps if isinstance(step, Edit)]

    def __add__(self, other: Intervention) -> Intervention:
        return Intervention(self.steps + checked(other).steps)

    def __str__(self) -> str:
        return " and ".join(map(str, self.steps))

    def on(self, circuit: Circuit) -> Intervention:
        """The same single edit, with another circuit."""
        (edit,) = self.edits
        return Intervention((replace(edit, circuit=circuit),))


def ablate(
    parts: Parts, method: str = "zero", *, at: Roles | None = None, reference: Reference = None, seed: int = 0
) -> Intervention:
    """Replace the output of heads, MLPs or neurons, the residual stream or a direction, everywhere or `at` some roles.

    "mean" puts in its mean at that position over the `reference` prompts that line up, "resample" its value on one of
    them, chosen by `seed`, and "corrupt" its value on the prompt's own twin. The reference must lack what is being
    tested. By default it is the corrupted twins, or without any the prompts themselves, each answer weighted equally.
    """
    _one_of("method", method, (*METHODS, "corrupt"))
    if not isinstance(reference, Reference):
        raise CircuitcheckError(f"the reference must be prompts or a column's name, found {reference!r:.60}")
    if method == "corrupt" and isinstance(reference, PromptSet):
        raise CircuitcheckError("'corrupt' takes each prompt's own twin, so its reference can only be a column's name")
    return Intervention((Edit(Circuit(parts, at), method, reference, seed),))


def only(circuit: Parts, method: str = "mean", *, reference: Reference = None, seed: int = 0) -> Intervention:
    """Run the circuit alone: `ablate` every other head, and its own parts away from their roles.

    MLPs are left alone, as papers on heads do, unless the circuit names one; then the others are ablated too.
    For a circuit of edges, every other edge is ablated.
    """
    (edit,) = ablate(circuit, method, reference=reference, seed=seed).edits
    for part in edit.circuit.parts:
        if part.kind not in ("z", "mlp") or edit.circuit.along:
            raise CircuitcheckError(
                f"a circuit that runs alone holds heads and MLPs; {edit.circuit.along or part} is neither"
            )
    kinds = {"edge"} if edit.circuit.edges else {"z", *(part.kind for part in edit.circuit.parts)}
    return Intervention((replace(edit, all_other=tuple(sorted(kinds))),))


def patch(
    parts: Parts, direction: str = "restore", *, at: Roles | None = None, to: Names | None = None
) -> Intervention:
    """Put clean activations into the corrupted run ("restore"), or corrupted ones into the clean run ("corrupt").

    With `to` ("logits", or inputs such as "L9H9.q") only the direct path there carries the change.
    """
    receivers = () if to is None else "logits" if to == "logits" else parse_parts(to)
    return Intervention((Edit(Circuit(parts, at), _one_of("direction", direction, DIRECTIONS), to=receivers),))


def steer(direction: Direction, amount: float, *, at: Roles | None = None) -> Intervention:
    """Add `amount` times the direction's vector, at the length that it was given, everywhere or `at` some roles."""
    if not isinstance(direction, Direction) or len(direction.vectors) > 1:
        raise CircuitcheckError(f"steering takes a Direction with one vector, found {direction!r:.60}")
    if not isinstance(amount, Real) or not math.isfinite(amount):
        raise CircuitcheckError(f"the amount must be a finite number, found {amount!r:.60}")
    return Intervention((Edit(Circuit(direction, at), "steer", amount=float(amount)),))


def hook(name: str, function: Callable[..., Any]) -> Intervention:
    """A TransformerLens hook, `function(activation, hook)`.

    If it has a third parameter, `batch`, that has the `.prompts` along the activation's first axis, their `.indices`
    and `.tokens`, and `.at(roles)`, a [prompt, position] mask.
    """
    if not isinstance(name, str) or not callable(function):
        raise CircuitcheckError(f"expected a hook point's name and a function, found {name!r:.40} and {function!r:.40}")
    return Intervention((Hook(name, function),))


def checked(intervention: Intervention | None) -> Intervention:
    if not isinstance(intervention, Intervention | None):
        raise CircuitcheckError(
            f"expected ablate(...), only(...), patch(...), steer(...) or hook(...), found {intervention!r:.60}"
        )
    return intervention or Intervention()


def _one_of(what: str, value: str, allowed: tuple[str, ...]) -> str:
    if value not in allowed:
        raise CircuitcheckError(f"unknown {what} {value!r}; expected one of {', '.join(allowed)}")
    return value
