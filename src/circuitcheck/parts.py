"""Names for the parts of a model: L7H3, L9H9.q, L5MLP and L5N120."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from circuitcheck.errors import CircuitcheckError

HEAD_INPUTS = ("q", "k", "v")
_NAME = re.compile(
    r"L(?P<layer>\d{1,6})(?:H(?P<head>\d{1,6})(?:\.(?P<input>[qkv]))?|N(?P<neuron>\d{1,7})|MLP)",
    re.IGNORECASE | re.ASCII,
)


class Part(NamedTuple):
    layer: int
    kind: str
    """One of "z" (a head's output), "q", "k", "v", "neuron" or "mlp"."""
    unit: int = 0
    """Which head or neuron of the layer."""

    def __str__(self) -> str:
        if self.kind == "mlp":
            return f"L{self.layer}MLP"
        if self.kind == "neuron":
            return f"L{self.layer}N{self.unit}"
        return f"L{self.layer}H{self.unit}" + ("" if self.kind == "z" else f".{self.kind}")


Names = str | Iterable[str | Part]


def parse_parts(names: Names) -> tuple[Part, ...]:
    """Read names separated by spaces or commas, keeping their order."""
    text = names if isinstance(names, str) else " ".join(map(str, [names] if isinstance(names, Part) else names))
    parts = tuple(dict.fromkeys(_parse_one(name) for name in text.replace(",", " ").split()))
    if not parts:
        raise CircuitcheckError("no head or MLP was named; expected something like 'L7H3 L9H5'")
    return parts


def parse_heads(names: Names) -> tuple[Part, ...]:
    heads = parse_parts(names)
    for head in heads:
        if head.kind != "z":
            raise CircuitcheckError(f"{head} is not an attention head; expected a name like L7H3")
    return heads


def all_heads(n_layers: int, n_heads: int, kind: str = "z") -> list[Part]:
    return [Part(layer, kind, head) for layer in range(n_layers) for head in range(n_heads)]


def _parse_one(name: str) -> Part:
    match = _NAME.fullmatch(name)
    if not match:
        raise CircuitcheckError(
            f"cannot read {name!r}: expected a head (L7H3), its query, key or value (L7H3.q), "
            "an MLP (L5MLP) or a neuron (L5N120)"
        )
    layer = int(match["layer"])
    if match["head"]:
        return Part(layer, (match["input"] or "z").lower(), int(match["head"]))
    return Part(layer, "neuron", int(match["neuron"])) if match["neuron"] else Part(layer, "mlp")
