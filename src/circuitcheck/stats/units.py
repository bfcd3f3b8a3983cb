"""The units that are resampled, and the links between them that resampling alone would miss.

Values with all the same levels form one unit. With one factor those are its clusters, and the bootstrap is widened as
far as their sizes differ. With crossed factors, units that share any level are linked, and it is widened to the
variance of the mean that the links give (Cameron, Gelbach and Miller 2011), at Satterthwaite's degrees of freedom.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain, combinations
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.special import stdtrit

from circuitcheck.core.design import FEWEST_UNITS, Design

_MOST_SUBSETS = 500_000
_MOST_LINKED = 0.9


@dataclass(frozen=True)
class Links:
    """Which units share a level, as groups that are added and taken away so that each linked pair counts once."""

    members: Any
    """Sparse [group, unit]."""
    signs: np.ndarray
    is_level: np.ndarray
    """[group]: one level's units, not those that several have in common."""
    share: float
    """Of the pairs of values in one condition. Measuring from its mean hides this share of the variance."""

    @classmethod
    def of(cls, held: Sequence[tuple[int, ...]], mixes: Sequence[np.ndarray]) -> Links:
        """`held` lists each unit's levels. Where there are too many, a pair counts once for each that it shares.

        `mixes` has, for each design, [unit, condition]: the share of its values that are there.
        """
        exact = sum(2 ** len(levels) for levels in held) <= max(_MOST_SUBSETS, 16 * len(held))
        holders: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for unit, levels in enumerate(held):
            for size in range(1, len(levels) + 1 if exact else 2):
                for subset in combinations(levels, size):
                    holders[subset].append(unit)
        groups = {subset: units for subset, units in holders.items() if len(units) > 1}
        starts = np.cumsum([0, *map(len, groups.values())])
        columns = np.fromiter(chain.from_iterable(groups.values()), int)
        members = csr_array((np.ones(len(columns)), columns, starts), shape=(len(groups), len(held)))
        orders = np.array([len(subset) for subset in groups])
        links = cls(members, np.where(orders % 2, 1.0, -1.0), orders == 1, share=0)
        return replace(links, share=max(float((links.variance(mix) / mix.sum(0)).sum()) for mix in mixes))

    def variance(self, pulls: np.ndarray) -> np.ndarray:
        """[unit, column] to [column]: the sum of products over each unit with itself and those it is linked to."""
        squares = pulls**2
        products = squares.sum(0) + self.signs @ ((self.members @ pulls) ** 2 - self.members @ squares)
        return products / max(1 - self.share, 1 - _MOST_LINKED)

    def degrees(self, weights: np.ndarray) -> float:
        """One less than the number of levels, if they are of equal size, and fewer if not."""
        sizes = np.vstack([self.members[np.flatnonzero(self.is_level)] @ weights, weights[self.members.sum(0) == 0]])
        return max(1 - self.share, 1 - _MOST_LINKED) * float(((sizes**2).sum(0) ** 2 / (sizes**4).sum(0)).min())


@dataclass(frozen=True)
class Widening:
    """For each column, how much less certain its mean is than if the units were independent."""

    variance: np.ndarray
    degrees: np.ndarray
    independent_degrees: int

    def __call__(self, tail: float) -> np.ndarray:
        tail = min(tail, 0.4)  # Both quantiles are zero at a half.
        return np.sqrt(self.variance) * stdtrit(self.degrees, tail) / stdtrit(self.independent_degrees, tail)


