"""A course with one tiny lab, notebooks to hand in for it, and one warm parent for all tests."""

import copy
import csv
import io
import json
import shutil
import zipfile
from pathlib import Path

import pytest

from willitfit import MiB
from willitfit.cli import main
from willitfit_grader import grade as grading
from willitfit_grader.authoring.release import release
from willitfit_grader.authoring.sample_class import filled_in, solved
from willitfit_grader.course import grading_of, load_master
from willitfit_grader.examine import Examiner, imported_modules
from willitfit_grader.extract.answers import Merger
from willitfit_grader.intake.notebooks import parse
from willitfit_grader.sandbox.launcher import Launcher
from willitfit_grader.sandbox.session import Limits

LIMITS = Limits(seconds=1.5, ram_bytes=900 * MiB, disk_bytes=20 * MiB, output_bytes=8 * MiB, processes=8)


class Notebook(dict):
    """A student's copy of the lab. Each edit returns the notebook, so edits chain."""

    def cell(self, grade_id):
        return next(cell for cell in self["cells"] if grading_of(cell).get("grade_id") == grade_id)

    def text(self, grade_id):
        return "".join(self.cell(grade_id)["source"])

    def put(self, **sources):
        for grade_id, source in sources.items():
            self.cell(grade_id)["source"] = source
        return self

    def add(self, source, after=None, kind="code"):
        index = self["cells"].index(self.cell(after)) + 1 if after else len(self["cells"])
        self["cells"].insert(index, {"cell_type": kind, "metadata": {}, "source": source})
        return self

    def drop(self, *grade_ids):
        for grade_id in grade_ids:
            self["cells"].remove(self.cell(grade_id))
        return self

    def wipe(self, *keys):
        for cell in self["cells"]:
            cell.update({key: {"metadata": {}, "id": ""}[key] for key in keys})
        return self

    @property
    def data(self):
        return json.dumps(self).encode()


@pytest.fixture(scope="session")
def course(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grader") / "course"
    shutil.copytree(Path(__file__).with_name("course"), folder)
    release(folder, "tiny", folder / "dist")
    return folder


@pytest.fixture(scope="session")
def master(course):
    return load_master(course, "tiny")


@pytest.fixture(scope="session")
def blank(master):
    handout = filled_in(master, {})
    return lambda: Notebook(copy.deepcopy(handout))


@pytest.fixture(scope="session")
def done(master, blank):
    return lambda **sources: blank().put(**solved(master) | sources)


@pytest.fixture(scope="session")
def merger(master, blank):
    return Merger(master, blank()["cells"])


@pytest.fixture(scope="session")
def launcher(master, course):
    with Launcher("auto", LIMITS, imported_modules(master), master.path, [course]) as launcher:
        yield launcher


@pytest.fixture(scope="session")
def examine(master, merger, launcher):
    """Run a notebook, and return its verdicts and all notes as one text."""
    examiner = Examiner(master, launcher)

    def run(notebook):
        work = merger.merge(parse(notebook.data)[0])
        verdicts, notes = examiner.examine(work)
        return verdicts, "; ".join(work.notes + notes)

    return run


@pytest.fixture(scope="session")
def zipped():
    def pack(files):
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return packed.getvalue()

    return pack


@pytest.fixture
def write(tmp_path):
    """Write files under the test's folder `in`, and return that folder."""

    def files(contents):
        for name, data in contents.items():
            (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return tmp_path / "in"

    return files


@pytest.fixture
def grade(course, launcher, tmp_path, monkeypatch):
    """`willitfit grade tiny` into the test's folder `out`, on the shared warm parent. Returns the rows."""

    class Borrowed(Launcher):
        def __init__(self, sandbox, limits, *_):
            Launcher.ready(launcher)
            vars(self).update(vars(launcher), limits=limits)

        def stop(self):
            pass

        def __exit__(self, *_):
            pass

    monkeypatch.setattr(grading, "Launcher", Borrowed)

    def run(source, *flags, course=course):
        out = tmp_path / "out"
        if main(["grade", "tiny", *map(str, [source, "--out", out, "--course", course, *flags])]):
            return None
        with open(out / "grades.csv", encoding="utf-8", newline="") as table:
            return {row["student"]: row for row in csv.DictReader(table)}

    return run
