"""Comparing sequences, of tokens or of characters."""

from collections.abc import Sequence


def common_start(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest prefix that both have."""
    for at, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return at
    return min(len(first), len(second))
