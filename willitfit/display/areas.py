"""The timeline's plot: one stacked area for each kind of memory, with the stages named along it."""

from typing import Any

import numpy as np

from .plots import Plot, drawing
from .style import COLORS, INK

COLUMNS = 150
# Bottom to top: what stays, then what comes and goes.
_ORDER = ("other", "parameters", "optimizer state", "gradients", "activations", "temporaries", "workspace")


def _corners(totals: np.ndarray) -> Any:
    """The events to draw: the lowest and highest of each column, so that no spike is lost."""
    chosen = {0, len(totals) - 1}
    for column in np.array_split(np.arange(len(totals)), min(COLUMNS, len(totals))):
        chosen |= {column[totals[column].argmin()], column[totals[column].argmax()]}
    return np.array(sorted(chosen))


def stacked_areas(alt: str, levels: dict[str, np.ndarray], stages: list[tuple[str, range]]) -> Plot:
    """Plot each kind's bytes after each event. `stages` names stretches of events."""
    totals = np.sum(list(levels.values()), axis=0)
    events = _corners(totals)
    edges = np.append(events, len(totals))
    plot = Plot(alt)
    with drawing(plot, height=3.0, ybytes=True) as (axes,):
        floor = np.zeros(len(events))
        for kind in _ORDER:
            if kind in levels and levels[kind].any():
                top = floor + levels[kind][events]
                axes.stairs(top, edges, baseline=floor, fill=True, color=COLORS[kind], label=kind, lw=0)
                floor = top
        axes.plot(totals.argmax() + 0.5, totals.max(), "v", color=INK, label="peak", clip_on=False)
        named = [(name, span) for name, span in stages if len(span) > 0.04 * len(totals)]
        for _, span in named:
            axes.axvline(span.start + 1, color=INK, lw=0.6, ls=":", alpha=0.6)
        middles = [(span.start + span.stop) / 2 + 1 for _, span in named]
        if len(named) > 1:
            axes.set_xticks(
                middles, [name for name, _ in named], rotation=50, ha="right", rotation_mode="anchor"
            )
        axes.set(
            xlim=(0, len(totals)), ylim=(0, 1.06 * totals.max() or 1), xlabel="allocator events, in order"
        )
        axes.grid(False, axis="x")
    return plot
