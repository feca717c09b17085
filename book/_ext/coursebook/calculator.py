"""The `calculator` directive: a form that answers from the measured patterns in book/calculator/."""

import json
from pathlib import Path
from typing import Any

from docutils import nodes
from jinja2 import Template
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from willitfit import COLORS
from willitfit.run.questions.model.recipe import NEW_TOKENS, PRECISIONS
from willitfit.run.report import margin
from willitfit.tools.timeline.records import KINDS
from willitfit.units import GiB
from willitfit.virtual.cards import CARDS

from .boxes import raw_html

FOLDER = Path(__file__).parents[2] / "calculator"
LIBRARY = ("calculator-replay.js", "calculator-model.js")
DATA_SCRIPT = "calculator-data.js"  # a script, since a page that is opened as a file may not fetch
OFFERED = ["t4", "l4", "a10g", "l40s", "a100-40gb", "a100-80gb", "h100-sxm", "h200"]
OFFERED += ["rtx2080ti", "rtx3060", "rtx3090", "rtx4060", "rtx4070", "rtx4090", "rtx-a6000"]


def _card(key: str) -> dict[str, Any]:
    card = CARDS[key]
    name = card.name.removeprefix("NVIDIA ").removeprefix("GeForce ")
    return {
        "label": f"{name} ({card.total_bytes / GiB:.1f} GiB)",
        "generation": card.major,
        "totalBytes": card.total_bytes,
        "contextBytes": card.context_bytes,
        "doubtBytes": margin.CONTEXT_BYTES if card.context_from else 0,
    }


def data() -> dict[str, Any]:
    return json.loads((FOLDER / "patterns.json").read_bytes()) | {
        "models": json.loads((FOLDER / "models.json").read_bytes()),
        "cards": {key: _card(key) for key in OFFERED},
        "precisions": PRECISIONS,
        "newTokens": NEW_TOKENS,
        "squeezedShare": margin.SQUEEZED_SHARE,
        "steadyKinds": margin.STEADY_KINDS,
        "kinds": KINDS,
        "colors": COLORS,
    }


def data_script() -> str:
    return f"const CALCULATOR_DATA = {json.dumps(data(), ensure_ascii=False, separators=(',', ':'))};\n"


class Calculator(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        form = Path(__file__).with_suffix(".html")
        for path in (form, *FOLDER.glob("*.json")):
            self.env.note_dependency(str(path))
        return [raw_html(Template(form.read_text(encoding="utf-8"), autoescape=True).render(data()))]


def add_scripts(app: Sphinx, page: str, template: str, context: dict[str, Any], doctree: object) -> None:
    if 'id="calculator"' in context.get("body", ""):
        for name in (DATA_SCRIPT, *LIBRARY, "calculator.js"):
            app.add_js_file(name, loading_method="defer")


def write_data(app: Sphinx, error: Exception | None) -> None:
    if not error and app.builder.format == "html":
        Path(app.outdir, "_static", DATA_SCRIPT).write_text(data_script(), encoding="utf-8")


def setup(app: Sphinx) -> None:
    app.add_directive("calculator", Calculator)
    app.connect("html-page-context", add_scripts)
    app.connect("build-finished", write_data)
