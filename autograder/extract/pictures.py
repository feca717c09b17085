"""Pictures in a written answer: Jupyter attaches them to the cell, and Colab puts them in its text."""

import re
from urllib.parse import unquote

from willitfit.units import MiB

from ..intake.notebooks import StudentCell

_MOST_PICTURE_BYTES = 8 * MiB  # for one answer
_PICTURE = re.compile(
    r"!\[[^\]\n]{0,200}\]\(\s*((?:attachment|data):[^)]*)\)"
    r"|<img\b[^<>]{0,200}?src=[\"']((?:attachment|data):[^\"']*)[\"'][^<>]{0,200}>"
)
_SAFE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")  # SVG can hold a script


def with_pictures(text: str, cells: list[StudentCell]) -> tuple[str, list[str]]:
    """The text, with a mark in place of each picture, and the pictures as data: addresses."""
    pictures: list[str] = []
    # Jupyter calls every pasted picture image.png, so the answer's own cells are asked last, and win.
    ordered = sorted((cell for cell in cells if cell.attachments), key=lambda cell: cell.source in text)
    attached = {f"attachment:{name}": address for cell in ordered for name, address in cell.attachments}

    def take(match: re.Match[str]) -> str:
        address = (match[1] or match[2]).strip()
        address = attached.get(address) or attached.get(unquote(address), address)
        if not _SAFE.fullmatch(address) or sum(map(len, [*pictures, address])) > _MOST_PICTURE_BYTES:
            return "[a picture that is too large or of another kind: open the upload to see it]"
        pictures.append(address)
        return f"[picture {len(pictures)}]"

    return _PICTURE.sub(take, text), pictures
