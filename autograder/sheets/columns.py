"""Which of a sheet's columns hold grades, and which of those is this lab's."""

import re
from collections.abc import Callable, Sequence

from ..text import plain

_GRADE_COLUMNS = [
    # Blackboard, Brightspace, Canvas, and any other
    r"(?P<title>.*?)\s*\[[^\]]*?:\s*(?:up to )?(?P<points>[\d.,]+)\s*(?P<kind>[^\]]*)\]\s*\|\s*\d+",
    r"(?P<title>.*) Points Grade(?:\s*<.*?MaxPoints:\s*(?P<points>[\d.,]*\d).*)?",
    r"(?P<title>.*) \(\d+\)",
    r"(?P<title>(?P<generic>grade|score|mark|points|total score))",
]
_ANOTHER_KIND = re.compile(
    r"\b(pre ?lab|post ?lab|quiz|exam|test|survey|reading|peer|review|bonus|resubmission|attendance|report)"
)


def key(header: str) -> str:
    """A column's name as it is compared: without spaces or punctuation."""
    return re.sub(r"[\W_]", "", plain(header))


def grade_column(header: str) -> re.Match[str] | None:
    matches = (re.fullmatch(pattern, " ".join(header.split()), re.I) for pattern in _GRADE_COLUMNS)
    return next(filter(None, matches), None)


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", plain(text)))


def _pattern(lab: str) -> str:
    return rf"\b{_words(lab).replace(' ', ' ?')}\b"


def for_lab(
    header: Sequence[str], lab: str, labs: Sequence[str], has_grades: Callable[[int], bool]
) -> tuple[list[int], str]:
    """The columns that may be this lab's, and why a guess is not safe, if it is one and is not.

    A title that is the lab's name is sure, and so is a lone `Grade`. Any other choice is a guess.
    """
    found = {index: match for index, cell in enumerate(header) if (match := grade_column(cell))}
    titles = {index: _words(match["title"]) for index, match in found.items()}
    numbered = rf"((lab|assignment|homework|hw|exercise|week) ?)?(\d+ )?{_pattern(lab)}( lab)?"
    exact = [index for index, cell in enumerate(header) if key(cell) == key(lab)]
    exact += [index for index, title in titles.items() if re.fullmatch(numbered, title)]
    others = [other for other in labs if not re.search(_pattern(other), _words(lab))]

    def names_another(index: int) -> str:
        return next((name for name in others if re.search(_pattern(name), titles.get(index, ""))), "")

    if exact := [index for index in dict.fromkeys(exact) if not names_another(index)]:
        return exact, ""
    naming = [i for i, title in titles.items() if re.search(_pattern(lab), title) and not names_another(i)]
    if len(guesses := naming or list(titles)) != 1:
        return guesses, ""
    index = guesses[0]
    if other := names_another(index):
        return guesses, f"names the lab {other}"
    if has_grades(index) and not found[index].groupdict().get("generic"):
        return guesses, "has grades already"
    if _ANOTHER_KIND.search(re.sub(_pattern(lab), "", titles[index])):
        return guesses, "may be for other work"
    return guesses, ""
