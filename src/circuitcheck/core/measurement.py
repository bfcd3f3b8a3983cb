"""Per-prompt values that remember their prompts, the name of each value, their unit and where they came from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from html import escape
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
lazy import pandas as pd

from circuitcheck.core.arithmetic import KEEP_MEASUREMENTS, numpy_function, numpy_ufunc
from circuitcheck.core.axes import Means, axis_names, coordinates, layer_name
from circuitcheck.core.edges import parse_names
from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.influence import carried
from circuitcheck.core.numbers import is_count, numbers
from circuitcheck.core.origins import Choice, Origin, Picked, journal
from circuitcheck.core.parts import Names, Part, parse_parts
from circuitcheck.core.prompt_set import PromptSet


@dataclass(frozen=True, eq=False)
class Measurement(NDArrayOperatorsMixin):
    values: np.ndarray
    """[prompt, ...]. Booleans are treated as a rate."""
    prompts: PromptSet
    label: str = "value"
    unit: str = ""
    names: tuple[str, ...] = ()
    """What each value of a prompt belongs to, such as "L7H3", in flattened order. Arithmetic aligns by these."""
    rounding: Any = 0.0
    """How far the model's rounding could have moved each value; for a rate, 1 where it could have flipped."""
    origin: Origin = field(default_factory=Origin)
    rates: tuple[Measurement, Measurement] | None = None
    """If this is one rate minus another, the two: such a difference needs its own interval."""
    influence: np.ndarray | None = None
    """What each prompt adds to the sum of all the values by being in an ablation's reference. Intervals count it in."""

    def __post_init__(self) -> None:
        if np.shape(self.values)[:1] != (len(self.prompts),):
            raise CircuitcheckError(
                f"{self.label}: values of shape {np.shape(self.values)} for {len(self.prompts)} prompts"
            )
        if np.ma.is_masked(self.values):
            numbers(self.values, self.prompts)
        if isinstance(inner := self.values, Measurement):
            object.__setattr__(self, "origin", self.origin | inner.origin)
            object.__setattr__(self, "rounding", np.maximum(self.rounding, inner.rounding))
            object.__setattr__(self, "influence", inner.influence)
        object.__setattr__(self, "values", np.asarray(self.values))
        object.__setattr__(self, "rounding", np.broadcast_to(self.rounding, self.shape))
        if self.names and len(self.names) != self.values[0:1].size:
            raise CircuitcheckError(f"{self.label}: {len(self.names)} names for values of shape {self.shape}")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @cached_property
    def axes(self) -> dict[str, tuple[Any, ...]]:
        """Each axis by name, with its coordinates, such as {"prompt": (...), "layer": (1, 2), "head": (0, 1, 2)}."""
        others = coordinates(self.names, self.shape[1:])
        return {
            "prompt": tuple(self.prompts.texts),
            **dict(zip(axis_names(self.names, self.shape[1:]), others, strict=True)),
        }

    @property
    def models(self) -> list[str]:
        return [stamp.model for stamp in self.origin.models]

    @property
    def method(self) -> str:
        """What replaced the parts, and where it came from, in words."""
        return " ".join(self.origin.methods)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return carried(numpy_ufunc, ufunc, method, inputs, options)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, options: Any) -> Any:
        return carried(numpy_function, function, args, options)

    __hash__ = object.__hash__

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    def __bool__(self) -> bool:
        raise CircuitcheckError("a measurement is neither true nor false; pass it to evidence.above or evidence.below")

    def __getitem__(self, key: Any) -> Any:
        """By name, `sweep["L7H3"]`, or as an array. Only a single prompt's index gives plain numbers."""
        if isinstance(key, str | Part):
            return self.named(key)
        rows, *rest = key if isinstance(key, tuple) else (key,)
        if rows is Ellipsis:
            rows, rest = slice(None), [Ellipsis, *rest]
        kept = np.arange(len(self))[np.asarray(rows) if isinstance(rows, Measurement) else rows]
        if kept.ndim == 0:
            return self.values[key]
        if kept.ndim > 1 or (not isinstance(rows, slice) and any(np.ndim(index) for index in rest)):
            raise CircuitcheckError("choose the prompts and the parts in two steps, as in sweep[rows][:, columns]")
        some = self if isinstance(rows, slice) and rows == slice(None) else self._take(kept.tolist())
        places = np.arange(self.values[:1].size).reshape(self.shape[1:])
        return some._columns(np.asarray(places[tuple(rest)])) if rest else some

    def named(self, names: Names) -> Measurement:
        """[prompt] for one name, and [prompt, part] for several."""
        known = self.known(names)
        places = np.array([self._places[name] for name in known])
        found = self._columns(places.squeeze())
        return replace(found, origin=self.origin | Origin.of_names(*known))

    def each(self, names: Names | None = None) -> dict[str, Measurement]:
        """One measurement per head, for a claim about every one of them."""
        return {name: self[name] for name in self.known(self.names if names is None else names)}

    def known(self, names: Names) -> list[str]:
        """The names as this measurement spells them."""
        given: list[Any] = [names] if isinstance(names, str | Part) else list(names)
        if isinstance(names, str) and "@" in names:
            given = [names] if names in self._places else names.split()
        elif not all(isinstance(name, str) and name in self._places for name in given):
            given = list(map(str, parse_names(given[0] if len(given) == 1 else given)))
        for name in given:
            if name not in self._places:
                held = f"{self.names[0]} to {self.names[-1]}" if self.names else "no named values"
                raise CircuitcheckError(f"{name} is not in this measurement, which holds {held}")
        return given

    def by_layer(self) -> Measurement:
        """Add up each layer's heads."""
        if not self.names:
            raise CircuitcheckError(f"{self.label} has no named parts to add up by layer")
        layers, layer_of = np.unique([part.layer for part in parse_parts(self.names)], return_inverse=True)
        members = (layer_of[:, None] == np.arange(len(layers))).astype(float)
        names, label = tuple(map(layer_name, layers)), f"summed {self.label}"
        return self._mapped(lambda each: each.reshape(len(self), -1) @ members, label=label, names=names, rates=None)

    def mean(self, axis: int | str | None = 0, **options: Any) -> Any:
        """Over prompts, plain numbers. Over another axis, such as "head", a measurement."""
        found: Any = np.mean(self, axis, **options)  # type: ignore[arg-type]
        return Means.of(found, self.names) if type(found) is np.ndarray and self.names else found

    def __getattr__(self, name: str) -> Any:
        """An array's methods, such as `.sum("head")`, `.clip(0, 1)` and `.tolist()`."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a measurement has no attribute {name!r}")
        return partial(getattr(np, name), self) if name in KEEP_MEASUREMENTS else getattr(self.values, name)

    def top(self, count: int) -> list[str]:
        """The names with the largest means, largest first. They get no verdict on these prompts; see `discover`."""
        if not self.names or not is_count(count):
            raise CircuitcheckError(f"cannot take the top {count} of {self.label}, which has {len(self.names)} names")
        order = np.argsort(-numbers(self).mean(0), kind="stable")[:count]
        choice = Choice(tuple(self.names[index] for index in order), len(self.names), self.prompts.identities)
        journal().choices[choice.names] = choice
        return [Picked.by(choice, name) for name in choice.names]

    def on(self, prompts: PromptSet) -> Measurement:
        """The values of those prompts that are also in another set."""
        wanted = set(prompts.texts)
        return self._take([index for index, text in enumerate(self.prompts.texts) if text in wanted])

    def where(self, **columns: str) -> Measurement:
        # By row, not by text: repeats of a prompt can differ in these columns.
        wanted = set(map(id, self.prompts.where(**columns)))
        return self._take([index for index, row in enumerate(self.prompts) if id(row) in wanted])

    def by(self, column: str) -> dict[str, Measurement]:
        """One measurement for each of a column's values."""
        groups: dict[str, list[int]] = {}
        for index, value in enumerate(self.prompts.column(column)):
            groups.setdefault(value, []).append(index)
        return {value: self._take(rows) for value, rows in groups.items()}

    def labelled(self, label: str, unit: str | None = None) -> Measurement:
        return replace(self, label=label, unit=self.unit if unit is None else unit)

    def isin(self, options: Sequence[Sequence[Any]]) -> Measurement:
        """Whether each prompt's value is among that prompt's options."""
        if self.values.dtype.kind == "f":
            numbers(self)
        found = [value in allowed for value, allowed in zip(self.values.tolist(), options, strict=True)]
        return Measurement(np.array(found), self.prompts, self.label, "rate", (), self.rounding > 0, self.origin)

    def to_frame(self) -> pd.DataFrame:
        """One row per prompt: its columns, then the value, or one value per head."""
        flat = self.values.reshape(len(self), -1)
        columns = self.names or (["value"] if self.values.ndim == 1 else range(flat.shape[1]))
        described = self.prompts.to_frame().rename(columns={"value": "value (file)"})
        return described.join(pd.DataFrame(flat, columns=list(columns)))

    def __repr__(self) -> str:
        numeric = self.values.ndim == 1 and self.values.dtype.kind in "bfi"
        summary = f"mean {self.mean():+.4g}" if numeric else f"shape {self.shape}"
        method = self.method and f". {self.method}"
        return f"<{self.label}: {summary} over {len(self)} prompts of {self.prompts.name}{method}>"

    def _repr_html_(self) -> str:
        return f"<p>{escape(repr(self)[1:-1])}</p>" + self.to_frame().to_html(max_rows=10, max_cols=12)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    def _columns(self, places: np.ndarray) -> Measurement:
        """`places` are in the flattened values of a prompt, and give the result its shape."""
        index: Any = (slice(None), *np.unravel_index(places, self.shape[1:]))
        names = tuple(self.names[place] for place in np.ravel(places)) if self.names else ()
        label, names = (f"{names[0]} {self.label}", ()) if names and np.ndim(places) == 0 else (self.label, names)
        rates = self.rates and (self.rates[0]._columns(places), self.rates[1]._columns(places))
        return self._mapped(itemgetter(index), names=names, label=label, rates=rates)

    def _take(self, kept: list[int]) -> Measurement:
        rates = self.rates and (self.rates[0]._take(kept), self.rates[1]._take(kept))
        return self._mapped(itemgetter(kept), prompts=self.prompts.take(kept), rates=rates)

    def _mapped(self, change: Callable[[np.ndarray], np.ndarray], **changes: Any) -> Measurement:
        """`change` picks or adds up values, and so does the same to all that each value carries."""
        influence = None if self.influence is None else change(self.influence)
        return replace(self, values=change(self.values), rounding=change(self.rounding), influence=influence, **changes)
