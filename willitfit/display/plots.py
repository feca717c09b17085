"""Matplotlib plots as inline SVG, drawn once for a desk and once for a phone, in the page's text colour."""

import contextlib
import io
import itertools
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import rcsetup, ticker
from matplotlib.figure import Figure

from ..errors import WillItFitError
from ..units import GiB, KiB, MiB
from .markup import render
from .panel import Panel, source_label
from .style import DASHES, INK, SERIES

WIDE_INCHES, NARROW_INCHES = 6.8, 3.4
_INKED = "text.color axes.edgecolor axes.labelcolor xtick.color ytick.color grid.color hatch.color"
_STYLE: Any = dict.fromkeys(_INKED.split(), INK) | {
    "axes.prop_cycle": rcsetup.cycler(color=SERIES, linestyle=DASHES),
    "axes.facecolor": "none",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 10,
    "grid.alpha": 0.15,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 3,  # long enough to show dashes beside a marker
    "lines.linewidth": 1.8,
    "svg.fonttype": "none",
    "svg.hashsalt": "willitfit",
}
_PLOT = """
<div role="img" aria-label="{{ plot.alt }}">
  <div class="wif-wide">{{ plot.wide | safe }}</div><div class="wif-narrow">{{ plot.narrow | safe }}</div>
</div>
"""
_drawings = itertools.count()


def _unit(size_bytes: float) -> tuple[str, int]:
    units = (("GiB", GiB), ("MiB", MiB), ("KiB", KiB))
    return next((unit for unit in units if abs(size_bytes) >= unit[1]), ("B", 1))


class _ByteTicks(ticker.Locator):
    """Ticks at round numbers of MiB or GiB."""

    def __call__(self) -> Any:
        axis: Any = self.axis
        low, high = sorted(axis.get_view_interval())
        if axis.get_scale() == "log":
            powers = [power for power in range(60) if low <= 2**power <= high]
            return [2**power for power in powers if power % (len(powers) // 6 + 1) == 0]
        unit_bytes = _unit(max(-low, high))[1]
        count = max(2, min(5, axis.get_tick_space() // 2 + 1))
        rounder = ticker.MaxNLocator(count, steps=[1, 2, 5, 10])
        return [tick * unit_bytes for tick in rounder.tick_values(low / unit_bytes, high / unit_bytes)]


def _count_bytes(axis: Any) -> None:
    def label(size_bytes: float, _position: int) -> str:
        linear = axis.get_scale() != "log"
        name, unit_bytes = _unit(max(abs(axis.get_view_interval())) if linear else size_bytes)
        return f"{size_bytes / unit_bytes:g} {name}" if size_bytes else "0"

    axis.set_major_locator(_ByteTicks())
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(ticker.FuncFormatter(label))


def _count_in_whole_numbers(axes: Any) -> None:
    """There is no batch 2.5."""
    xs = [x for line in axes.lines for x in line.get_xdata(orig=False)]
    locator = axes.xaxis.get_major_locator()
    if xs and isinstance(locator, ticker.AutoLocator) and all(float(x).is_integer() for x in xs):
        locator.set_params(integer=True, steps=[1, 2, 5, 10])


def _arrange(canvas: Figure, panels: list[Any], width: float, height: float) -> None:
    """Put the panels in a row, or in a column on a phone, above one legend."""
    shape = (len(panels), 1) if width == NARROW_INCHES else (1, len(panels))
    if len(panels) > 1:
        for axes, place in zip(panels, canvas.add_gridspec(*shape), strict=False):  # type: ignore[call-overload]
            axes.set_subplotspec(place)
    entries: dict[str, Any] = {}
    for axes in canvas.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
        if legend := axes.get_legend():
            legend.remove()
    canvas.legends.clear()
    legend_rows = 0
    if entries:
        labels = [textwrap.fill(label, int(width * 10)) for label in entries]
        columns = max(1, int(width / (0.55 + 0.075 * max(map(len, labels)))))
        legend_rows = -(-len(labels) // columns)
        canvas.legend(
            entries.values(), labels, loc="outside lower center", ncols=-(-len(labels) // legend_rows)
        )
    canvas.set_size_inches(width, height * (1 if shape[0] == 1 else 0.8 * shape[0]) + 0.22 * legend_rows)


def _svg(canvas: Figure) -> str:
    buffer = io.StringIO()
    canvas.savefig(buffer, format="svg", transparent=True)
    svg = buffer.getvalue()
    svg = svg[svg.index("<svg") :].replace(INK, "currentColor")
    # Inline, the SVG's style sheet would reach the whole page, and its ids would meet those of other plots.
    svg = re.sub(r"<metadata>.*?</metadata>|<style.*?</style>", "", svg, flags=re.S)
    svg = re.sub(r'(\bid="|url\(#|href="#)', rf"\1wif{next(_drawings)}-", svg)
    svg = re.sub(r"'DejaVu Sans'[^;\"]*", "system-ui, sans-serif", svg)
    return re.sub(r"\s*\n\s*", " ", svg).replace("<svg", '<svg aria-hidden="true" stroke-linejoin="round"', 1)


@dataclass
class Plot:
    """A finished plot. A terminal gets its alt text."""

    alt: str
    wide: str = ""
    narrow: str = ""

    def html(self) -> str:
        return render(_PLOT, plot=self)

    def text(self) -> str:
        return f"[Plot: {self.alt}]"


@contextlib.contextmanager
def drawing(
    plot: Plot, panels: int = 1, height: float = 2.8, xbytes: bool = False, ybytes: bool = False
) -> Iterator[list[Any]]:
    """Yield axes in the course's style, and afterwards put what was drawn on them into `plot`."""
    with matplotlib.rc_context(_STYLE):
        canvas = Figure(layout="constrained")
        row = list(canvas.subplots(1, panels, squeeze=False)[0])
        yield row
        for axes in row:
            if xbytes:
                _count_bytes(axes.xaxis)
            if ybytes:
                _count_bytes(axes.yaxis)
            _count_in_whole_numbers(axes)
        _arrange(canvas, row, NARROW_INCHES, height)
        plot.narrow = _svg(canvas)
        _arrange(canvas, row, WIDE_INCHES, height)
        plot.wide = _svg(canvas)


@contextlib.contextmanager
def figure(
    alt: str,
    *,
    title: str = "",
    xlabel: str = "",
    ylabel: str = "",
    xbytes: bool = False,
    ybytes: bool = False,
    panels: int = 1,
    height: float = 2.8,
    measured: bool | str = True,
    save: str | Path | None = None,
) -> Iterator[Any]:
    """Yield Matplotlib axes in the course's style, and show the plot when the block ends.

    `alt` says what the plot shows to someone who cannot see it. Whatever has a `label` enters the legend.
    With `xbytes` or `ybytes` that axis counts bytes and reads in MiB or GiB. `save` also writes a file.
    The line under the plot names the GPU; `measured=False`, or a text, says that the data is not from it.
    """
    if not alt.strip():
        raise WillItFitError("a figure needs alt text: say in a sentence what it shows")
    plot, source = Plot(alt), source_label(measured)
    with drawing(plot, panels, height, xbytes, ybytes) as row:
        for axes in row:
            axes.set(xlabel=xlabel, ylabel=ylabel)
        yield row if panels > 1 else row[0]
    if save:
        with matplotlib.rc_context(_STYLE):
            row[0].figure.suptitle(f"{title}\n({source})".strip(), size=10)
            row[0].figure.savefig(save, dpi=150, facecolor="white")
    Panel(title, [plot], source).show()
