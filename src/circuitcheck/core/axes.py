"""The axes of a measurement after its prompts. Every value has a name, and the axes are read from those names."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.parts import Part, parse_parts

Shape = tuple[int, ...]


class Means(np.ndarray):
    """Means over prompts that keep their names, so that they align with a measurement. Views of them do not."""

    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, values: np.ndarray, names: tuple[str, ...]) -> Means:
        means = values.view(cls)
        means.names = names
        return means

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if return_scalar:
            return np.asarray(array)[()]
        return Means.of(array, self.names) if context and array.shape == self.shape else np.asarray(array)


def layer_name(layer: int) -> str:
    return f"layer {layer}"


def axis_names(names: Sequence[str], shape: Shape) -> list[str]:
    if len(shape) == 2 and (parts := _by_layer(names, shape)):
        return ["layer", "neuron" if parts[0].kind == "neuron" else "head"]
    if len(shape) == 2 and _by_role(names, shape):
        return ["layer", "role"]
    if len(shape) == 1 and names:
        return ["layer" if all(name.startswith("layer ") for name in names) else "part"]
    return [f"axis {axis}" for axis in range(1, len(shape) + 1)]


def coordinates(names: Sequence[str], shape: Shape) -> list[tuple[Any, ...]]:
    if len(shape) == 2 and (parts := _by_layer(names, shape)):
        return [tuple(part.layer for part in parts[:: shape[1]]), tuple(part.unit for part in parts[: shape[1]])]
    if len(shape) == 2 and (found := _by_role(names, shape)):
        return found
    if axis_names(names, shape) == ["layer"]:
        return [tuple(int(name.split()[1]) for name in names)]
    return [tuple(names)] if len(shape) == 1 and names else [tuple(range(size)) for size in shape]


def places(wanted: Sequence[str], held: Sequence[str]) -> list[int]:
    """Where each wanted name is among those held. A layer's value serves for each of its heads."""
    place = {name: index for index, name in enumerate(held)}
    if held[0].startswith("layer ") and not wanted[0].startswith("layer "):
        wanted = [layer_name(part.layer) for part in parse_parts(wanted)]
    if odd := sorted(place.keys() ^ set(wanted)):
        raise CircuitcheckError(
            f"only one side has {odd[0]}, so the two cannot be aligned; choose the same parts, as in a['L7H3 L9H5']"
        )
    return [place[name] for name in wanted]


def _by_role(names: Sequence[str], shape: Shape) -> list[tuple[Any, ...]]:
    """The layers and the roles, if the names are those of a trace."""
    if not names or not all("@" in name for name in names):
        return []
    layers = tuple(part.layer for name in names[:: shape[1]] for part in parse_parts(name.partition("@")[0]))
    return [layers, tuple(name.partition("@")[2] for name in names[: shape[1]])]


def _by_layer(names: Sequence[str], shape: Shape) -> tuple[Part, ...]:
    """The parts, if they form a table of layers and units."""
    try:
        parts = parse_parts(names)
    except CircuitcheckError:
        return ()
    table = [(row.layer, column.unit) for row in parts[:: shape[1]] for column in parts[: shape[1]]]
    return parts if table == [(part.layer, part.unit) for part in parts] else ()
