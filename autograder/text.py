"""Text from outside: how its bytes are read, and how it is compared."""

import unicodedata

import charset_normalizer

# What Excel and editors save in. Among all that the library knows, a short Western file reads as Chinese.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252", "cp1251", "latin_1"]


def decoded(data: bytes) -> tuple[str, str]:
    """The text, without a byte order mark, and its encoding."""
    best = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False
    ).best()
    if best is None:
        raise ValueError("is not text")
    return str(best), best.encoding


def plain(text: str) -> str:
    """Text as it is compared: without case, stray spaces, or a choice of Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("’", "'").casefold().split())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def some(texts: list[str], named: int = 4) -> str:
    """The first few, and how many more there are."""
    more = f" and {len(texts) - named} more" if len(texts) > named else ""
    return ", ".join(texts[:named]) + more
