"""Splitting prompts so that what is chosen on one half can be tested on the other."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence

from circuitcheck.core.design import FEWEST_UNITS, Design, Factor
from circuitcheck.core.factors import WORDS

# Each factor that is split halves the prompts that are left.
_MOST_SPLIT = 3
_SLOT_COVERS = 0.9


def sides(design: Design, clusters: Sequence[str], groups: Sequence[str], seed: int) -> list[int | None]:
    """0 or 1 for each prompt, or None where its levels fall on both sides.

    A head that suits one name by luck suits it in every prompt, so the halves must not share sampled levels. A factor
    is left whole if half of it would be too few to resample.
    """
    factors = [slot for factor in design.sampled for slot in (_slots(factor) if factor.name == WORDS else [factor])]
    split = [factor for factor in factors if factor.name == "cluster" or factor.size >= 2 * FEWEST_UNITS]
    split = sorted(split, key=lambda factor: (factor.name != "cluster", factor.size))[:_MOST_SPLIT]
    votes: list[set[int]] = [set() for _ in clusters]
    for number, factor in enumerate(sorted(split, key=lambda factor: factor.size)):
        leaning: Counter[str] = Counter()
        for vote, levels in zip(votes, factor.levels, strict=True):
            leaning.update(dict.fromkeys(levels, (1 in vote) - (0 in vote)))
        side_of = _dealt(factor.levels, groups, seed + number, leaning)
        for vote, levels in zip(votes, factor.levels, strict=True):
            vote.update(side_of[level] for level in levels)
    unplaced = [() if vote else (cluster,) for vote, cluster in zip(votes, clusters, strict=True)]
    own = _dealt(unplaced, groups, seed, Counter())
    return [
        None if len(vote) > 1 else min(vote) if vote else own[cluster]
        for vote, cluster in zip(votes, clusters, strict=True)
    ]


def _dealt(
    levels: Sequence[tuple[str, ...]], groups: Sequence[str], seed: int, leaning: Counter[str]
) -> dict[str, int]:
    """Half of the levels of every group go to each side: where they lose the fewest prompts, or else at random."""
    group_of = dict(sorted((level, group) for some, group in zip(levels, groups, strict=True) for level in some))
    order = sorted(random.Random(seed).sample(list(group_of), len(group_of)), key=group_of.__getitem__)
    side_of = {level: place % 2 for place, level in enumerate(order)}
    by_side = sorted(order, key=lambda level: (group_of[level], side_of[level]))
    by_leaning = sorted(by_side, key=lambda level: (group_of[level], leaning[level]))
    return {level: side_of[place] for level, place in zip(by_leaning, by_side, strict=True)}


def _slots(words: Factor) -> list[Factor]:
    """Words that never meet in a prompt, and between them fill nearly every prompt, act as one list."""
    holders: dict[str, list[int]] = defaultdict(list)
    for index, some in enumerate(words.levels):
        for word in some:
            holders[word].append(index)
    taken: list[set[int]] = [set() for _ in words.levels]
    slots: dict[int, dict[int, str]] = defaultdict(dict)
    for word, members in sorted(holders.items(), key=lambda item: (-len(item[1]), item[0])):
        busy = set().union(*(taken[index] for index in members))
        slot = min(set(range(len(busy) + 1)) - busy)
        for index in members:
            taken[index].add(slot)
            slots[slot][index] = word
    return [
        Factor(WORDS, [(slot[index],) if index in slot else () for index in range(len(taken))])
        for slot in slots.values()
        if len(slot) >= _SLOT_COVERS * len(taken)
    ]
