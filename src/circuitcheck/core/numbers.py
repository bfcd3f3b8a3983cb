"""The checks that values are numbers that can be averaged, and that counts are whole."""

import math
from typing import Any

import numpy as np

from circuitcheck.core.errors import CircuitcheckError


def numbers(source: Any, prompts: Any = None) -> np.ndarray:
    """[value, column], refusing whatever is not a finite number by its prompt."""
    values, prompts = np.asarray(source), prompts or getattr(source, "prompts", None)
    if values.ndim == 0 or len(values) == 0 or values.dtype.kind not in "biuf":
        raise CircuitcheckError(f"expected one number per prompt, found {source!r:.80}")
    flat = values.reshape(len(values), -1).astype(float)
    is_masked = np.ma.is_masked(source)
    if (bad := (np.ma.getmaskarray(source) if is_masked else ~np.isfinite(flat)).reshape(flat.shape).any(1)).any():
        place = prompts[int(bad.argmax())].place if prompts else f"value {bad.argmax() + 1}"
        problem = "masked; choose prompts with m[mask] instead" if is_masked else "NaN or infinite"
        raise CircuitcheckError(f"{place}: the value is {problem} ({bad.sum()} such in all)")
    return flat


def is_count(given: object, most: float = math.inf) -> bool:
    return isinstance(given, int | np.integer) and 0 < int(given) <= most
