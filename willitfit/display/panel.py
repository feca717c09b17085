"""What every result has in common: it is HTML in a notebook and text in a terminal."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .markup import render
from .style import CSS

# The two classes after "wif" stop MathJax from reading a $ in someone's code as mathematics.
_PANEL = """
<style>{{ css | safe }}</style>
<figure class="wif tex2jax_ignore mathjax_ignore">
  {% if panel.title %}<div class="wif-title">{{ panel.title }}</div>{% endif %}
  {% for part in panel.parts %}{{ part.html() | safe }}{% endfor %}
  {% if panel.source %}<div class="wif-source">{{ panel.source }}</div>{% endif %}
</figure>
"""


class Part(Protocol):
    """A table, a chart or a sentence inside a panel."""

    def html(self) -> str: ...

    def text(self) -> str: ...


@dataclass
class Note:
    """A sentence or two."""

    words: str

    def html(self) -> str:
        return render('<div class="wif-note">{{ words }}</div>', words=self.words)

    def text(self) -> str:
        return self.words


def shell() -> Any:
    """The running IPython shell, or None. IPython is never imported for this."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def source_label(measured: bool | str) -> str:
    """Where a figure's numbers come from."""
    if isinstance(measured, str):
        return measured
    if not measured:
        return "Computed, not measured"
    from ..device import device_label

    return f"Measured on a {device_label()}"


class View:
    """A result that can show itself. A subclass says how in `panel`."""

    def panel(self) -> "Panel":
        raise NotImplementedError

    def html(self) -> str:
        """A fragment of HTML that needs nothing else: no script, no font, no other file."""
        return render(_PANEL, css=CSS, panel=self.panel())

    def show(self) -> None:
        """Display this in a notebook, or print it."""
        if shell() is None:
            print(self)
        else:
            from IPython.display import display

            display(self)

    def _repr_html_(self) -> str:
        return self.html()

    def __repr__(self) -> str:
        panel = self.panel()
        lines = [panel.title, *(part.text() for part in panel.parts), panel.source and f"({panel.source})"]
        return "\n".join(line for line in lines if line)


@dataclass(repr=False)
class Panel(View):
    """A title, some parts, and a line that says where the figures come from."""

    title: str
    parts: Sequence[Part]
    source: str

    def panel(self) -> "Panel":
        return self


def measured_panel(title: str, *parts: Part) -> Panel:
    """A panel of figures from the GPU in use."""
    return Panel(title, parts, source_label(True))
