"""Finds a written answer, also where the student typed it outside its cell."""

import re
from collections.abc import Iterator

from ..course import Cell, grading_of, source_of
from ..intake.notebooks import StudentCell


def written_answer(
    place: int, handout: list[Cell], cells: list[StudentCell], places: dict[int, int], notes: list[str]
) -> str:
    """The answer that belongs in the hand-out's cell `place`. Empty only if no text could be it.

    It is that cell and the text cells added next to it. Failing those, it is whatever was added to the
    question or after it; and failing that, any prose that was added anywhere.
    """
    name = grading_of(handout[place])["grade_id"]
    own, near, far = {}, {}, {}
    last_place = -1
    for cell in cells:
        here = places.get(cell.number)
        last_place = last_place if here is None else here
        if here == place or (here is None and cell.kind != "code" and last_place in (place - 1, place)):
            own[cell.number] = cell.source if cell.source.split() != source_of(handout[place]).split() else ""
        elif here is None or not grading_of(handout[here]).get("solution"):
            original = "" if here is None else source_of(handout[here])
            if last_place >= place - 1:
                near[cell.number] = "\n".join(_added(cell, original))
            elif cell.kind != "code" and " ".join(original.split()) in " ".join(cell.source.split()):
                far[cell.number] = "\n".join(_added(cell, original))
    for texts in (own, near, far):
        if found := {number: text for number, text in texts.items() if text.strip()}:
            how = "taken from" if texts is own else "may be the text in"
            notes += [f"{name}: written answer {how} cell {n}" for n in found if places.get(n) != place]
            return "\n\n".join(dict.fromkeys(found.values()))
    return ""


def _added(cell: StudentCell, original: str) -> Iterator[str]:
    """The lines that the hand-out does not have. Of code, those that may hold a sentence."""
    known = " ".join(original.split())
    for line in cell.source.splitlines():
        is_prose = cell.kind != "code" or re.search(r"#|\w+,? \w+,? \w+,? \w+|[^\x00-\x7f]{4}", line)
        if is_prose and " ".join(line.split()) not in known:
            yield line
