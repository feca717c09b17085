"""written.csv: a row for each written answer, with the score and the comment that a person gives it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from willitfit.errors import WillItFitError
from willitfit.write_whole import write_whole

from ..outputs import keep
from ..tables import Table, csv_text, guarded, one_line
from ..text import plain
from .marks import Entries, Entry, as_comment

NAME = "written.csv"
COLUMNS = ["student", "question", "answer", "score", "comment"]
_SAVED_AGAIN = re.compile(r"written ?(\(\d+\)|-\d+)\.csv")  # what browsers call a second download
_ANSWER_CHARACTERS = 4000  # the marking page has the rest


@dataclass
class Given:
    """What written.csv, and the copies that a browser saved beside it, hold."""

    entries: Entries = field(default_factory=dict)
    separator: str = ","
    copies: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Answer:
    id: str
    student: str
    question: str
    text: str
    pictures: list[str]
    score: float | None
    comment: str

    def cells(self, decimal: str = ".") -> list[str]:
        score = "" if self.score is None else f"{self.score:.10g}".replace(".", decimal)
        text = "\n".join(map(one_line, self.text[:_ANSWER_CHARACTERS].splitlines()))
        return [guarded(one_line(self.student)), self.question, guarded(text), score, guarded(self.comment)]


def _score(text: str, most: float, place: str) -> float:
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)", text):
        raise WillItFitError(
            f"{place}: the score {text!r} is not a number. If Excel made it a date, type it again"
        )
    if not 0 <= (score := float(text.replace(",", "."))) <= most:
        raise WillItFitError(f"{place}: the score {text} is out of range: give 0 to {most:g}")
    return score


def _entries(table: Table, points: dict[str, float], find: Callable[[str], str | None]) -> Entries:
    entries: Entries = {}
    questions = {plain(name): name for name in points}
    if not any({"question", "score"} <= set(map(plain, row.cells)) for row in table.rows):
        raise WillItFitError(f"{table.path} needs the header {','.join(COLUMNS)}")
    for place, row in table.records("student", ("question", "score", "comment")):
        marked = "score" in row or "comment" in row
        try:
            if not (student := find(row["student"])):
                raise WillItFitError(f"no student is called {row['student']!r}; grades.csv lists the names")
            if not (name := questions.get(plain(row.get("question", "")))):
                raise WillItFitError(f"the question must be one of {', '.join(points)}")
        except WillItFitError as error:
            if marked:
                raise WillItFitError(f"{place}: {error}") from None
            continue
        place += f" ({row['student']}, {name})"
        score = _score(row["score"], points[name], place) if "score" in row else None
        entry = Entry(score, as_comment(row.get("comment")))
        if entries.setdefault(student, {}).setdefault(name, entry) != entry:
            raise WillItFitError(f"{place}: an earlier row is for the same answer, and differs: keep one")
    return entries


def read(out: Path, points: dict[str, float], find: Callable[[str], str | None]) -> Given:
    """`find` gives the record id for a name. Where a copy differs from written.csv, the copy is the newer."""
    given, origins = Given(), {}
    given.copies = sorted(path for path in out.glob("written*.csv") if _SAVED_AGAIN.fullmatch(path.name))
    main: Entries = {}
    for path in [out / NAME, *given.copies]:
        if not path.exists() or not path.stat().st_size:
            continue
        table = Table(path)
        given.separator = ";" if table.separator == ";" else ","
        if not table.encoding.startswith("utf"):
            given.warnings.append(
                f"{path} was read as {table.encoding}. If its comments look wrong, save it as CSV UTF-8."
            )
        for student, entries in _entries(table, points, find).items():
            for name, entry in entries.items():
                if path.name == NAME:
                    main.setdefault(student, {})[name] = entry
                elif entry in (Entry(), main.get(student, {}).get(name)):
                    continue
                elif origins.setdefault((student, name), (path, entry))[1] != entry:
                    raise WillItFitError(
                        f"{origins[student, name][0]} and {path} mark {student}, {name} differently: "
                        "empty that row's score and comment in one of them"
                    )
                given.entries.setdefault(student, {})[name] = entry
    return given


def write(out: Path, answers: list[Answer], given: Given) -> None:
    """Write it as the instructor's spreadsheet last did: with semicolons go decimal commas."""
    decimal = "," if given.separator == ";" else "."
    text = csv_text([COLUMNS, *(answer.cells(decimal) for answer in answers)], given.separator)
    if given.copies and (out / NAME).exists():
        keep(out, out / NAME)
    write_whole(out / NAME, text if text.isascii() else f"\ufeff{text}")  # or Excel would not read UTF-8
    for copy in given.copies:
        keep(out, copy)
