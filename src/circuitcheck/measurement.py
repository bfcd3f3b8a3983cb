"""Per-prompt values that remember their prompts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from circuitcheck.errors import CircuitcheckError
from circuitcheck.parts import Names, Part, parse_parts
from circuitcheck.prompts.sets import PromptSet

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Measurement:
    values: np.ndarray
    """[prompt, ...]. Booleans are treated as a rate."""
    prompts: PromptSet
    label: str = "value"
    unit: str = ""
    names: tuple[str, ...] = ()
    """What each value of a prompt belongs to, such as "L7H3", in flattened order."""
    rates: tuple[np.ndarray, np.ndarray] | None = None
    """If this is one rate minus another, the two: such a difference needs its own interval."""

    __array_priority__ = 100

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", np.asarray(self.values))
        if self.values.shape[:1] != (len(self.prompts),):
            raise CircuitcheckError(f"{self.label}: values of shape {self.shape} for {len(self.prompts)} prompts")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.values)

    def __bool__(self) -> bool:
        raise CircuitcheckError("a measurement is neither true nor false; pass it to evidence.above or evidence.below")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, key: Any) -> Any:
        """`sweep["L7H3"]` and `sweep[:, 7, 3]` keep the prompts; other indices give plain numbers."""
        if isinstance(key, str | Part):
            name = str(key) if str(key) in self.names else " ".join(map(str, parse_parts(str(key))))
            if name not in self.names:
                held = f"{self.names[0]} to {self.names[-1]}" if self.names else "one value per prompt"
                raise CircuitcheckError(f"{name} is not in this measurement, which holds {held}")
            values = self.values.reshape(len(self), -1)[:, self.names.index(name)]
            return Measurement(values, self.prompts, f"{name} {self.label}", self.unit)
        if isinstance(key, tuple) and isinstance(key[0], slice) and key[0] == slice(None):
            names = np.array(self.names).reshape(self.shape[1:])[key[1:]].ravel().tolist() if self.names else []
            return self[names[0]] if len(names) == 1 else replace(self, values=self.values[key], names=tuple(names))
        return self.values[key]

    def each(self, names: Names | None = None) -> dict[str, Measurement]:
        """One measurement per head, for a claim about every one of them."""
        return {name: self[name] for name in (self.names if names is None else map(str, parse_parts(names)))}

    def by_layer(self) -> Measurement:
        """Add up each layer's heads."""
        names = tuple(f"layer {layer}" for layer in range(self.shape[1]))
        return replace(self, values=self.values.sum(2), label=f"summed {self.label}", names=names)

    def mean(self, axis: int | None = 0, **options: Any) -> Any:
        """The mean over prompts."""
        return self.values.mean(axis, **options)

    def top(self, count: int) -> list[str]:
        """The names with the largest means, largest first."""
        return [self.names[index] for index in np.argsort(-self.mean().ravel(), kind="stable")[:count]]

    def on(self, prompts: PromptSet) -> Measurement:
        """The values of those prompts that are also in another set."""
        wanted = set(prompts.texts)
        return self._take([index for index, text in enumerate(self.prompts.texts) if text in wanted])

    def where(self, **columns: str) -> Measurement:
        # By row, not by text: repeats of a prompt can differ in these columns.
        wanted = set(map(id, self.prompts.where(**columns)))
        return self._take([index for index, row in enumerate(self.prompts) if id(row) in wanted])

    def _take(self, kept: list[int]) -> Measurement:
        rates = self.rates and (self.rates[0][kept], self.rates[1][kept])
        return replace(self, values=self.values[kept], prompts=self.prompts.take(kept), rates=rates)

    def labelled(self, label: str, unit: str | None = None) -> Measurement:
        return replace(self, label=label, unit=self.unit if unit is None else unit)

    def isin(self, options: Sequence[Sequence[Any]]) -> Measurement:
        """Whether each prompt's value is among that prompt's options."""
        found = [value in allowed for value, allowed in zip(self.values.tolist(), options, strict=True)]
        return Measurement(np.array(found), self.prompts, self.label, "rate")

    def __sub__(self, other: Any) -> Measurement:
        result = self._combine(operator.sub, "−", other)
        if isinstance(other, Measurement) and self.values.dtype == other.values.dtype == bool:
            return replace(result, rates=(self.values, other.values))
        return result

    def __add__(self, other: Any) -> Measurement:
        return self._combine(operator.add, "+", other)

    def __mul__(self, other: Any) -> Measurement:
        return self._combine(operator.mul, "×", other)

    def __truediv__(self, other: Any) -> Measurement:
        return self._combine(operator.truediv, "/", other)

    def __gt__(self, other: Any) -> Measurement:
        return replace(self._combine(operator.gt, ">", other), unit="rate")

    def __lt__(self, other: Any) -> Measurement:
        return replace(self._combine(operator.lt, "<", other), unit="rate")

    def __rsub__(self, other: Any) -> Measurement:
        return (-self + other).labelled(f"{other} − {self.label}")

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Measurement:
        return replace(self, values=-self.values.astype(float), label=f"−{_bracketed(self.label)}", rates=None)

    def __abs__(self) -> Measurement:
        return replace(self, values=abs(self.values), label=f"|{self.label}|", rates=None)

    def _combine(self, operation: Callable[[Any, Any], np.ndarray], sign: str, other: Any) -> Measurement:
        ours, names, unit = self.values.astype(float), self.names, self.unit
        if isinstance(other, Measurement):
            if other.prompts.texts != self.prompts.texts:
                raise CircuitcheckError(
                    f"{self.prompts!r} and {other.prompts!r} are not the same prompts in the same order, so they "
                    "cannot be paired; compare them with difference(a, b)"
                )
            theirs, label, names = other.values.astype(float), other.label, names or other.names
            unit = "" if sign == "/" else unit
        else:
            theirs = np.asarray(other, float)
            label = f"{other:g}" if theirs.ndim == 0 else "weights"
        # Transposed, so that one value per prompt spreads over that prompt's heads.
        return Measurement(
            operation(ours.T, theirs.T).T, self.prompts, f"{self.label} {sign} {_bracketed(label)}", unit, names
        )

    def to_frame(self) -> pd.DataFrame:
        """One row per prompt: its columns, then the value, or one value per head."""
        import pandas as pd

        flat = self.values.reshape(len(self), -1)
        columns = self.names or (["value"] if self.values.ndim == 1 else range(flat.shape[1]))
        described = self.prompts.to_frame().rename(columns={"value": "value (file)"})
        return described.join(pd.DataFrame(flat, columns=list(columns)))

    def __repr__(self) -> str:
        numeric = self.values.ndim == 1 and self.values.dtype.kind in "bfi"
        summary = f"mean {self.mean():+.4g}" if numeric else f"shape {self.shape}"
        return f"<{self.label}: {summary} over {len(self)} prompts of {self.prompts.name}>"

    def _repr_html_(self) -> str:
        return f"<p>{escape(repr(self)[1:-1])}</p>" + self.to_frame().to_html(max_rows=10, max_cols=12)


def _bracketed(label: str) -> str:
    return f"({label})" if " − " in label or " + " in label else label
