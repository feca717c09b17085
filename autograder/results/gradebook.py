"""Stage 4: put the verdicts into nbgrader, as an autograded notebook and rows of its gradebook.

The output folder is an nbgrader course, so the formgrader opens on it. Only automatic scores are
written here: manual scores, extra credit and comments belong to whoever marks.
"""

import html
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import nbformat
import sqlalchemy
from alembic.script import ScriptDirectory
from nbgrader import api, dbutil, utils
from nbgrader.preprocessors import SaveCells

from willitfit.errors import WillItFitError

from ..authoring.release import handout_of
from ..course import Master, grading_of, source_of
from ..extract.answers import Work
from ..records import Record, safe_id, write_whole
from ..verdict import Verdict

COURSE_ID = "willitfit"
_CONFIG = Path(__file__).parents[1] / "templates" / "nbgrader_config.txt"
_SHOWN_CHARACTERS = 50_000
# nbgrader looks these up for every student, and without an index each look reads the whole class.
_INDEXED = {
    "grade": "notebook_id",
    "comment": "notebook_id",
    "submitted_notebook": "assignment_id",
    "submitted_assignment": "student_id",
}


@dataclass(frozen=True)
class Mark:
    """One graded cell, as the gradebook has it now."""

    score: float | None  # None until the grader or a person gives one
    manual: bool
    comment: str


def _create(path: Path) -> None:
    """Make an empty gradebook in one step, and without nbgrader's call to an `alembic` on PATH."""
    partial = path.with_name(".gradebook.partial")
    partial.unlink(missing_ok=True)
    engine = sqlalchemy.create_engine(f"sqlite:///{partial}")
    with engine.begin() as connection:
        connection.exec_driver_sql("PRAGMA synchronous = OFF")
        api.Base.metadata.create_all(connection)
        connection.exec_driver_sql("CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL)")
        head = ScriptDirectory(dbutil.ALEMBIC_DIR).get_current_head()
        connection.exec_driver_sql("INSERT INTO alembic_version VALUES (?)", (head,))
        for table, column in _INDEXED.items():
            connection.exec_driver_sql(f"CREATE INDEX by_{table}_{column} ON {table} ({column})")
    engine.dispose()
    os.replace(partial, path)


def _as_text(markdown: str) -> str:
    """The formgrader renders Markdown unfiltered, in a page that can run code as the instructor."""
    text = html.escape(markdown[:_SHOWN_CHARACTERS]).replace("[", "&#91;")
    return f"<div>{'<br>'.join(text.splitlines())}</div>"


def _outputs(verdict: Verdict) -> list[dict[str, Any]]:
    outputs: list[dict[str, Any]] = [{"output_type": "stream", "name": "stdout", "text": verdict.printed}]
    if not verdict.passed:
        lines = [line for line in (verdict.review, verdict.message, verdict.cause) if line]
        outputs.append(
            {"output_type": "error", "ename": "CheckFailed", "evalue": verdict.message, "traceback": lines}
        )
    return outputs[not verdict.printed :]


