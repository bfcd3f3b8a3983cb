"""Measured values, kept for the session and on disk under a key of all that determines them."""

import hashlib
import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
from cachetools import LRUCache

_MEMORY_BYTES = 64_000_000


def digest(*parts: object) -> str:
    """`parts` are built from numbers, strings and tuples, whose repr is complete and stable."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class Store:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._memory: LRUCache[str, np.ndarray] = LRUCache(_MEMORY_BYTES, getsizeof=lambda values: values.nbytes)
        self.counts: Counter[str] = Counter()
        """How many entries were "computed", and how many "reused" from disk."""

    def get(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        if key in self._memory:
            return self._memory[key]
        values = self._read(key)
        self.counts["computed" if values is None else "reused"] += 1
        if values is None:
            values = compute()
            self._write(key, values)
        if values.nbytes <= _MEMORY_BYTES:
            self._memory[key] = values
        return values

    def _read(self, key: str) -> np.ndarray | None:
        if self._folder is None:
            return None
        try:
            with (self._folder / f"{key}.npz").open("rb") as file, np.load(file, allow_pickle=False) as entry:
                # The checksum exposes damage, and the key inside exposes a file under the wrong name.
                return entry[key] if entry.zip.testzip() is None else None
        except Exception:  # Damage shows up as many kinds of error, and every one means "compute it again".
            return None

    def _write(self, key: str, values: np.ndarray) -> None:
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".part", delete=False) as file:
                np.savez(file, allow_pickle=False, **{key: values})
            os.replace(file.name, self._folder / f"{key}.npz")
        except OSError as error:
            warnings.warn(f"measurements are not being kept in {self._folder}: {error.strerror}", stacklevel=2)
