"""Unedited activations, kept by prefix, so that measurements on the same prompts do not repeat that pass.

A row keeps the rounding of the batch that first ran it, so a value's last bits can depend on what was measured before.
"""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from itertools import count
from threading import Lock
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from circuitcheck.engine.anatomy import Anatomy
from circuitcheck.engine.jobs import Site
from circuitcheck.engine.packed.tree import Tree

NOT_RUN = -1
_USUAL_KINDS = ("queries", "keys", "v", "z")
"""With the residual stream, all that attention, resuming a pass and edits of heads need."""
_MOST_ROWS = 2**14


class Known(Protocol):
    """What is known of a tree's rows. Activations are [1, row, width]."""

    depths: np.ndarray
    """How many layers each row has been through, or NOT_RUN."""

    def read(self, site: Site, rows: Tensor | None = None) -> Tensor: ...

    def write(self, site: Site, rows: Tensor, value: Tensor) -> None:
        """`rows` ascend. A site that is not wanted is ignored."""


class Fresh:
    """For a tree that is run once and then forgotten. It holds the pass's own tensors, which gradients can reach."""

    def __init__(self, tree: Tree, sites: Collection[Site]) -> None:
        self.depths, self._sites = np.full(len(tree), NOT_RUN), sites
        self._values: dict[Site, Tensor] = {}

    def read(self, site: Site, rows: Tensor | None = None) -> Tensor:
        return self._values[site] if rows is None else self._values[site][:, rows]

    def write(self, site: Site, rows: Tensor, value: Tensor) -> None:
        if site in self._sites and site not in self._values:  # Rows that go further show their stream again.
            shape = (1, len(self.depths), value.shape[-1])
            self._values[site] = value if value.shape == shape else value.new_zeros(shape).index_copy_(1, rows, value)


class _Lent:
    """A tree's places in the memory's tables."""

    def __init__(self, tables: dict[Site, Tensor], places: Tensor, depths: np.ndarray) -> None:
        self._tables, self._places, self.depths = tables, places, depths

    def read(self, site: Site, rows: Tensor | None = None) -> Tensor:
        return self._tables[site].index_select(0, self._places if rows is None else self._places[rows])[None]

    def write(self, site: Site, rows: Tensor, value: Tensor) -> None:
        if site in self._tables:
            self._tables[site].index_copy_(0, self._places[rows], value[0])


class Memory:
    """The rows that were used last, up to `limit` bytes."""

    def __init__(self, anatomy: Anatomy, limit: int) -> None:
        self._anatomy, self._floats = anatomy, limit // anatomy.dtype.itemsize
        self._usual = {(kind, layer) for kind in _USUAL_KINDS for layer in range(anatomy.n_layers)}
        self._usual |= {("resid", layer) for layer in range(anatomy.n_layers + 1)}
        self._room, self._lock, self._serials = anatomy.zeros(0), Lock(), count()
        self._tables: dict[Site, Tensor] = {}
        self._depths = np.empty(0, int)
        self._rows: OrderedDict[tuple[int, Hashable], tuple[int, int]] = OrderedDict()
        """From the serial number of the row before, and a token, to a serial number and a place. Oldest first."""

    def capacity(self, sites: Collection[Site] = ()) -> int:
        """In rows, with these sites beside the usual."""
        return min(self._floats // sum(self._widths(self._usual.union(sites)).values()), _MOST_ROWS)

    @contextmanager
    def lend(self, tree: Tree, sites: Collection[Site]) -> Iterator[Known]:
        """Depths that are raised within this block are remembered, if it ends well."""
        wanted = self._usual.union(sites)
        # What is read is a copy, so a tree that filled the memory would be held twice.
        if len(tree) > self.capacity(sites) // 2:
            yield Fresh(tree, sites)
            return
        with self._lock:
            # Tables of other sites leave room for fewer rows, so they go once that room is needed.
            is_full = len(self._rows) + len(tree) > len(self._depths)
            if not wanted <= self._tables.keys() or (is_full and wanted != self._tables.keys()):
                self._start_afresh(wanted)
            try:
                places = self._places(tree)
            except BaseException:  # After an interruption there, two rows could be given one place.
                self._rows.clear()
                raise
            lent = _Lent(self._tables, self._anatomy.indices(places), self._depths[places])
            yield lent
            self._depths[places] = lent.depths

    def _places(self, tree: Tree) -> list[int]:
        rows, keys, places = self._rows, [], []
        serials: list[int] = []
        for before, label in tree.links:
            keys.append(key := (serials[before] if before >= 0 else -1, label))
            if key in rows:
                rows.move_to_end(key)
            else:
                place = len(rows) if len(rows) < len(self._depths) else rows.popitem(last=False)[1][1]
                self._depths[place] = NOT_RUN
                rows[key] = next(self._serials), place
            serials.append(rows[key][0])
            places.append(rows[key][1])
        for key in reversed(keys):  # A row is found by way of the one before it, which should so outlast it.
            rows.move_to_end(key)
        return places

    @torch.inference_mode(False)  # Or tables made in that mode could not be written outside it.
    def _start_afresh(self, sites: set[Site]) -> None:
        self._rows.clear()
        self._tables, rows, widths = {}, self.capacity(sites), self._widths(sites)
        # One block serves every layout, as fresh memory is slow to touch.
        if len(self._room) < (floats := min(self._floats, _MOST_ROWS * sum(widths.values()))):
            self._room = self._room.new_empty(floats)
        tables = self._room[: rows * sum(widths.values())].split([rows * width for width in widths.values()])
        self._depths = np.full(rows, NOT_RUN)
        self._tables = {site: table.view(rows, -1) for site, table in zip(widths, tables, strict=True)}

    def _widths(self, sites: set[Site]) -> dict[Site, int]:
        named = {"queries": "q", "keys": "k"}
        return {(kind, layer): self._anatomy.widths[named.get(kind, kind), layer] for kind, layer in sorted(sites)}