class Gradebook:
    def __init__(self, out: Path, master: Master) -> None:
        self._out, self._master, self._lab = out.resolve(), master, master.name
        self.handout = handout_of(nbformat.reads(json.dumps(master.notebook), as_version=4))
        path = self._out / "gradebook.db"
        if "?" in str(path):
            raise WillItFitError(f"nbgrader cannot keep a gradebook in {out}: choose a path without a ?")
        if not path.exists():
            _create(path)
        self._book = api.Gradebook(f"sqlite:///{path}", COURSE_ID)
        self._save_cells(f"sqlite:///{path}")
        if not (config := self._out / "nbgrader_config.py").exists():
            write_whole(config, _CONFIG.read_bytes())
        (self._out / "source" / self._lab).mkdir(parents=True, exist_ok=True)  # the formgrader lists these

    def close(self) -> None:
        self._book.close()

    def _save_cells(self, url: str) -> None:
        assignment = self._book.update_or_create_assignment(self._lab)
        points = {g["grade_id"]: g["points"] for g in map(grading_of, self.handout.cells) if g.get("grade")}
        if assignment.num_submissions:
            cells = {cell.name: cell for cell in assignment.notebooks[0].grade_cells}
            if set(cells) != set(points):
                raise WillItFitError(
                    f"{self._lab} has gained or lost a question since {self._out} was graded: use a new --out"
                )
            for name, cell in cells.items():
                cell.max_score = points[name]
        else:
            names = {"notebook": self._lab, "assignment": self._lab, "db_url": url}
            SaveCells(log=logging.getLogger(__name__)).preprocess(self.handout, {"nbgrader": names})
        self._book.db.commit()

    def _submission(self, student: str) -> Any:
        query = self._book.db.query(api.SubmittedAssignment).filter_by(student_id=safe_id(student))
        return next((found for found in query if found.assignment.name == self._lab), None)

    def _path(self, student: str) -> Path:
        return self._out / "autograded" / safe_id(student) / self._lab / f"{self._lab}.ipynb"

    def has(self, student: str) -> bool:
        return self._path(student).exists() and self._submission(student) is not None

    def save(self, record: Record, work: Work | None) -> None:
        """Write the notebook, and store the scores that nbgrader reads from it."""
        notebook = self._autograded(record, work)
        write_whole(self._path(record.who.student), json.dumps(notebook, ensure_ascii=False, indent=1))
        if not (submission := self._submission(record.who.student)):
            first, _, last = re.sub(r"[<>&\"]", "", record.who.name)[:120].rpartition(" ")
            student = safe_id(record.who.student)
            self._book.db.merge(api.Student(id=student, first_name=first or None, last_name=last or None))
            self._book.db.flush()
            with self._book.db.no_autoflush:  # nbgrader queries while its new rows are half made
                submission = self._book.add_submission(self._lab, student)
        cells = {grading_of(cell).get("grade_id"): cell for cell in notebook["cells"]}
        undecided = {f"test_{name}" for name, verdict in record.verdicts.items() if verdict.review}
        for grade in submission.notebooks[0].grades:
            unknown = record.problem or grade.name in undecided
            grade.auto_score = (
                None if unknown else utils.determine_grade(nbformat.from_dict(cells[grade.name]))[0]
            )
            grade.needs_manual_grade = grade.auto_score is None and grade.manual_score is None
        if record.problem or undecided:
            submission.notebooks[0].flagged = True
        self._book.db.commit()

    def _autograded(self, record: Record, work: Work | None) -> dict[str, Any]:
        """The hand-out, so without hidden tests, with the student's answers and the tests' results."""
        cells = [dict(cell) for cell in self.handout.cells]
        for cell in cells:
            name = grading_of(cell).get("grade_id", "")
            if name.startswith("test_") and cell["cell_type"] == "code":
                not_run = Verdict(False, f"Not run: {record.problem}")
                cell["outputs"] = _outputs(record.verdicts.get(name.removeprefix("test_"), not_run))
            elif work and name in work.answers:
                cell["source"] = work.answers[name].source[:_SHOWN_CHARACTERS] or source_of(cell)
            elif work and work.written.get(name):
                cell["source"] = _as_text(work.written[name])
            elif work and name in work.written and any(own.kind != "code" for own in work.own_cells):
                cell["source"] = "*Left blank here. The answer may be among the student's own cells, below.*"
        extra = (
            [("code", "\n".join(f"# {' '.join(note.split())}" for note in record.notes))]
            if record.notes
            else []
        )
        if work and work.own_cells:
            extra.append(("markdown", "The student's own cells:"))
            extra += [(cell.kind, cell.source) for cell in work.own_cells]
        for number, (kind, text) in enumerate(extra):
            cell = {"id": f"own-{number}", "metadata": {}, "cell_type": "markdown", "source": _as_text(text)}
            code: dict[str, Any] = {
                "cell_type": "code",
                "source": text[:_SHOWN_CHARACTERS],
                "outputs": [],
                "execution_count": None,
            }
            cells.append(cell | code if kind == "code" else cell)
        return dict(self.handout) | {"cells": cells}

    def marks(self, student: str) -> dict[str, Mark]:
        """By question or written answer; empty if the student is not in the gradebook."""
        if not (submission := self._submission(student)):
            return {}
        comments = {comment.name: comment.manual_comment for comment in submission.notebooks[0].comments}
        tested = {f"test_{question.name}": question.name for question in self._master.questions}
        marks = {}
        for grade in submission.notebooks[0].grades:
            name, manual = tested.get(grade.name, grade.name), grade.manual_score is not None
            score = grade.score if manual or grade.auto_score is not None else None
            marks[name] = Mark(score, manual, comments.get(name) or "")
        return marks

    def set_lateness(
        self,
        student: str,
        time: datetime | None,
        due: datetime | None,
        extension: timedelta | None,
        penalty: float,
    ) -> None:
        """Mirror what `lateness` decided, so that nbgrader's own pages and export agree. Times are UTC."""
        submission = self._submission(student)
        assignment, notebook = submission.assignment, submission.notebooks[0]
        assignment.duedate, submission.timestamp, submission.extension = due, time, extension
        notebook.late_submission_penalty = penalty or None
        if any(map(self._book.db.is_modified, self._book.db.dirty)):
            self._book.db.commit()


@contextmanager
def opened(out: Path, master: Master) -> Iterator[Gradebook]:
    try:
        with closing(Gradebook(out, master)) as book:
            yield book
    except sqlalchemy.exc.DatabaseError as error:
        raise WillItFitError(f"{out / 'gradebook.db'} cannot be used: {error.orig}") from None
