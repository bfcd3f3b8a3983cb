"""What a claim says of a value, in each unit that it may come in."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.stats.samples import Statistic
from circuitcheck.stats.verdicts import Region

Amount = float | Mapping[str, float]
"""A number, or one for each unit, such as {"logits": 0.05, "probability": 0.01}."""


@dataclass(frozen=True)
class Bar:
    amount: Amount
    region: Callable[[float], Region]

    def __post_init__(self) -> None:
        for amount in self.amount.values() if isinstance(self.amount, Mapping) else [self.amount]:
            self.region(finite(amount))

    def of(self, unit: str) -> Region:
        if not isinstance(self.amount, Mapping):
            return self.region(float(self.amount))
        if unit not in self.amount:
            raise CircuitcheckError(f"the values are in {unit!r}, but the bar is given in {', '.join(self.amount)}")
        return self.region(float(self.amount[unit]))

    def in_grid(self, unit: str, units: set[str]) -> tuple[Region, str | None]:
        """A cell's region, and if the bar says nothing about its unit, why it gets no verdict.

        Among several units a plain number is in logits. Only its side of zero carries over to the others.
        """
        region = self.of(unit)
        is_sign = all(edge == 0 or math.isinf(edge) for edge in (region.low, region.high))
        if isinstance(self.amount, Mapping) or len(units) == 1 or unit == "logits" or is_sign:
            return region, None
        if "logits" in units and region.low > 0 and region.high == math.inf:
            return Region(low=0), None
        if "logits" in units and region.high < 0 and region.low == -math.inf:
            return Region(high=0), None
        example = ", ".join(f"{name!r}: ..." for name in sorted(units))
        return Region(low=0), f"no bar was given in {unit!r}; give one for each unit, as in {{{example}}}"


def require_doubt(region: Region, least: float) -> None:
    """For a rate, from 0 to 1, or a difference of rates. A bar beyond those would give one verdict on any data."""
    if region.low > 1 or region.high < least or (region.low < least and region.high > 1):
        edge = region.low if math.isinf(region.high) else region.high
        raise CircuitcheckError(
            f"these values lie between {least:g} and 1, so a bar of {edge:g} tests nothing; write 5% as 0.05"
        )


def finite(number: float) -> float:
    if isinstance(number, str) or np.ndim(number) or isinstance(number, Statistic):
        raise CircuitcheckError(
            f"the bar must be one number, found {number!r:.60}; to compare a with b, give a - b or difference(a, b)"
        )
    if not math.isfinite(number):
        raise CircuitcheckError(f"the bar must be a finite number, found {number}")
    return float(number)
