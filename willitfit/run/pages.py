"""A run's report as text for the terminal, and as one HTML file that needs nothing else."""

import re
import shutil
import textwrap
from html import escape
from typing import TYPE_CHECKING

from ..display.barcharts import Bar, BarChart
from ..display.panel import Panel
from ..display.tables import Table
from ..units import format_bytes
from .report import Report

if TYPE_CHECKING:
    from ..tools.timeline.timeline import Line, Timeline

MIN_WIDTH, MAX_WIDTH = 60, 100
TEXT_LINES, PAGE_LINES = 5, 12
BAR_WIDTH = 20

_CSS = """
:root{color-scheme:light dark}
body{font:16px/1.5 system-ui,sans-serif;max-width:44rem;margin:2rem auto;padding:0 1rem;
overflow-wrap:anywhere}
h1{font-size:1.4rem;line-height:1.3;margin:.3rem 0 1.2rem;padding-left:.7rem;border-left:6px solid #999}
h1.fits{border-color:#009e73} h1.fails{border-color:#d55e00}
h2{font-size:1.1rem;margin:1.8rem 0 .4rem} li{margin:.35rem 0} ol,ul{padding-left:1.4rem}
code{font:.88em ui-monospace,monospace;background:rgba(128,128,128,.15);padding:.1em .25em;border-radius:3px}
td:not(:last-child){white-space:nowrap}
"""


def _peaks(report: Report) -> dict[str, int]:
    sizes_bytes = {
        "peak allocated": report.peak_allocated_bytes,
        "peak reserved": report.peak_reserved_bytes,
        "the script's cap": report.cap_bytes,
        "the card": report.total_bytes,
    }
    return {name: size_bytes for name, size_bytes in sizes_bytes.items() if size_bytes is not None}


def _place(line: "Line") -> str:
    if not line.file:
        return "inside PyTorch"
    return f"{line.file}:{line.number}" + f" (from {line.caller})" * bool(line.caller)


def as_text(report: Report) -> str:
    width = max(MIN_WIDTH, min(MAX_WIDTH, shutil.get_terminal_size((MAX_WIDTH, 24)).columns))
    rows = ["", f"── willitfit run {report.command} ".ljust(width, "─"), *_wrapped(report.verdict, "", width)]
    if report.used_gpu:
        rows += ["", *(f"  {name:<17}{format_bytes(size):>12}" for name, size in _peaks(report).items())]
    if peak_bytes := sum(report.peak_split_bytes.values()):
        rows += ["", _peak_title(report)]
        for kind, size_bytes in report.peak_split_bytes.items():
            share = size_bytes / peak_bytes
            bar = "█" * round(BAR_WIDTH * share)
            rows.append(f"  {kind:<17}{format_bytes(size_bytes):>12} {share:>5.0%}  {bar}".rstrip())
    if report.lines:
        rows += ["", "Lines that hold most at the peak"]
    for line in report.lines[:TEXT_LINES]:
        rows.append(f"  {format_bytes(line.size_bytes):>11}  {line.kind}, {_place(line)}")
        if line.code:
            code = " " * 17 + line.code
            rows.append(code if len(code) <= width else code[: width - 1] + "…")
    if report.advice:
        rows += ["", _advice_title(report)]
        for number, sentence in enumerate(report.advice, 1):
            rows += _wrapped(sentence, f"  {number}. ", width)
    if report.notes:
        rows += ["", "Notes", *(row for note in report.notes for row in _wrapped(note, "  - ", width))]
    return "\n".join(rows) + "\n"


def _wrapped(sentence: str, bullet: str, width: int) -> list[str]:
    indent = " " * len(bullet)
    return textwrap.wrap(
        sentence, width, initial_indent=bullet, subsequent_indent=indent, break_on_hyphens=False
    )


def _peak_title(report: Report) -> str:
    return "At the peak" + f", in {report.peak_stage}" * (report.peak_stage != "the block")


def _advice_title(report: Report) -> str:
    return "Try first" if report.fits is False else "To use less, try first"


def _items(tag: str, sentences: list[str]) -> str:
    items = (re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(sentence)) for sentence in sentences)
    return f"<{tag}>{''.join(f'<li>{item}</li>' for item in items)}</{tag}>"


def as_html(report: Report, timeline: "Timeline | None") -> str:
    state = {True: "fits", False: "fails", None: "unknown"}[report.fits]
    body = [
        f"<p><code>willitfit run {escape(report.command)}</code></p>",
        f'<h1 class="{state}">{escape(report.verdict)}</h1>',
    ]
    if report.used_gpu:
        split = list(report.peak_split_bytes.items()) or [("allocated", report.peak_allocated_bytes)]
        bars = [
            Bar("peak allocated", list(split), format_bytes(report.peak_allocated_bytes)),
            Bar("peak reserved", [("reserved", report.peak_reserved_bytes)]),
        ]
        limit_label = "the script's cap" if report.cap_bytes else "the card"
        chart = BarChart(bars, report.cap_bytes or report.total_bytes, limit_label)
        body.append(Panel("", [chart], f"Measured on a {report.device}").html())
    if report.advice:
        body += [f"<h2>{_advice_title(report)}</h2>", _items("ol", report.advice)]
    if timeline and report.peak_split_bytes:
        shares = [
            {"kind": kind, "size_bytes": size_bytes, "share": f"{size_bytes / timeline.peak_bytes:.0%}"}
            for kind, size_bytes in report.peak_split_bytes.items()
        ]
        lines = [
            {"size_bytes": line.size_bytes, "kind": line.kind, "line": f"{_place(line)}: {line.code[:200]}"}
            for line in report.lines[:PAGE_LINES]
        ]
        body += ["<h2>Timeline</h2>", timeline.plot().html()]
        body += [f"<h2>{escape(_peak_title(report))}</h2>", Panel("", [Table(list(shares))], "").html()]
        body += ["<h2>Lines that hold most at the peak</h2>", Panel("", [Table(list(lines))], "").html()]
    if report.notes:
        body += ["<h2>Notes</h2>", _items("ul", report.notes)]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>Will it fit? {escape(report.script)}</title><style>{_CSS}</style></head>"
        f"<body><main>{''.join(body)}</main></body></html>\n"
    )
