"""A reveal.js deck for each chapter, cut from its built page: the same drawings, figures and questions."""

import copy
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from bs4 import Tag
from jinja2 import Template
from sphinx.application import Sphinx

from .addresses import slides_path
from .search import article_of

_SHOWN = (
    ".overview, .drawing, .predict, .quiz, .keypoints, .lab, .cell figure.wif, .cell .stream, .formula, "
    "table, section > ol"
)
_WROTE_A_FILE = re.compile(r"(Writing|Overwriting) \S+")  # all that %%writefile prints
_REVEAL = ["LICENSE", "dist/reveal.js", "dist/reveal.css", "plugin/notes/notes.js"]
_MOST_CODE_LINES = 14


@dataclass
class Slide:
    heading: str
    body: str
    notes: str


def _text_of(heading: Tag) -> str:
    return heading.get_text().removesuffix("#")


def _prose_after(part: Tag) -> str:
    """The paragraphs that explain a figure, for the speaker."""
    paragraphs = []
    for sibling in (part.find_parent(class_="cell") or part).find_next_siblings():
        if sibling.name not in ("p", "ul", "ol", "dl"):
            break
        paragraphs.append(sibling.get_text())
    return "\n".join(paragraphs)


def _body(part: Tag) -> str:
    cell = part.find_parent(class_="cell")
    if cell is None:
        return str(part)
    if part.name == "figure":
        return f"{part.find_previous_sibling('style')}{part}"
    code = cell.select(":scope > .cell_input pre")
    short = [str(each) for each in code if each.get_text().count("\n") <= _MOST_CODE_LINES]
    return "".join(short) + str(part)


def slides_of(article: Tag, page: str) -> Iterator[Slide]:
    article = copy.copy(article)
    for link in article.select("a[href]"):
        if not str(link["href"]).startswith(("http", "../")):
            target = str(link["href"])
            link["href"] = f"../book/{page}.html{target}" if target.startswith("#") else f"../book/{target}"
    parts = [part for part in article.select(_SHOWN) if not _WROTE_A_FILE.fullmatch(part.get_text().strip())]
    chosen = set(map(id, parts))
    for part in parts:
        if not any(id(parent) in chosen or parent.name == "details" for parent in part.parents):
            closes_chapter = part.css.match(".keypoints, .lab")
            heading = part.find_previous("h1" if closes_chapter else ["h1", "h2", "h3"])
            assert isinstance(heading, Tag)
            yield Slide(_text_of(heading), _body(part), _prose_after(part))


def write_decks(app: Sphinx, error: Exception | None) -> None:
    if error or app.builder.format != "html":
        return
    folder = Path(app.outdir, slides_path("any")).parent
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    reveal = Path(app.outdir, "_static", "reveal")
    reveal.mkdir(exist_ok=True)
    for name in _REVEAL:
        (reveal / Path(name).name).write_bytes(
            (files("sphinx_revealjs") / "_static/revealjs" / name).read_bytes()
        )
    template = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"), autoescape=True)
    for docname in app.env.found_docs:
        page, article = Path(docname).name, article_of(app, docname)
        if article.select(".overview"):
            deck = template.render(
                title=_text_of(article.select("h1")[0]),
                page=page,
                device=article.select(".cell_output")[0].get_text().strip().removeprefix("Using "),
                slides=slides_of(article, page),
            )
            (folder / f"{page}.html").write_text(deck, encoding="utf-8")


def setup(app: Sphinx) -> None:
    app.connect("build-finished", write_decks)
