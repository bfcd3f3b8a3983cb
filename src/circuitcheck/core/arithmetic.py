"""NumPy's operations on measurements: aligned by name, and keeping their prompts, unit and rounding."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from circuitcheck.core.axes import layer_name, places
from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.numbers import numbers

if TYPE_CHECKING:
    from circuitcheck.core.measurement import Measurement

Options = dict[str, Any]

_COMPARISONS = {"greater": ">", "greater_equal": "≥", "less": "<", "less_equal": "≤", "equal": "=", "not_equal": "≠"}
_SIGNS = _COMPARISONS | {"add": "+", "subtract": "−", "multiply": "×", "divide": "/", "power": "**"}
_SIGNS |= {"bitwise_and": "and", "bitwise_or": "or"}
_FORMS = {"negative": "−{}", "absolute": "|{}|", "invert": "not {}"}
_KEEP_UNIT = {"add", "subtract", "negative", "positive", "absolute", "fabs", "maximum", "minimum", "clip", "round"}
_KEEP_UNIT |= {"where", "nan_to_num", "copy", "astype"}
_ELEMENTWISE = {"clip", "where", "round", "around", "nan_to_num", "copy", "isclose", "astype"}
_REDUCTIONS = {"sum", "mean", "max", "min", "amax", "amin", "median", "std", "var", "prod", "any", "all", "norm"}
_REDUCTIONS |= {"average", "nansum", "nanmean", "nanmax", "nanmin", "argmax", "argmin", "count_nonzero"}
_CHOOSE_ROWS = {"take", "delete", "flip", "roll", "repeat", "tile"}
KEEP_MEASUREMENTS = _ELEMENTWISE | _REDUCTIONS | _CHOOSE_ROWS


def numpy_ufunc(operation: np.ufunc, method: str, inputs: Sequence[Any], options: Options) -> Any:
    if (out := options.pop("out", None)) and not _is_measurement(out[0]):  # `m += 1` makes a new measurement.
        options["out"] = out
    if method == "__call__" and operation is np.matmul and _is_measurement(inputs[0]) and inputs[0].ndim > 1:
        weights = np.asarray(inputs[1])
        found, rounding = inputs[0].values @ weights, inputs[0].rounding @ abs(weights)
        return replace(inputs[0], values=found, rounding=rounding, names=(), unit="", rates=None)
    if method == "__call__" and operation.signature is None and operation.nout == 1 and "out" not in options:
        return _elementwise(partial(operation, **options), operation.__name__, inputs)
    return getattr(operation, method)(*_plain(inputs), **options)


def numpy_function(operation: Callable[..., Any], args: Sequence[Any], options: Options) -> Any:
    name = operation.__name__
    if name in _ELEMENTWISE and not (name == "where" and len(args) == 1):
        count, keys = len(args), list(options)
        return _elementwise(
            lambda *given: operation(*given[:count], **dict(zip(keys, given[count:], strict=True))),
            name,
            [*args, *options.values()],
        )
    if name in _REDUCTIONS and args and _is_measurement(args[0]) and len(args) <= (1 if name == "norm" else 2):
        axis = args[1] if len(args) > 1 else options.pop("axis", None)
        return _reduced(partial(operation, **options), name, args[0], axis)
    if name in _CHOOSE_ROWS and args and _is_measurement(args[0]) and args[0].ndim == 1:
        return args[0][operation(np.arange(len(args[0])), *_plain(args[1:]), **options)]
    if name in ("concatenate", "stack") and all(map(_is_measurement, args[0])):
        axis = args[1] if len(args) > 1 else options.get("axis", 0)
        if name == "concatenate" and axis == 0:
            return _concatenated(args[0])
        if name == "stack" and axis != 0:
            lead = _lead(args[0])
            values, rounding = zip(*(_aligned(each, lead) for each in args[0]), strict=True)
            return _result(args[0], np.stack(values, axis), np.stack(rounding, axis), names=())
    return operation(*_plain(args), **dict(zip(options, _plain(list(options.values())), strict=True)))


def _elementwise(operation: Callable[..., Any], name: str, inputs: Sequence[Any]) -> Measurement:
    measured = list(filter(_is_measurement, inputs))
    lead = _lead(measured)
    values, roundings = map(list, zip(*(_aligned(each, lead) for each in inputs), strict=True))
    are_rates = all(each.values.dtype == bool for each in measured)
    counts = name in ("add", "subtract", "multiply", "negative")  # NumPy would treat booleans as logic.

    def apply(*given: Any) -> np.ndarray:
        return np.asarray(operation(*(np.asarray(each, float) if counts else each for each in given)))

    result = apply(*values)
    if result.dtype == bool and name not in ("isnan", "isfinite", "isinf"):
        for each in measured:  # A comparison would turn NaN into a plain "no".
            if each.values.dtype.kind == "f" and np.isnan(each.values).any():
                numbers(each)
    if name in _COMPARISONS and all(each.values.dtype.kind == "f" for each in measured):
        rounding = abs(values[0] - values[1]) < roundings[0] + roundings[1]
    else:
        rounding = _propagated(apply, values, roundings, result)
    label, unit = _label(name, inputs), _unit(name, inputs, measured)
    if are_rates and name == "subtract" and len(measured) == 2 and all(each.shape == lead.shape for each in measured):
        first, second = (replace(lead, values=v, rounding=r) for v, r in zip(values, roundings, strict=True))
        return _result(measured, result, rounding, label=label, rates=(first, second))
    if name == "negative" and lead.rates:
        return _result(measured, result, rounding, label=label, rates=lead.rates[::-1])
    if result.dtype == bool or (are_rates and _is_logical(apply, inputs, values)):
        return _result(measured, result.astype(bool), np.minimum(rounding, 1), label=label, unit="rate")
    return _result(measured, result, rounding, label=label, unit=unit)


def _is_logical(apply: Callable[..., np.ndarray], inputs: Sequence[Any], values: list[Any]) -> bool:
    """Whether any rates would give only 0 and 1, as 1 − a does and 100 × a does not."""
    options = [
        (np.False_, np.True_) if _is_measurement(each) else (value,) for each, value in zip(inputs, values, strict=True)
    ]
    with np.errstate(all="ignore"):
        return all(np.isin(apply(*given), (0, 1)).all() for given in product(*options))


def _propagated(apply: Callable[..., np.ndarray], values: list[Any], roundings: list[Any], result: np.ndarray) -> Any:
    """How far the result moves when each input in turn is moved by its own rounding."""
    total: Any = 0.0
    for index, (value, rounding) in enumerate(zip(values, roundings, strict=True)):
        if not np.any(rounding):
            continue
        if value.dtype == object or result.dtype.kind not in "biuf":  # A token could have been another.
            total = total + (rounding > 0)
            continue
        moved = [value ^ (rounding > 0)] if value.dtype == bool else [value + rounding, value - rounding]
        with np.errstate(all="ignore"):
            others = [apply(*values[:index], each, *values[index + 1 :]).astype(float) for each in moved]
            total = total + np.nan_to_num(reduce(np.fmax, [abs(other - result) for other in others]))
    return total


def _reduced(operation: Callable[..., Any], name: str, source: Measurement, axis: Any) -> Any:
    """Over prompts, plain numbers; over other axes, a measurement."""
    if axis is None:
        return operation(source.values)
    given = axis if isinstance(axis, tuple) else (axis,)
    known = ["prompt"] if given == (0,) else list(source.axes)
    if unknown := [each for each in given if isinstance(each, str) and each not in known]:
        raise CircuitcheckError(f"{source.label} has no axis {unknown[0]!r}; it has {', '.join(known)}")
    over = tuple(known.index(each) if isinstance(each, str) else range(source.ndim)[each] for each in given)
    apply = partial(operation, axis=over if len(over) > 1 else over[0])
    if 0 in over:
        return apply(source.values)
    result = apply(source.values)
    is_layers = known[1:2] == ["layer"] and over == (2,) and result.ndim == 2
    names = tuple(map(layer_name, source.axes["layer"])) if is_layers else ()
    rounding = (source.rounding.sum(over) if "sum" in name else source.rounding.max(over)).reshape(result.shape)
    unit = "rate" if result.dtype == bool else "" if name[:3] in ("var", "pro", "arg", "cou") else source.unit
    return _result([source], result, rounding, names=names, label=f"{name} of {source.label}", unit=unit)


def _concatenated(parts: Sequence[Measurement]) -> Measurement:
    first = parts[0]
    order = [each.named(first.names) if each.names != first.names else each for each in parts]
    name = " and ".join(dict.fromkeys(each.prompts.name for each in parts))
    rows = tuple(row for each in parts for row in each.prompts)
    sampled = first.prompts.sampled if len({each.prompts.sampled for each in parts}) == 1 else None
    prompts = replace(first.prompts, rows=rows, name=name, breakdown=None, sampled=sampled)
    values, rounding = (np.concatenate([getattr(each, key) for each in order]) for key in ("values", "rounding"))
    return _result(parts, values, rounding, prompts=prompts)


def _result(inputs: Sequence[Measurement], values: np.ndarray, rounding: Any, **changes: Any) -> Measurement:
    origin = reduce(operator.or_, (each.origin for each in inputs))
    changes.setdefault("rates", None)
    return replace(_richest(inputs), values=values, rounding=rounding, origin=origin, **changes)


def _richest(measured: Sequence[Measurement]) -> Measurement:
    return max(measured, key=lambda each: (each.values[:1].size, each.ndim, bool(each.names)))


def _lead(measured: Sequence[Measurement]) -> Measurement:
    """The input whose axes the result takes."""
    first = measured[0].prompts
    for other in (each.prompts for each in measured[1:]):
        if other is not first and other.texts != first.texts:
            raise CircuitcheckError(
                f"{first!r} and {other!r} are not the same prompts in the same order, so they cannot be paired; "
                "compare them with difference(a, b)"
            )
    return _richest(measured)


def _aligned(given: Any, lead: Measurement) -> tuple[Any, Any]:
    """Its values and rounding, shaped to broadcast against the lead's."""
    names, spread = getattr(given, "names", ()), (-1, *[1] * (lead.ndim - 1))
    if _is_measurement(given):
        both = (given.values, given.rounding)
        if names and lead.names and (names != lead.names or given.shape != lead.shape):
            order = places(lead.names, names)
            return tuple(each.reshape(len(lead), -1)[:, order].reshape(lead.shape) for each in both)  # type: ignore[return-value]
        if given.ndim > 1 and given.shape != lead.shape:
            raise CircuitcheckError(f"{given.label}, of shape {given.shape}, does not fit the axes of {lead.label}")
        return both if given.ndim > 1 else (both[0].reshape(spread), both[1].reshape(spread))
    if np.ma.is_masked(given):
        numbers(given, lead.prompts if len(given) == len(lead) else None)
    if names and lead.names:
        return np.asarray(given).ravel()[places(lead.names, names)].reshape(lead.shape[1:]), 0
    if np.ndim(given) == 1 and lead.ndim > 1 and len(given) == len(lead):
        if len(given) == lead.shape[-1]:
            raise CircuitcheckError(
                f"{len(given)} numbers could be one for each prompt or for each {list(lead.axes)[-1]}; wrap them as "
                "Measurement(numbers, prompts), or give them the shape [1, ...]"
            )
        return np.reshape(given, spread), 0
    return given, 0


