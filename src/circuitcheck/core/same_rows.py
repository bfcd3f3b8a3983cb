"""What has been worked out from some rows. A grid's cells and a breakdown's groups are many sets of the very same."""

from collections.abc import Callable, Hashable, Sequence
from threading import Lock
from typing import Any

from cachetools import LRUCache

from circuitcheck.core.prompt import Prompt

_MOST_ROWS = 50_000
_LOCK = Lock()


class SameRows:
    def __init__(self) -> None:
        self._entries: LRUCache[Hashable, tuple[Sequence[Prompt], Any]] = LRUCache(
            _MOST_ROWS, lambda each: len(each[0])
        )
        """Each holds its rows, so that their ids stay theirs."""

    def once[T](self, rows: Sequence[Prompt], question: Hashable, compute: Callable[[], T]) -> T:
        key = (tuple(map(id, rows)), question)
        with _LOCK:
            entry = self._entries.get(key)
        if entry is None:
            entry = tuple(rows), compute()
            if len(rows) <= _MOST_ROWS:
                with _LOCK:
                    self._entries[key] = entry
        return entry[1]
