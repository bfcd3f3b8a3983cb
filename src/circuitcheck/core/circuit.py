"""A circuit: some parts, each acting everywhere or at some roles; or some edges."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from circuitcheck.core.directions import Direction
from circuitcheck.core.edges import Edge, are_edges, listed, parse_edges, parse_names
from circuitcheck.core.errors import CircuitcheckError, PromptError
from circuitcheck.core.graph import Graph
from circuitcheck.core.origins import Choice, Origin, Picked, journal
from circuitcheck.core.parts import Names, Part, parse_parts

Roles = str | Iterable[str]
Where = tuple[str, ...] | None
"""Roles, or None for every token."""
_MOST_NAMED, _MOST_EDGES_NAMED = 10, 3


@dataclass(frozen=True, init=False, repr=False)
class Circuit:
    """`Circuit("9.9 9.6 L10MLP")` acts at every token; `Circuit({"last": "9.9 9.6", "repeat": "5.5"})` at those roles.

    In a dict, the key None stands for every token. A name may also carry its role, as in "L6RESID@subject".
    `Circuit("input->m0 m0->a9.h9<v> a9.h9->logits")` is one of edges, which act at every token.
    """

    members: tuple[tuple[Part, Where], ...]
    along: Direction | None = None
    """If set, only this component of the parts is meant."""
    edges: tuple[Edge, ...] = ()
    graph: Graph | None = None
    """The shape of the model that the edges are for, if that is known."""
    scores: Mapping[Edge, float] = field(default_factory=dict, compare=False)
    choice: Choice | None = field(default=None, compare=False)
    """Set if the edges were chosen on data."""

    def __init__(self, parts: Parts, at: Roles | None = None) -> None:
        if at is not None and isinstance(parts, Circuit | Mapping):
            raise CircuitcheckError("at= is for a list of parts; a Circuit states its own roles")
        if isinstance(parts, Circuit):
            vars(self).update(vars(parts))
            return
        vars(self).update(members=(), scores={})
        if are_edges(parts := list(parts) if isinstance(parts, Iterator) else parts):
            if at is not None:
                raise CircuitcheckError("edges act at every token, so they take no at=")
            given = listed(parts)
            words = tuple(word for name in given if isinstance(name, str) for word in name.split())
            choice = next(iter(Origin.of_names(*given).choices), None) or journal().choices.get(words)
            vars(self).update(edges=parse_edges(given), choice=choice)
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
        vars(circuit).update(members=tuple(members), scores={})
        return circuit

    @classmethod
    def of_edges(
        cls,
        edges: Iterable[Edge],
        graph: Graph | None,
        scores: Mapping[Edge, float] | None = None,
        choice: Choice | None = None,
    ) -> Circuit:
        circuit = cls.of(())
        vars(circuit).update(edges=tuple(edges), graph=graph, scores=scores or {}, choice=choice)
        return circuit

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(part for part, _ in self.members)

    @property
    def nodes(self) -> tuple[Part, ...]:
        """The heads and MLPs that its edges join."""
        ends = {end for edge in self.edges for end in (edge.writer, edge.node) if end.kind in ("z", "mlp")}
        return tuple(sorted(ends, key=lambda part: (part.layer, part.kind == "mlp", part.unit)))

    def with_edges(self, edges: Iterable[Edge]) -> Circuit:
        return Circuit.of_edges(edges, self.graph, self.scores, self.choice)

    def pruned(self) -> Circuit:
        """Less the edges on no path from the input to the logits. Against the corrupted run, they change nothing."""
        layers, heads = (max((getattr(part, key) for part in self.nodes), default=0) + 1 for key in ("layer", "unit"))
        graph = Graph(layers, heads, parallel=False)
        return self.with_edges(graph.edges(graph.connected(graph.numbers(self.edges)))) if self.edges else self

    def by_roles(self) -> dict[Where, list[Part]]:
        groups: dict[Where, list[Part]] = {}
        for part, where in self.members:
            groups.setdefault(where, []).append(part)
        return groups

    def without(self, names: Names | Edge | Iterable[Edge]) -> Circuit:
        """Less those parts or edges. A circuit of edges loses every edge of a part."""
        gone, held = dict.fromkeys(parse_names(names)), {*self.parts, *self.edges, *self.nodes}
        if absent := [each for each in gone if each not in held]:
            raise CircuitcheckError(f"{absent[0]} is not in the circuit")
        if self.edges:
            return self.with_edges(
                edge for edge in self.edges if gone.keys().isdisjoint([edge, edge.writer, edge.node])
            )
        return Circuit.of(member for member in self.members if member[0] not in gone)

    def __len__(self) -> int:
        return len(self.members) + len(self.edges)

    def __str__(self) -> str:
        groups = self.by_roles()
        if self.along:
            return f"{self.along.name} in {self._spelled()}"
        if len(self.edges) > _MOST_EDGES_NAMED:
            return f"{len(self):,} edges"
        if len(self) <= _MOST_NAMED:
            return self._spelled() or "nothing"
        return f"{len(self)} parts" + (_at(*groups) if len(groups) == 1 else " at their roles")

    def __repr__(self) -> str:
        return f"<Circuit: {self if self.edges else self._spelled()}>"

    def _spelled(self) -> str:
        if self.edges:
            return " ".join(map(str, self.edges))
        return "; ".join(" ".join(map(str, parts)) + _at(where) for where, parts in self.by_roles().items())


Parts = Names | Edge | Iterable[Edge] | Mapping[str | None, Names] | Circuit | Direction


def role_names(roles: Roles) -> tuple[str, ...]:
    names = roles.split() if isinstance(roles, str) else list(roles) if isinstance(roles, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise PromptError(f"expected roles such as 'subject', 'first+2' or 'last', found {roles!r}")
    return tuple(names)


def _placed(names: Any, at: Roles | None) -> list[tuple[Roles | None, Names]]:
    """Each group of names with its roles, which are `at` unless a name has its own."""
    if not isinstance(names, str | Part | list):
        return [(at, names)]
    if not any(isinstance(name, str) and "@" in name for name in listed(names)):
        return [(at, names)]
    if at is not None:
        raise CircuitcheckError("at= is for names that do not state their own roles")
    found: list[tuple[Roles | None, Names]] = []
    for name in map(str, listed(names)):
        choice = getattr(name, "choice", None) or journal().choices.get(tuple(name.split()))
        for part, _, role in (word.partition("@") for word in name.split()):
            found.append((role or None, Picked.by(choice, part) if choice else part))
    return found


def _at(where: Where) -> str:
    return f" at {', '.join(where)}" if where else ""
