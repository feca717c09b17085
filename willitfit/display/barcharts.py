"""Horizontal stacked bars. They are plain HTML, so their labels stay readable at any width."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ..errors import WillItFitError
from ..units import format_bytes
from .markup import render
from .panel import Panel, source_label
from .style import COLORS, colors_for
from .tables import Table

TEXT_WIDTH = 24

_CHART = """
<div role="img" aria-label="{{ alt }}">
  {% for bar in bars %}
    <div class="wif-label"><span>{{ bar.label }}</span><span>{{ bar.caption }}</span></div>
    <div class="wif-bar">
      {% for name, size in bar.pieces if size %}
        <i style="width:{{ (size / scale) | percent }};background:{{ colors[name] }}"{{ " " }}
          title="{{ name }} {{ size | bytes }}"></i>
      {% endfor %}
      {% if limit_bytes %}<b style="left:{{ (limit_bytes / scale) | percent }}"></b>{% endif %}
    </div>
  {% endfor %}
  <div class="wif-legend">
    {% for name in legend %}<span>
      <span class="wif-key" style="background:{{ colors[name] }}"></span>
      {{ name }}{% if bars | length == 1 %} {{ bars[0].size_of(name) | bytes }}{% endif %}
    </span>{% endfor %}
    {% if limit_bytes %}<span>┆ {{ limit }}</span>{% endif %}
  </div>
</div>
"""


@dataclass
class Bar:
    """Named pieces laid end to end. `figure` is written beside the label; by default it is their sum."""

    label: str
    pieces: list[tuple[str, float]]
    figure: str = ""

    @property
    def total_bytes(self) -> float:
        return sum(size_bytes for _, size_bytes in self.pieces)

    @property
    def caption(self) -> str:
        return self.figure or format_bytes(self.total_bytes)

    def size_of(self, name: str) -> float:
        return sum(size_bytes for piece, size_bytes in self.pieces if piece == name)


@dataclass
class BarChart:
    """Bars on one scale, with a dashed line at `limit_bytes`."""

    bars: list[Bar]
    limit_bytes: float | None = None
    limit_label: str = "limit"
    alt: str | None = None
    full_bytes: float = 0  # The scale reaches at least this far.

    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for bar in self.bars for name, size in bar.pieces if size))

    def _legend_names(self) -> list[str]:
        """The pieces in a legend's order: the kinds of memory keep theirs from figure to figure."""
        order = ["allocated", *COLORS, *self._names()]
        return sorted(filter(None, self._names()), key=order.index)

    def _scale_bytes(self) -> float:
        return max(self.full_bytes, self.limit_bytes or 0, 1, *(bar.total_bytes for bar in self.bars))

    def _limit(self) -> str:
        return f"{self.limit_label}: {format_bytes(self.limit_bytes)}" if self.limit_bytes else ""

    def _in_words(self) -> str:
        names, sentences = self._legend_names(), []
        for bar in self.bars:
            parts = [f"{name} {format_bytes(bar.size_of(name))}" for name in names if bar.size_of(name)]
            split = f" ({', '.join(parts)})" if len(names) > 1 else ""
            sentences.append(f"{bar.label}: {bar.caption}{split}")
        return ". ".join(filter(None, ["Bar chart", *sentences, self._limit()])) + "."

    def html(self) -> str:
        return render(
            _CHART,
            alt=self.alt or self._in_words(),
            bars=self.bars,
            colors=colors_for(self._names()),
            legend=self._legend_names(),
            scale=self._scale_bytes(),
            limit_bytes=self.limit_bytes,
            limit=self._limit(),
        )

    def text(self) -> str:
        names, scale_bytes = self._legend_names(), self._scale_bytes()
        rows: list[Mapping[str, Any]] = []
        for bar in self.bars:
            row: dict[str, Any] = {"": bar.label}
            row |= {" ": bar.figure} if bar.figure else {"total_bytes": bar.total_bytes}
            if len(names) > 1:
                row |= {f"{name}_bytes": bar.size_of(name) for name in names}
            else:
                row["  "] = "#" * round(TEXT_WIDTH * bar.total_bytes / scale_bytes)
            rows.append(row)
        return "\n".join(filter(None, [Table(rows).text(), self._limit()]))


class BarList(BarChart):
    """For long labels: a terminal gets a line for each bar, with its size first."""

    def text(self) -> str:
        return "\n".join(f"{bar.caption:>11}  {bar.label}" for bar in self.bars)


def bars(
    sizes: Mapping[Any, Any],
    *,
    title: str = "",
    kind: str = "",
    limit_bytes: float | None = None,
    limit_label: str = "limit",
    alt: str | None = None,
    measured: bool | str = True,
) -> Panel:
    """Draw one bar for each label, from its bytes or from a dict of kind to bytes.

    `kind` colours the bars that are not split. Without `alt`, a screen reader is given the figures.
    """
    if not isinstance(sizes, Mapping):
        raise WillItFitError("bars() takes a dict of label to bytes, or of label to a dict of kind to bytes")
    rows = []
    for label, parts in sizes.items():
        pieces = []
        for name, size in (parts if isinstance(parts, Mapping) else {kind: parts}).items():
            if not isinstance(size, Real) or not 0 <= float(size) < math.inf:
                raise WillItFitError(f"the bar {label!r} needs a number of bytes, zero or more, not {size!r}")
            pieces.append((str(name), float(size)))
        rows.append(Bar(str(label), pieces))
    return Panel(title, [BarChart(rows, limit_bytes, limit_label, alt)], source_label(measured))
