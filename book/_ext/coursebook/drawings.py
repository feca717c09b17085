"""The `drawing` directive: an SVG of book/drawings/, inline on the site and a PNG in a notebook.

A source holds shapes, text and a `<desc>`, and takes its whole look from the classes in STYLE.
"""

import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import resvg_py
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from willitfit.display.style import COLORS, INK, SERIES

from .boxes import raw_html

FOLDER = Path(__file__).resolve().parents[2] / "drawings"
WIDTH = 420  # of every viewBox: the smallest text is then 10 pixels high on a phone
_TINTS = COLORS | {"accent": SERIES[0], "problem": SERIES[1]}
STYLE = """
.drawn text{fill:currentColor;font-size:14px;text-anchor:middle}
.drawn .small{font-size:12.5px}.drawn .bold{font-weight:bold}.drawn .code{font-family:monospace}
.drawn .start{text-anchor:start}.drawn .end{text-anchor:end}
.drawn .box,.drawn .line,.drawn .arrow,.drawn .free{fill:none;stroke:currentColor;stroke-width:1.3}
.drawn .free{stroke-dasharray:4 3;stroke-opacity:.7}.drawn .dashed{stroke-dasharray:5 3}
.drawn .faint{stroke-opacity:.35}.drawn .head{fill:currentColor}
""" + "".join(
    f".drawn .{name.replace(' ', '-')}{{fill:{colour};fill-opacity:.3;stroke:{colour};stroke-width:1.5}}"
    for name, colour in _TINTS.items()
)
_CLASSES = set(re.findall(r"\.drawn \.([\w-]+)", STYLE))
_HEAD = """<marker id="{id}" viewBox="0 0 8 8" refX="7" refY="4" markerWidth="6" markerHeight="6" \
orient="auto"><path class="head" d="M0 0L8 4L0 8z"/></marker>"""


def read_drawing(name: str) -> ElementTree.Element:
    """The drawing with its alt text and arrowheads. Raises ValueError if it is not in the book's style."""
    svg = ElementTree.parse(FOLDER / f"{name}.svg").getroot()
    alt = " ".join(svg.findtext("{*}desc", "").split())
    if not alt or svg.get("viewBox", "").split()[:3] != ["0", "0", str(WIDTH)]:
        raise ValueError(
            f'{name}.svg needs a <desc>, which is its alt text, and viewBox="0 0 {WIDTH} HEIGHT"'
        )
    for element in svg.iter():
        element.tag, classes = element.tag.rpartition("}")[2], element.get("class", "").split()
        if own := {*classes} - _CLASSES | {*element.keys()} & {"style", "fill", "stroke", "font-size"}:
            raise ValueError(f"{name}.svg has a look of its own ({', '.join(own)}): use the book's classes")
        if "arrow" in classes:
            element.set("marker-end", f"url(#head-{name})")
    svg.append(ElementTree.fromstring(_HEAD.format(id=f"head-{name}")))
    svg.attrib |= {"xmlns": "http://www.w3.org/2000/svg", "class": "drawn", "role": "img", "aria-label": alt}
    return svg


def as_png(name: str, ink: str = INK, paper: str = "#ffffff") -> bytes:
    """On paper of its own, it is legible whatever the notebook's theme."""
    svg = read_drawing(name)
    svg.attrib |= {"color": ink, "font-family": "sans-serif"}
    picture = resvg_py.svg_to_bytes(
        ElementTree.tostring(svg, encoding="unicode"),
        style_sheet=STYLE,
        background=paper,
        zoom=2,
        skip_system_fonts=True,
        font_dirs=[str(Path(matplotlib.get_data_path(), "fonts", "ttf"))],
        sans_serif_family="DejaVu Sans",
        monospace_family="DejaVu Sans Mono",
    )
    return bytes(picture)


def as_image(name: str) -> str:
    """An HTML image that carries its pixels, for a notebook."""
    source = f"data:image/png;base64,{base64.b64encode(as_png(name)).decode()}"
    image = ElementTree.Element("img", src=source, alt=read_drawing(name).attrib["aria-label"], width="520")
    return ElementTree.tostring(image, encoding="unicode", method="html")


class Drawing(SphinxDirective):
    has_content = True  # the caption
    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        self.assert_has_content()
        self.env.note_dependency(str(FOLDER / f"{self.arguments[0]}.svg"))
        try:
            svg = ElementTree.tostring(read_drawing(self.arguments[0]), encoding="unicode")
        except (OSError, ValueError, ElementTree.ParseError) as error:
            raise self.error(str(error)) from None
        drawing = nodes.container("", raw_html(f"<style>{STYLE}</style>{svg}"), classes=["drawing"])
        self.state.nested_parse(self.content, self.content_offset, drawing)
        return [drawing]


def setup(app: Sphinx) -> None:
    app.add_directive("drawing", Drawing)
