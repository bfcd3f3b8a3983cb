"""Measured values, kept for the session and on disk under a key of all that determines them."""

import hashlib
import os
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache

from circuitcheck.core.errors import ModelError

_MEMORY_BYTES = 64_000_000
_KEPT_SHARE = 0.9
_ENTRY = re.compile(r"[0-9a-f]{64}\.npz")


def digest(*parts: object) -> str:
    """`parts` are built from numbers, strings and tuples, whose repr is complete and stable."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class Kept:
    """Results that stay on the device, up to a total of their `nbytes`."""

    def __init__(self, limit: int) -> None:
        self._results: LRUCache[str, Any] = LRUCache(limit, getsizeof=lambda result: result.nbytes)
        self.clear = self._results.clear

    def get(self, key: object) -> Any | None:
        return self._results.get(digest(key))

    def once[T](self, key: object, compute: Callable[[], T]) -> T:
        name = digest(key)
        if name in self._results:
            return self._results[name]
        result = compute()
        if self._results.getsizeof(result) <= self._results.maxsize:
            self._results[name] = result
        return result


class Store:
    def __init__(self, folder: Path | None, megabytes: float) -> None:
        if not megabytes > 0:
            raise ModelError(f"the cache's size must be above 0 MB, found {megabytes}")
        self._folder, self._limit = folder, megabytes * 1e6
        self._room = 0.0
        """Bytes that may be written before the folder is measured again."""
        self._memory: LRUCache[str, np.ndarray] = LRUCache(_MEMORY_BYTES, getsizeof=lambda values: values.nbytes)
        self.counts: Counter[str] = Counter()
        """How many entries were "computed", and how many "reused" from disk."""

    def get(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        if key in self._memory:
            return self._memory[key]
        values = self.read(key)
        self.counts["computed" if values is None else "reused"] += 1
        if values is None:
            values = compute()
            self.write(key, values)
        if values.nbytes <= _MEMORY_BYTES:
            self._memory[key] = values
        return values

    def read(self, key: str) -> np.ndarray | None:
        if self._folder is None:
            return None
        try:
            path = self._folder / f"{key}.npz"
            with suppress(OSError):  # A read-only cache is still of use.
                os.utime(path)
            with path.open("rb") as file, np.load(file, allow_pickle=False) as entry:
                # The checksum exposes damage, and the key inside exposes a file under the wrong name.
                return entry[key] if entry.zip.testzip() is None else None
        except Exception:  # Damage shows up as many kinds of error, and every one means "compute it again".
            return None

    def write(self, key: str, values: np.ndarray) -> None:
        if self._folder is None or values.nbytes > self._limit * _KEPT_SHARE:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".part", delete=False) as file:
                np.savez(file, allow_pickle=False, **{key: values})
                self._room -= file.tell()
            os.replace(file.name, self._folder / f"{key}.npz")
            if self._room < 0:
                # Other processes write here too, so the folder is measured again well before it could be full.
                self._room = min(self._limit - _evict(self._folder, self._limit), self._limit * (1 - _KEPT_SHARE))
        except OSError as error:
            warnings.warn(f"measurements are not being kept in {self._folder}: {error.strerror}", stacklevel=2)


def _evict(folder: Path, limit: float) -> int:
    """Over the limit, delete the entries that were used longest ago, and no other file. Returns the bytes left."""
    entries = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # Another process is evicting too.
            if _ENTRY.fullmatch(path.name):
                entries.append(((found := path.stat()).st_mtime_ns, found.st_size, path))
    total = sum(size for _, size, _ in entries)
    wanted = total if total <= limit else limit * _KEPT_SHARE
    for _, size, path in sorted(entries):
        if total > wanted:
            path.unlink(missing_ok=True)
            total -= size
    return total
