"""Reads a description of a card: an entry of `cards.toml`, or a file of the user's."""

import difflib
import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import WillItFitError
from ..units import parse_bytes

SUFFIXES = (".toml", ".json")
_MAX_FILE_BYTES = 2**20
_REQUIRED = ("name", "compute_capability", "sm_count", "memory")
_FOR_READERS = ("source", "notes")


def read_table(path: Path) -> dict[str, Any]:
    """The file's fields. They may stand under one heading, as an entry copied from `cards.toml` does."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise WillItFitError(f"it cannot be read: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise WillItFitError("it is larger than 1 MiB, and a card takes a few lines")
    is_json = path.suffix.lower() == ".json"
    try:
        table = json.loads(data) if is_json else tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise WillItFitError(f"it is not {'JSON' if is_json else 'TOML in UTF-8'}: {error}") from None
    if not isinstance(table, dict):
        raise WillItFitError(f"it must give the fields {', '.join(_REQUIRED)}")
    if table and all(isinstance(value, dict) for value in table.values()):
        if len(table) > 1:
            raise WillItFitError(f"it describes {len(table)} cards: keep one in each file")
        (table,) = table.values()
    fields = {re.sub(r"[ -]", "_", key.strip().lower()): value for key, value in table.items()}
    if len(fields) < len(table):
        raise WillItFitError("it gives one field twice, in two spellings")
    return {key: value for key, value in fields.items() if value is not None}


def card_fields(table: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Card` that a table gives."""
    known = [*_FIELDS, *_FOR_READERS, "like"]
    for key in table:
        if key not in known:
            near = difflib.get_close_matches(key, known, 1, 0.5)
            hint = f"Did you mean {near[0]}? " if near else ""
            raise WillItFitError(f"it has the unknown field {key!r}. {hint}The fields are {', '.join(known)}")
    if missing := [key for key in _REQUIRED if key not in table]:
        raise WillItFitError(
            f'it lacks {", ".join(missing)}: add them, or take them from a known card with like = "rtx4090"'
        )
    fields = {}
    for key in filter(table.__contains__, _FIELDS):
        argument, read = _FIELDS[key]
        try:
            fields[argument] = read(table[key])
        except WillItFitError as error:
            raise WillItFitError(f"its {key} is wrong: {error}") from None
    fields["major"], fields["minor"] = fields.pop("capability")
    return fields


def _name(value: object) -> str:
    name = " ".join(value.split()) if isinstance(value, str) else ""
    if not (name and name.isprintable() and len(name.encode()) < 64):
        raise WillItFitError("give printable text, of at most 63 bytes")
    return name


def _capability(value: object) -> tuple[int, int]:
    text = ".".join(map(str, value)) if isinstance(value, list) else str(value)
    found = re.fullmatch(r"(\d\d?)\.(\d)", text.strip())
    if not found:
        raise WillItFitError(f'{value!r} is not a version such as "8.6"')
    return int(found[1]), int(found[2])


def _number_up_to(most: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        found = re.fullmatch(r"([0-9]{1,9})(\.0)?", str(value).strip())
        if not (found and 0 < int(found[1]) <= most):
            raise WillItFitError(f"{value!r} is not a whole number from 1 to {most}")
        return int(found[1])

    return read


def _size(value: Any) -> int:
    """No size of a card is below 64 KiB, so a smaller number is one whose unit was left out."""
    size_bytes = parse_bytes(value)
    if size_bytes < 2**16:
        raise WillItFitError(f'{value!r} reads as {size_bytes} bytes: give the unit, as in "24 GiB"')
    return size_bytes


def _cache_size(value: Any) -> int:
    if (size_bytes := _size(value)) > 2**30:
        raise WillItFitError(f"{value!r} is more than 1 GiB")
    return size_bytes


_FIELDS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "name": ("name", _name),
    "compute_capability": ("capability", _capability),
    "sm_count": ("sm_count", _number_up_to(1024)),
    "memory": ("total_bytes", _size),
    "context": ("context_bytes", _size),
    "l2_cache": ("l2_bytes", _cache_size),
    "sm_clock_mhz": ("sm_clock_mhz", _number_up_to(50_000)),
    "memory_clock_mhz": ("memory_clock_mhz", _number_up_to(50_000)),
}
