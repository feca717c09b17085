"""Write a small class of submissions to a lab. Run this module with the arguments LAB FOLDER."""

import json
import sys
from pathlib import Path
from typing import Any

from ..course import Master, grading_of, load_master
from .trial_answers import load_answers, reference


def filled_in(master: Master, answers: dict[str, str]) -> dict[str, Any]:
    """The lab's hand-out, with these texts in the cells that have these grade ids."""
    path = master.path.parents[2] / "exercises" / master.name / master.path.name
    notebook = json.loads(path.read_text(encoding="utf-8"))
    for cell in notebook["cells"]:
        cell["source"] = answers.get(grading_of(cell).get("grade_id", ""), cell["source"])
    return notebook


def solved(master: Master) -> dict[str, str]:
    written = {grading_of(cell)["grade_id"]: "A sample written answer." for cell in master.written}
    return {question.name: reference(question).source for question in master.questions} | written


def sample_class(master: Master) -> dict[str, dict[str, str]]:
    wrong = [answer for answer in load_answers(master) if not answer.right]
    memorised = [answer for answer in wrong if "memorised" in answer.description]
    mistakes = {answer.question: answer.source for answer in reversed(wrong) if answer not in memorised}
    students = {
        "full-marks": solved(master),
        "partly-right": solved(master)
        | {q.name: mistakes[q.name] for q in master.questions[1::2] if q.name in mistakes},
        "blank": {},
    }
    if memorised:
        students["memorised"] = solved(master) | {memorised[0].question: memorised[0].source}
    return students


def write_class(master: Master, students: dict[str, dict[str, str]], folder: Path) -> None:
    for student, answers in students.items():
        (home := folder / student / master.name).mkdir(parents=True, exist_ok=True)  # as nbgrader has it
        text = json.dumps(filled_in(master, answers), indent=1)
        (home / master.path.name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    lab = load_master(Path.cwd(), sys.argv[1])
    write_class(lab, sample_class(lab), Path(sys.argv[2]))
