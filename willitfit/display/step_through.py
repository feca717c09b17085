"""Frames that the reader steps through. Radio buttons do the stepping, so a notebook needs no script."""

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

from ..errors import WillItFitError
from .barcharts import bars
from .panel import Panel, View, source_label

_CSS = """
.wif-frames{display:flex;flex-wrap:wrap;gap:.3em;margin:0}
.wif-frames>label{cursor:pointer;border:1px solid rgba(128,128,128,.6);border-radius:.4em;padding:.4em .6em}
.wif-frames>label>input{margin:0 .35em 0 0}
.wif-frames>label:has(:checked){border-color:currentColor;font-weight:600}
.wif-frames>.wif-frame{display:none;order:1;flex:0 0 100%;min-width:0;margin-top:.4em}
.wif-frames>label:has(:checked)+.wif-frame{display:block}
@media print{.wif-frames>label{display:none}.wif-frames>.wif-frame{display:block;break-inside:avoid}}
""".replace("\n", "")


@dataclass
class Frames:
    panels: Mapping[str, Panel]  # by caption

    def html(self) -> str:
        frames = []
        for number, (caption, panel) in enumerate(self.panels.items(), 1):
            checked = " checked" if number == 1 else ""
            frames.append(
                f'<label><input type="radio" name="frame" aria-label="{number}. {escape(caption)}"{checked}>'
                f'{number}</label><div class="wif-frame"><div class="wif-note">{number}. {escape(caption)}'
                f"</div>{''.join(part.html() for part in panel.parts)}</div>"
            )
        label = "Frames: choose one, or use the arrow keys"
        return f'<style>{_CSS}</style><form class="wif-frames" aria-label="{label}">{"".join(frames)}</form>'

    def text(self) -> str:
        return "\n".join(
            "\n".join([f"{number}. {caption}", *(part.text() for part in panel.parts)])
            for number, (caption, panel) in enumerate(self.panels.items(), 1)
        )


def step_through(frames: Mapping[str, Any], *, title: str = "", measured: bool | str = True) -> Panel:
    """Show one frame at a time, with a button for each. A terminal and a printed page get them all.

    `frames` maps a caption to a tool's result, such as an `allocator_map()`, or to a dict of sizes as
    `bars` takes it. All such dicts are drawn to one scale.
    """
    if not isinstance(frames, Mapping) or not frames:
        raise WillItFitError("step_through() takes a dict of caption to frame, with at least one frame")
    drawn = {
        str(caption): frame if isinstance(frame, View) else bars(frame) for caption, frame in frames.items()
    }
    charts: list[Any] = [
        drawn[str(caption)].panel().parts[0]
        for caption, frame in frames.items()
        if not isinstance(frame, View)
    ]
    highest_bytes = max((bar.total_bytes for chart in charts for bar in chart.bars), default=0)
    for chart in charts:
        chart.full_bytes = highest_bytes
    return Panel(
        title, [Frames({caption: view.panel() for caption, view in drawn.items()})], source_label(measured)
    )
