"""Tables, with sizes written out and numbers aligned."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from ..errors import WillItFitError
from ..units import format_bytes
from .markup import render
from .panel import Panel, source_label
from .style import COLORS

_TABLE = """
<div class="wif-scroll" tabindex="0"><table>
  <thead><tr>
    {% for cell, numeric in head %}<th{% if numeric %} class=wif-number{% endif %}>{{ cell }}</th>{% endfor %}
  </tr></thead>
  <tbody>
    {% for row in body %}<tr>
      {% for cell, numeric in row %}<td{% if numeric %} class=wif-number{% endif %}>
        {% if cell in colors %}<span class="wif-key" style="background:{{ colors[cell] }}"></span>{% endif %}
        {{ cell }}
      </td>{% endfor %}
    </tr>{% endfor %}
  </tbody>
</table></div>
"""


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _cell(column: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not _is_number(value):
        return "" if value is None else str(value)
    if column.endswith("_bytes"):
        return format_bytes(value)
    if isinstance(value, Integral):
        return f"{int(value):,}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


@dataclass
class Table:
    """Rows with named columns. A column named `*_bytes` holds sizes."""

    rows: list[Mapping[str, Any]]

    def _columns(self) -> list[tuple[list[str], bool]]:
        """Each column's header and cells, and whether it holds numbers."""
        return [
            (
                [
                    name.removesuffix("_bytes").replace("_", " "),
                    *(_cell(name, row.get(name)) for row in self.rows),
                ],
                any(_is_number(row.get(name)) for row in self.rows),
            )
            for name in dict.fromkeys(name for row in self.rows for name in row)
        ]

    def text(self) -> str:
        columns = [
            [(str.rjust if numeric else str.ljust)(cell, max(map(len, cells))) for cell in cells]
            for cells, numeric in self._columns()
        ]
        return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))

    def html(self) -> str:
        columns = [[(cell, numeric) for cell in cells] for cells, numeric in self._columns()]
        if not columns:
            return ""
        head, *body = zip(*columns, strict=True)
        return render(_TABLE, head=head, body=body, colors=COLORS)


def table(
    rows: Iterable[Mapping[str, Any]] | Mapping[str, float], *, title: str = "", measured: bool | str = True
) -> Panel:
    """Tabulate a list of dicts, whose `*_bytes` keys are sizes, or one dict of name to bytes."""
    if isinstance(rows, Mapping):
        rows = [{"what": name, "size_bytes": size_bytes} for name, size_bytes in rows.items()]
    rows = list(rows)
    if not all(isinstance(row, Mapping) for row in rows):
        raise WillItFitError("table() takes a list of dicts, one for each row, or one dict of name to bytes")
    # Anything else becomes text now, so that the table keeps no tensor alive.
    plain = [
        {
            str(name): cell if cell is None or isinstance(cell, Real) else str(cell)
            for name, cell in row.items()
        }
        for row in rows
    ]
    return Panel(title, [Table(list(plain))], source_label(measured))
