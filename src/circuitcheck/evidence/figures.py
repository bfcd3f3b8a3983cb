"""Figures for the report. Pass one to `evidence.figure`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from circuitcheck.core.errors import CircuitcheckError
from circuitcheck.core.measurement import Measurement
from circuitcheck.core.parts import Names
from circuitcheck.evidence.checks import estimated
from circuitcheck.evidence.results import Heatmap, IntervalChart
from circuitcheck.stats.sweeps import standing_out


def heatmap(title: str, values: Any, rows: Sequence[str], columns: Sequence[str]) -> Heatmap:
    """A table of shaded cells. `attention_map` gives the values and labels for one."""
    table = np.asarray(values, float)
    if table.shape != (len(rows), len(columns)) or not np.isfinite(table).all():
        raise CircuitcheckError(f"{title}: expected {len(rows)} × {len(columns)} finite values, found {table.shape}")
    return Heatmap(
        title=str(title), values=table.round(6).tolist(), rows=[*map(str, rows)], columns=[*map(str, columns)]
    )


def head_map(title: str, sweep: Measurement, marked: Names | None = None, centre: float = 0) -> Heatmap:
    """The mean of a [prompt, layer, head] measurement, with the `marked` heads outlined and `centre` in white.

    A dot is put on each head that differs from `centre` after allowing for how many were looked at.
    """
    if list(axes := sweep.axes) not in (["prompt", "layer", "head"], ["prompt", "layer", "neuron"]):
        raise CircuitcheckError(f"{title}: a head map needs the axes prompt, layer and head; found {', '.join(axes)}")
    _, layers, units = axes.values()
    columns = [f"{'H' if 'head' in axes else 'N'}{unit}" for unit in units]
    return replace(
        heatmap(title, sweep.mean(), [f"L{layer}" for layer in layers], columns),
        marked=tuple(sweep.names.index(name) for name in sweep.known(marked)) if marked else (),
        centre=float(centre),
        standing_out=tuple(np.flatnonzero(standing_out(sweep, centre)).tolist()),
    )


def trace_map(title: str, traced: Measurement, marked: Names | None = None) -> Heatmap:
    """The mean of a `trace`, by role and layer, with each cell's interval. Dots and `marked` are as in `head_map`."""
    if list(axes := traced.axes) != ["prompt", "layer", "role"]:
        raise CircuitcheckError(f"{title}: a trace map needs the axes prompt, layer and role; found {', '.join(axes)}")
    order = np.arange(len(traced.names)).reshape(traced.shape[1:]).T.ravel().tolist()
    names, stands_out = [traced.names[index] for index in order], standing_out(traced, 0).ravel()[order]
    return replace(
        heatmap(title, traced.mean().T, axes["role"], [f"L{layer}" for layer in axes["layer"]]),
        marked=tuple(map(names.index, traced.known(marked))) if marked else (),
        standing_out=tuple(np.flatnonzero(stands_out).tolist()),
        cells=tuple(estimated(traced[name], name) for name in names),
    )


def interval_chart(title: str, values: Mapping[str, Any]) -> IntervalChart:
    """Several estimates with their intervals, on one axis."""
    return IntervalChart(title=str(title), rows=tuple(estimated(each, label) for label, each in values.items()))