@dataclass(frozen=True)
class Units:
    of_values: tuple[np.ndarray, ...]
    """For each design, the unit of each of its values."""
    weights: np.ndarray
    """[unit, design]: its share of that design's values."""
    links: Links | None = None
    factors: tuple[tuple[Links, float], ...] = ()
    """Each factor's own links, and its degrees of freedom."""
    conditions: tuple[np.ndarray, ...] = ()
    """With links, for each design, the fixed condition of each of its values."""

    def __len__(self) -> int:
        return len(self.weights)

    @cached_property
    def is_plain(self) -> bool:
        """Whether its units are independent and of one size, so that the bootstrap needs no widening."""
        return self.links is None and all(np.ptp(own[own > 0]) == 0 for own in self.weights.T)

    @property
    def too_linked(self) -> bool:
        return self.links is not None and self.links.share >= _MOST_LINKED

    def widening(self, pulls: np.ndarray) -> Widening:
        """`pulls` is [unit, column]: how far each unit moves the estimate. Links never narrow an interval."""
        alone, usual = (pulls**2).sum(0), max(len(self) - 1, 1)
        if self.is_plain:
            return Widening(np.ones_like(alone), np.full_like(alone, usual), usual)
        if self.links is None:
            return self._for_sizes(pulls, usual)
        alone = np.where(alone > 0, alone, np.inf) / (1 - (self.weights**2).sum(0).max())
        variance = np.maximum(self.links.variance(pulls) / alone, 1)
        # A factor costs degrees of freedom only as far as it adds variance.
        noise = sum((np.maximum(own.variance(pulls) / alone, 1) ** 2 - 1) / degrees for own, degrees in self.factors)
        fewest = min(degrees for _, degrees in self.factors)
        return Widening(variance, np.clip(variance**2 / (noise + 1 / usual), min(fewest, usual), usual), usual)

    def worth_saying(self, times: float) -> float | None:
        """A widening, unless it is only for clusters of nearly one size."""
        return float(times) if self.links or times >= 1.1 else None

    def _for_sizes(self, pulls: np.ndarray, usual: int) -> Widening:
        """A large cluster draws the mean to itself, which hides its pull. The jackknife's variance restores that."""
        is_in = self.weights > 0
        counts, effective = is_in.sum(0), 1 / (self.weights**2).sum(0)
        hidden = np.where(is_in, (1 - 1 / counts) / np.maximum(1 - self.weights, 1e-9), 0).max(1)
        restored, alone = (pulls * hidden[:, None]) ** 2, (pulls**2).sum(0)
        # Each design has the degrees of freedom of Kish's effective count, as far as the variance is its own.
        lost = 1 / np.maximum(effective - 1, 1) - 1 / np.maximum(counts - 1, 1)
        shares = is_in.T @ restored / np.maximum(restored.sum(0), 1e-300)
        degrees = 1 / (1 / usual + (shares**2 * lost[:, None]).max(0).clip(0))
        return Widening(np.maximum(restored.sum(0) / np.where(alone > 0, alone, np.inf), 1), degrees, usual)


@lru_cache(maxsize=64)
def units_of(designs: tuple[Design, ...]) -> Units:
    """Levels and prompts that several designs have are shared between them."""
    distinct = list(dict.fromkeys(designs))
    starts = dict(zip(distinct, np.cumsum([0, *(design.size for design in distinct)]).tolist(), strict=False))
    holders: dict[tuple[bool, str], list[int]] = defaultdict(list)
    factor_of: dict[tuple[bool, str], str] = {}
    for design, start in starts.items():
        for index, identity in enumerate(design.identities or (), start):
            holders[True, identity].append(index)
        for factor in design.sampled:
            for index, levels in enumerate(factor.levels, start):
                for level in set(levels):
                    holders[False, level].append(index)
                    factor_of.setdefault((False, level), factor.name)

    # Sorted, so that the units are numbered alike whatever order the prompts come in.
    keys = sorted(holders)
    held = _outermost([holders[key] for key in keys], sum(design.size for design in distinct))
    cells = [levels or (len(keys) + index,) for index, levels in enumerate(held)]
    number = {cell: unit for unit, cell in enumerate(sorted(set(cells)))}
    unit_of = np.array([number[cell] for cell in cells])
    of_values = tuple(unit_of[starts[design] :][: design.size] for design in designs)
    weights = np.stack([np.bincount(some, minlength=len(number)) / len(some) for some in of_values], 1)
    if max(map(len, number)) == 1:
        return Units(of_values, weights)

    names = [factor_of.get(key, "") for key in keys] + [None] * len(cells)
    conditions = tuple(map(_conditions, designs, of_values, strict=True))
    mixes = [np.zeros((len(number), some.max() + 1)) for some in conditions]
    for mix, units, some in zip(mixes, of_values, conditions, strict=True):
        np.add.at(mix, (units, some), 1 / len(some))
    factors = []
    for name in dict.fromkeys(names[level] for cell in number for level in cell if names[level] is not None):
        links = Links.of([tuple(level for level in cell if names[level] == name) for cell in number], mixes)
        factors.append((links, links.degrees(weights)))
    return Units(of_values, weights, Links.of(list(number), mixes), tuple(factors), conditions)


def _conditions(design: Design, units: np.ndarray) -> np.ndarray:
    """Numbered from zero. A condition with few units would explain their variance away, so then none is used."""
    number: dict[object, int] = {}
    found = np.array([number.setdefault(each, len(number)) for each in design.conditions or [None] * design.size])
    sizes = np.bincount(np.unique(np.c_[found, units], axis=0)[:, 0])
    return found if sizes.min() >= FEWEST_UNITS else np.zeros_like(found)


def _outermost(groups: Sequence[list[int]], size: int) -> list[tuple[int, ...]]:
    """For each value, the groups that hold it, less any that lies within another and so links nothing more."""
    held: list[tuple[int, ...]] = [()] * size
    for number in sorted(range(len(groups)), key=lambda number: -len(groups[number])):
        members = groups[number]
        if len(members) not in Counter(chain.from_iterable(held[index] for index in members)).values():
            for index in members:
                held[index] += (number,)
    return [tuple(sorted(numbers)) for numbers in held]