def _label(name: str, inputs: Sequence[Any]) -> str:
    measured = list(filter(_is_measurement, inputs))
    several_models = len({each.origin.models for each in measured if each.origin.models}) > 1

    def text(given: Any) -> str:
        if not _is_measurement(given):
            return "weights" if np.ndim(given) else f"{given:g}" if isinstance(given, int | float) else str(given)
        return f"{given.label} of {' and '.join(given.models)}" if several_models else given.label

    texts = list(map(text, inputs))
    if name in _SIGNS:
        is_plain = name in _COMPARISONS or (name in ("add", "subtract") and not _compares(texts[0]))
        first = texts[0] if is_plain else _bracketed(texts[0])
        return f"{first} {_SIGNS[name]} {_bracketed(texts[1])}"
    if name in _FORMS:
        return _FORMS[name].format(texts[0] if name == "absolute" else _bracketed(texts[0]))
    return f"{name}({', '.join(texts)})"


def _unit(name: str, inputs: Sequence[Any], measured: Sequence[Measurement]) -> str:
    units = {each.unit for each in measured if not (name == "where" and each is inputs[0])} - {""}
    is_scaled = len(measured) == 1 and (name == "multiply" or (name == "divide" and measured[0] is inputs[0]))
    return units.pop() if len(units) == 1 and (name in _KEEP_UNIT or is_scaled) else ""


def _bracketed(label: str) -> str:
    return f"({label})" if " − " in label or " + " in label or _compares(label) else label


def _compares(label: str) -> bool:
    return any(f" {sign} " in label for sign in _COMPARISONS.values())


def _is_measurement(value: Any) -> TypeGuard[Measurement]:
    return hasattr(value, "prompts") and hasattr(value, "rounding")


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.values if _is_measurement(value) else value
