"""A circuit: some parts, each acting everywhere or at some roles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from circuitcheck.core.directions import Direction
from circuitcheck.core.errors import CircuitcheckError, PromptError
from circuitcheck.core.origins import Picked, journal
from circuitcheck.core.parts import Names, Part, parse_parts

Roles = str | Iterable[str]
Where = tuple[str, ...] | None
"""Roles, or None for every token."""
_MOST_NAMED = 10


@dataclass(frozen=True, init=False, repr=False)
class Circuit:
    """`Circuit("9.9 9.6 L10MLP")` acts at every token; `Circuit({"last": "9.9 9.6", "repeat": "5.5"})` at those roles.

    In a dict, the key None stands for every token. A name may also carry its role, as in "L6RESID@subject".
    """

    members: tuple[tuple[Part, Where], ...]
    along: Direction | None = None
    """If set, only this component of the parts is meant."""

    def __init__(self, parts: Parts, at: Roles | None = None) -> None:
        if at is not None and isinstance(parts, Circuit | Mapping):
            raise CircuitcheckError("at= is for a list of parts; a Circuit states its own roles")
        if isinstance(parts, Circuit):
            vars(self).update(vars(parts))
            return
        if isinstance(parts, Direction):
            object.__setattr__(self, "along", parts)
            parts = parts.sites
        found: dict[Part, Where] = {}
        for roles, names in parts.items() if isinstance(parts, Mapping) else _placed(parts, at):
            where = None if roles is None else role_names(roles)
            for part in parse_parts(names):
                earlier = found.get(part, ())
                found[part] = None if where is None or earlier is None else tuple(dict.fromkeys(earlier + where))
        if not found:
            raise CircuitcheckError("the circuit has no parts")
        object.__setattr__(self, "members", tuple(found.items()))

    @classmethod
    def of(cls, members: Iterable[tuple[Part, Where]]) -> Circuit:
        circuit = object.__new__(cls)
        object.__setattr__(circuit, "members", tuple(members))
        return circuit

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(part for part, _ in self.members)

    def by_roles(self) -> dict[Where, list[Part]]:
        groups: dict[Where, list[Part]] = {}
        for part, where in self.members:
            groups.setdefault(where, []).append(part)
        return groups

    def without(self, names: Names) -> Circuit:
        gone = parse_parts(names)
        if absent := [part for part in gone if part not in self.parts]:
            raise CircuitcheckError(f"{absent[0]} is not in the circuit")
        return Circuit.of(member for member in self.members if member[0] not in gone)

    def __len__(self) -> int:
        return len(self.members)

    def __str__(self) -> str:
        groups = self.by_roles()
        if self.along:
            return f"{self.along.name} in {self._spelled()}"
        if len(self) <= _MOST_NAMED:
            return self._spelled() or "nothing"
        return f"{len(self)} parts" + (_at(*groups) if len(groups) == 1 else " at their roles")

    def __repr__(self) -> str:
        return f"<Circuit: {self._spelled()}>"

    def _spelled(self) -> str:
        return "; ".join(" ".join(map(str, parts)) + _at(where) for where, parts in self.by_roles().items())


Parts = Names | Mapping[str | None, Names] | Circuit | Direction


def role_names(roles: Roles) -> tuple[str, ...]:
    names = roles.split() if isinstance(roles, str) else list(roles) if isinstance(roles, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise PromptError(f"expected roles such as 'subject', 'first+2' or 'last', found {roles!r}")
    return tuple(names)


def _placed(names: Any, at: Roles | None) -> list[tuple[Roles | None, Names]]:
    """Each group of names with its roles, which are `at` unless a name has its own."""
    if not isinstance(names, str | Part | list):
        return [(at, names)]
    listed = names if isinstance(names, list) else [names]
    if not any(isinstance(name, str) and "@" in name for name in listed):
        return [(at, names)]
    if at is not None:
        raise CircuitcheckError("at= is for names that do not state their own roles")
    found: list[tuple[Roles | None, Names]] = []
    for name in map(str, listed):
        choice = getattr(name, "choice", None) or journal().choices.get(tuple(name.split()))
        for part, _, role in (word.partition("@") for word in name.split()):
            found.append((role or None, Picked.by(choice, part) if choice else part))
    return found


def _at(where: Where) -> str:
    return f" at {', '.join(where)}" if where else ""
