"""The links to notebooks (under a title, in a lab box, from the `handout` role) and to slides."""

import re
from html import escape
from pathlib import Path, PurePosixPath

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective, SphinxRole
from sphinx.util.osutil import relative_uri

from .addresses import chapter_path, lab_path, slides_path
from .boxes import Box, raw_html
from .execution import read_page

logger = logging.getLogger(__name__)
HOW_TO_RUN = (
    "To run it, open Google Colab, choose <b>File → Upload notebook</b>, pick the downloaded file and "
    "run its first cell. There is nothing to install. "
    '<a href="start-here.html#choose-where-to-run">It also runs in Jupyter on your own machine.</a>'
)


def links(env: BuildEnvironment, path: str, download: str, colab: str) -> list[str]:
    found = [f'<a href="{escape(relative_uri(env.docname, path))}" download>{escape(download)}</a>']
    if repository := env.config.repository:
        found.append(f'<a href="{escape(repository.colab_url(path))}">{colab}</a>')
    return found


def buttons(env: BuildEnvironment, path: str, download: str) -> nodes.raw:
    return raw_html(f'<p class="actions">{" ".join(links(env, path, download, "Open in Colab"))}</p>')


def require_handout(env: BuildEnvironment, lab: str) -> None:
    handout = Path(env.srcdir, "exercises", lab, f"{lab}.ipynb")
    env.note_dependency(str(handout))
    if not handout.exists():
        logger.warning(
            f"there is no hand-out {handout}", type="coursebook", subtype="lab", location=env.docname
        )


class Lab(Box):
    required_arguments = 1
    optional_arguments = 0

    def run(self) -> list[nodes.Node]:
        require_handout(self.env, self.arguments[0])
        (box,) = super().run()
        assert isinstance(box, nodes.Element)
        box += buttons(self.env, lab_path(self.arguments[0]), "Download the lab")
        box += raw_html(f'<p class="next-step">{HOW_TO_RUN}</p>')
        return [box]


class Handout(SphinxRole):
    def run(self) -> tuple[list[nodes.Node], list[nodes.system_message]]:
        require_handout(self.env, self.text)
        return [raw_html(" · ".join(links(self.env, lab_path(self.text), self.text, "Colab")))], []


class Slides(SphinxDirective):
    """A list of links to every chapter's deck, in the order of the contents."""

    def run(self) -> list[nodes.Node]:
        contents = Path(self.env.srcdir, "_toc.yml")
        self.env.note_dependency(str(contents))
        items = [
            f'<li><a href="{relative_uri(self.env.docname, slides_path(page))}">{escape(title)}</a></li>'
            for page, title in re.findall(
                r'book/([\w-]+), title: "(\d.*)"', contents.read_text(encoding="utf-8")
            )
        ]
        return [raw_html(f'<ul class="decks">{"".join(items)}</ul>')]


def add_chapter_buttons(app: Sphinx, doctree: nodes.document) -> None:
    section = doctree.next_node(nodes.section)
    if section and read_page(Path(app.env.doc2path(app.env.docname))):
        path = chapter_path(PurePosixPath(app.env.docname).name)
        section.insert(1, buttons(app.env, path, "Download as a notebook"))


def setup(app: Sphinx) -> None:
    app.add_directive("lab", Lab)
    app.add_directive("slides", Slides)
    app.add_role("handout", Handout())
    app.connect("doctree-read", add_chapter_buttons)
