"""A folder graded by release 194cd2e opens whole, also for students whose upload is not given again."""

import csv
import zipfile
from pathlib import Path

from nbgrader.apps.api import NbGraderAPI
from nbgrader.coursedir import CourseDirectory

from willitfit.cli import main

STORED = Path(__file__).parents[1] / "release" / "194cd2e" / "stored.zip"


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return {row["student"]: row for row in csv.DictReader(file)}


def test_answers_and_marks_survive_without_the_uploads(quick_grade, put, tmp_path):
    zipfile.ZipFile(STORED).extractall(tmp_path)
    out = tmp_path / "graded"
    before = table(out / "grades.csv")
    assert main(["term", str(out), "--out", str(tmp_path / "term.csv")]) == 0
    assert table(tmp_path / "term.csv")["right"]["total"] == "2.75"

    rows = quick_grade(put("d.zip", {"new/x.ipynb": b""}), lab="my-lab", course=tmp_path / "course", out=out)
    assert rows.pop("new")["status"] == "needs_review"
    assert {name: row["score"] for name, row in rows.items()} == {
        name: row["score"] for name, row in before.items()
    }
    assert all("earlier version of the grader" in row["notes"] for row in rows.values() if row["score"])
    marked = table(out / "written.csv")["right"]
    assert (marked["score"], marked["comment"]) == ("0.75", "Say what the graph keeps.") and marked["answer"]
    assert "def predict" in (out / "feedback/wrong/my-lab/my-lab.html").read_text()

    formgrader = NbGraderAPI(CourseDirectory(root=str(out), course_id="willitfit"))
    listed = {one["student"]: one for one in formgrader.get_notebook_submissions("my-lab", "my-lab")}
    assert listed["right"]["score"] == 2.75 and listed["new"]["flagged"] and not listed["right"]["flagged"]
