"""A student's code as an instructor should see it: whole, and with nothing pushed out of sight."""

import re
from collections.abc import Iterable

from .dependencies import Statement


def visible(source: str) -> str:
    """Without padding, and with each character that does not print spelt out."""
    source = re.sub(r"[^\S\n]{81,}", "    ", source.replace("\r\n", "\n"))
    source = re.sub(r"\n(?:[^\S\n]*\\?\n){3,}", "\n\n\n", source)
    return re.sub(r"[^\t\n -~]", lambda c: c[0] if c[0].isprintable() else ascii(c[0])[1:-1], source)


def listing(statements: Iterable[Statement]) -> str:
    """Each statement once, in the notebook's order, under the number of its cell."""
    parts, cell = [], None
    for statement in sorted(dict.fromkeys(statements), key=lambda each: (each.cell, each.line)):
        if statement.cell != cell:
            cell = statement.cell
            parts.append(f"\n# cell {cell}")
        parts.append(visible(statement.source))
    return "\n".join(parts).lstrip()
