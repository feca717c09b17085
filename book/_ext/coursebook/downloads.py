"""Writes each chapter and each lab's hand-out into the site as a notebook that needs nothing else."""

import json
import shutil
from pathlib import Path
from typing import Any

import nbformat
from jupyter_cache import get_cache
from myst_nb.core.variables import format_plain_text
from nbformat import NotebookNode, v4
from sphinx.application import Sphinx
from sphinx.util import logging

from willitfit_grader.authoring import release, setup_cell

from .addresses import chapter_path, lab_path
from .execution import read_page
from .plain_markdown import Converter, Unsupported

logger = logging.getLogger(__name__)
METADATA = {
    "accelerator": "GPU",  # Colab then opens the notebook on a GPU runtime
    "colab": {"gpuType": "T4", "provenance": []},
    "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
    "language_info": {"name": "python"},
}
NOTE = (
    "*A page of* Will It Fit? *(text under CC BY 4.0). Run the cells in order. Figures in the text were "
    "measured when the book was built, on {device}; the cells print your own.*"
)


def chapter_notebook(page: NotebookNode, converter: Converter, device: str) -> NotebookNode:
    cells = []
    for cell in page.cells:
        tags = cell.metadata.get("tags", [])
        if "remove-cell" in tags:
            continue
        if cell.cell_type == "markdown":
            cells.append(v4.new_markdown_cell(converter.convert(cell.source)))
        elif "raises-exception" in tags:
            source = f"{cell.source}\n# This cell is meant to fail. Go on with the next one."
            cells.append(v4.new_code_cell(source, metadata={"tags": ["raises-exception"]}))
        else:
            cells.append(v4.new_code_cell(cell.source))
    first = next((cell for cell in cells if cell.cell_type == "code"), None)
    if first is None or "willitfit.setup(" not in first.source:
        raise Unsupported("a first code cell that does not call willitfit.setup()")
    first.source = setup_cell.setup_source(first.source)
    first.metadata.update(cellView="form", jupyter={"source_hidden": True})
    cells.insert(cells.index(first), v4.new_markdown_cell(NOTE.format(device=device)))
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"  # not random, so that an unchanged page gives an unchanged file
    return v4.new_notebook(cells=cells, metadata=nbformat.from_dict(METADATA))


def glued_text(app: Sphinx, docname: str) -> dict[str, str]:
    path = Path(app.env.mystnb_config.output_folder, f"{docname}.glue.json")  # type: ignore[attr-defined]
    outputs = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    return {key: format_plain_text(output["data"]["text/plain"], "s") for key, output in outputs.items()}


def device_line(app: Sphinx, page: NotebookNode) -> str:
    """The GPU and the torch, as the page's set-up cell printed them."""
    _, executed = get_cache(app.config.nb_execution_cache_path).merge_match_into_notebook(page)
    first = next(cell for cell in executed.cells if cell.cell_type == "code")
    return "".join(output.get("text", "") for output in first.outputs).strip("\n.").removeprefix("Using ")


def write(path: Path, notebook: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(notebook, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def write_downloads(app: Sphinx, error: Exception | None) -> None:
    """All of them, on every build: they are cheap, and so none can be stale."""
    if error or app.builder.format != "html":
        return
    site = Path(app.outdir)
    for path in (chapter_path("any"), lab_path("any")):
        shutil.rmtree((site / path).parent, ignore_errors=True)
    for docname in sorted(app.env.found_docs):
        source = Path(app.env.doc2path(docname))
        if page := read_page(source):
            converter = Converter(source.stem, glued_text(app, docname), app.config.repository)
            try:
                write(
                    site / chapter_path(source.stem),
                    chapter_notebook(page, converter, device_line(app, page)),
                )
            except Unsupported as unsupported:
                logger.warning(f"a downloaded notebook cannot have {unsupported}", location=docname)
    for handout in sorted(Path(app.srcdir).glob("exercises/*/*.ipynb")):
        if handout.stem == handout.parent.name:
            write(
                site / lab_path(handout.stem),
                release.self_contained(json.loads(handout.read_text(encoding="utf-8"))),
            )


def setup(app: Sphinx) -> None:
    app.connect("build-finished", write_downloads)
