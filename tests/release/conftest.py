"""Each folder here is named after a released commit, and holds what that commit made. Never edit one.

`stored.zip` has a course from `willitfit new`, three uploads and their graded folder with manual marks,
a solved hand-out of `how-deep`, and the script of `run-report.json`. All figures are from a virtual T4.
"""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path):
    with zipfile.ZipFile(release / "stored.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path


@pytest.fixture
def command(stored):
    def run(*words):
        words = [sys.executable, "-m", "willitfit", *map(str, words)]
        done = subprocess.run(words, cwd=stored, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
