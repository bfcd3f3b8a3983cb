"""Two passes side by side, each on half of the CPU's threads.

One pass on all the threads leaves some idle: in Python, in torch's serial routines, and while the slowest ends a
product. Which passes go into lanes follows from their costs alone, so timing never reaches a value.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from circuitcheck.engine.run import Run

_NARROWEST = 512
"""A narrower model spends its time in Python, where threads take turns."""
_MOST_IDLE = 0.1
"""The share of its time that a lane may be expected to wait for the other. More would cost what lanes save."""
_ENOUGH_PASSES, _MOST_HELD_BYTES = 12, 64_000_000


class Pass(NamedTuple):
    run: Callable[[], None]
    """It stores its own result, and needs no gradients."""
    cost: float


class Lanes:
    """Gathers passes until there are enough to share out. Where lanes would not gain, it runs each at once."""

    def __init__(self, run: Run) -> None:
        anatomy = run.anatomy
        is_wide = anatomy.widths[anatomy.state] >= _NARROWEST
        self._is_open = run.is_reentrant and anatomy.device.type == "cpu" and is_wide and _can_halve_threads()
        self._waiting: list[Pass] = []
        self._held = 0

    def add(self, passes: Iterable[Pass], nbytes: int = 0) -> None:
        """`nbytes` is what they keep alive while they wait."""
        self._waiting += passes
        self._held += nbytes
        if not self._is_open or len(self._waiting) >= _ENOUGH_PASSES or self._held > _MOST_HELD_BYTES:
            self.finish()

    def finish(self) -> None:
        """The longest have all the threads, until the rest share out evenly."""
        waiting = sorted(self._waiting, key=lambda each: -each.cost)
        self._waiting, self._held = [], 0
        while waiting and not (self._is_open and _share_evenly(waiting)):
            waiting.pop(0).run()
        if waiting:
            _side_by_side(waiting)


def _can_halve_threads() -> bool:
    """Only OpenMP has a number for each thread. If it has bound this one to a core, both lanes would run there."""
    threads = torch.get_num_threads()
    return threads % 2 == 0 and torch.backends.openmp.is_available() and (os.process_cpu_count() or 1) >= threads


def _share_evenly(passes: Sequence[Pass]) -> bool:
    shorter = longer = 0.0
    for each in passes:
        shorter, longer = sorted([shorter + each.cost, longer])
    return longer - shorter <= _MOST_IDLE * longer


def _side_by_side(waiting: list[Pass]) -> None:
    """This thread is one of the lanes, since the allocator keeps freed memory apart for each thread."""
    threads, is_inference = torch.get_num_threads(), torch.is_inference_mode_enabled()
    shared = iter(waiting)

    def lane() -> None:
        torch.get_num_threads()  # A thread's first call takes on the process's setting, which would undo the next.
        torch.set_num_threads(threads // 2)
        try:
            with torch.inference_mode(is_inference), torch.no_grad():
                for each in shared:
                    each.run()
        finally:
            waiting.clear()  # After an error or an interruption, the other lane stops too.

    try:
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(lane)
            lane()
            other.result()
    finally:
        torch.set_num_threads(threads)
