"""Each download works in a stand-in for Colab: Python 3.13, torch 2.11, an empty folder, the notebook alone.

`make test-colab` builds the stand-in and runs these.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

from willitfit_grader import course
from willitfit_grader.authoring import release, setup_cell

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venvs" / "torch-2.11" / "bin" / "python"
LABS = course.lab_names(ROOT)
CHAPTERS = sorted(page.stem for page in ROOT.glob("book/*.md") if "{code-cell}" in page.read_text())
IS_BARE = """
import importlib.util, sys
assert sys.version_info[:2] == (3, 13)
assert not any(importlib.util.find_spec(name) for name in ("willitfit", "nbgrader", "myst_nb"))
"""


def run_alone(notebook, tmp_path):
    """Run all cells, the set-up cell twice. Returns what they printed."""
    for folder in ("content", "home", "kernels/colab"):
        (tmp_path / folder).mkdir(parents=True)
    argv = [str(PYTHON), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (tmp_path / "kernels/colab/kernel.json").write_text(json.dumps({"argv": argv, "display_name": "colab"}))
    specs = KernelSpecManager(kernel_dirs=[str(tmp_path / "kernels")])
    setup = next(cell for cell in notebook.cells if cell.cell_type == "code")
    notebook.cells[:0] = map(nbformat.v4.new_code_cell, (IS_BARE, setup.source))
    client = NotebookClient(notebook, AsyncKernelManager(kernel_name="colab", kernel_spec_manager=specs))
    environment = {"HOME": str(tmp_path / "home"), "PATH": f"{PYTHON.parent}:{os.defpath}"}
    client.execute(cwd=tmp_path / "content", env=environment, cleanup_kc=True)
    return "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.slow
@pytest.mark.parametrize("name", LABS)
def test_a_solved_handout_gets_its_visible_score(name, tmp_path):
    master = course.load_master(ROOT, name)
    notebook = nbformat.read(release.release(ROOT, name, tmp_path / "lms"), as_version=4)
    solved = {question.answer["id"]: course.source_of(question.answer) for question in master.questions}
    for cell in notebook.cells:
        cell.source = solved.get(cell.id, cell.source)
    shown = run_alone(notebook, tmp_path)
    points = sum(question.points for question in master.questions)
    assert "torch 2.11" in shown and f"Visible score: {points:g} of {points:g}" in shown


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAPTERS)
def test_a_downloaded_chapter_runs(name, tmp_path):
    notebook = nbformat.read(ROOT / "_build" / "html" / "notebooks" / f"chapter-{name}.ipynb", as_version=4)
    assert "torch 2.11" in run_alone(notebook, tmp_path)


def test_the_setup_cell_brings_the_package_and_its_command(tmp_path):
    cell = setup_cell.setup_source("import willitfit\n")
    after = "import os\nprint(willitfit.__file__, flush=True)\nos.system('willitfit --version')\n"
    (tmp_path / "cells.py").write_text(cell + cell + after)
    environment = {"TMPDIR": str(tmp_path), "PATH": os.defpath}
    shown = subprocess.check_output(
        [sys.executable, "-S", "cells.py"], cwd=tmp_path, env=environment, text=True
    )
    [unpacked] = tmp_path.glob("willitfit-*")
    assert shown.startswith(str(unpacked)) and "\nwillitfit 0." in shown
