"""`run(source, ...)` puts a script through `willitfit run` and gives back all that came of it."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
ENV = os.environ | {"PYTHONPATH": PATH, "OMP_NUM_THREADS": "1", "COLUMNS": "100"}


@dataclass
class Ran:
    status: int
    stdout: str
    stderr: str
    report: dict | None

    def says(self, words):
        return words in " ".join(self.stderr.split())


@pytest.fixture(scope="session")
def warm_parent():
    command = [sys.executable, Path(__file__).with_name("warm_parent.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=ENV
    ) as server:
        yield server


@pytest.fixture
def run(request, tmp_path):
    def run_script(source, *options, arguments=(), fresh=False, again=False, script="script.py"):
        """With `fresh`, in a new interpreter, as a user would; otherwise in a fork of a warm one.

        Only with `again` is a script that does not fit followed up, as that imports torch afresh.
        """
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        if not (again or {"--largest", "--what-if", "all"} & set(options)):
            options = ("--once", *options)
        command = ["run", "--gpu", "t4", "--json", "report.json", *options, script, *arguments]
        if fresh:
            command = [sys.executable, "-m", "willitfit", *command]
            done = subprocess.run(command, cwd=tmp_path, env=ENV, capture_output=True, text=True, timeout=900)
            outputs = done.returncode, done.stdout, done.stderr
        else:
            server = request.getfixturevalue("warm_parent")
            print(json.dumps([str(tmp_path), command]), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
            outputs = status, (tmp_path / "stdout").read_text(), (tmp_path / "stderr").read_text()
        print(outputs[2])  # shown if the test fails
        report = tmp_path / "report.json"
        return Ran(*outputs, json.loads(report.read_text() or "null") if report.exists() else None)

    return run_script
