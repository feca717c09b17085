"""Sizes: binary units, and bytes to and from text."""

import re
from fractions import Fraction
from numbers import Real

from .errors import WillItFitError

KiB = 2**10
MiB = 2**20
GiB = 2**30

_UNIT_BYTES = {"b": 1, "kib": KiB, "mib": MiB, "gib": GiB, "tib": 2**40}
_UNIT_BYTES |= {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}


def format_bytes(size_bytes: float) -> str:
    """Write a size as PyTorch's own messages do: "512 B", "38.15 MiB", "1.42 GiB"."""
    if size_bytes > 2**80:  # a whole number this large need not fit in a float
        return "more than a yobibyte"
    for unit, unit_bytes in (("GiB", GiB), ("MiB", MiB), ("KiB", KiB)):
        if abs(size_bytes) >= unit_bytes:
            return f"{size_bytes / unit_bytes:.2f} {unit}"
    return f"{size_bytes:.0f} B"


def parse_bytes(size: int | float | str) -> int:
    """Read a positive size, given in bytes or as text such as "1.5GiB" or "800 MB"."""
    size_bytes = 0
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*([kmgt]i?b|b)?\s*", size.lower())
        if match:
            size_bytes = int(Fraction(match[1]) * _UNIT_BYTES[match[2] or "b"])
    elif isinstance(size, Real) and not isinstance(size, bool) and 0 < size < float("inf"):
        size_bytes = int(size)
    if size_bytes <= 0:
        raise WillItFitError(f"{size!r} is not a size: give a positive number of bytes, or text like '2GiB'")
    return size_bytes
