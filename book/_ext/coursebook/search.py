"""Writes the text of each section for search.js, which ranks pages by it.

Sphinx's own search wants every word of a query and ignores how often each occurs. So a pasted
error message finds nothing, and a page that mentions a term ties with the chapter about it.
"""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup, Tag
from sphinx.application import Sphinx

_NOT_TEXT = "section, style, script, svg, figure.wif, .headerlink, .actions, .quiz, details.hide"


def article_of(app: Sphinx, docname: str) -> Tag:
    page = BeautifulSoup(Path(app.outdir, f"{docname}.html").read_text(encoding="utf-8"), "html.parser")
    return page.select("article")[0]


def sections_of(article: Tag) -> Iterator[dict[str, Any]]:
    for section in map(copy.copy, article.select("section[id]")):
        for part in section.select(_NOT_TEXT):
            part.extract()
        heading = section.select("h1, h2, h3, h4")[0].extract()
        yield {
            "anchor": section["id"],
            "heading": heading.get_text(),
            "text": " ".join(section.get_text().split()),
        }


def write_index(app: Sphinx, error: Exception | None) -> None:
    if not error and app.builder.format == "html":
        pages = {
            docname: list(sections_of(article_of(app, docname))) for docname in sorted(app.env.found_docs)
        }
        script = (
            f"const BOOK_PAGES = {json.dumps(pages)};\n"  # a script loads from a folder too; JSON does not
        )
        Path(app.outdir, "_static", "search-index.js").write_text(script, encoding="utf-8")


def add_scripts(app: Sphinx, page: str, *_: object) -> None:
    if page == "search":
        for name in ("search-index.js", "search.js"):
            app.add_js_file(name, loading_method="defer")


def setup(app: Sphinx) -> None:
    app.connect("html-page-context", add_scripts)
    app.connect("build-finished", write_index)
