"""Carrying measurements' `influence` through NumPy's operations, as a derivative, and into an interval."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

_STEP = 2**-10


def carried(operation: Callable[..., Any], *arguments: Any) -> Any:
    """`operation(*arguments)`, which need not know of influence."""
    if not has_influence(arguments):
        return operation(*arguments)
    result = operation(*_moved(arguments, 0))
    if not hasattr(result, "influence") or result.values.dtype.kind != "f":
        return result
    with np.errstate(all="ignore"):
        ahead, behind = ((operation(*_moved(arguments, by)).values - result.values) / by for by in (_STEP, -_STEP))
    # The smaller, as one step may cross a jump or leave the operation's domain.
    smaller = np.where(np.isnan(behind) | (abs(ahead) < abs(behind)), ahead, behind)
    return replace(result, influence=np.nan_to_num(smaller))


def counted_in(source: Any, share: float) -> Any:
    """With that share of its influence in its values, whose mean stays as it is."""
    if not has_influence(source):
        return source
    return _moved(replace(source, influence=source.influence - source.influence.mean(0)), share)


def has_influence(given: Any) -> bool:
    if type(given) in (list, tuple, dict):
        return any(map(has_influence, given.values() if isinstance(given, dict) else given))
    return getattr(given, "influence", None) is not None


def _moved(given: Any, by: float) -> Any:
    if type(given) is dict:
        return {key: _moved(each, by) for key, each in given.items()}
    if type(given) in (list, tuple):
        return type(given)(_moved(each, by) for each in given)
    if not has_influence(given):
        return given
    return replace(given, values=given.values + by * given.influence, influence=None)
