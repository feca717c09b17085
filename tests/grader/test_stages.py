"""The grader runs one way. import-linter holds its imports to that, and this its data."""

import subprocess
import sys


def test_only_the_kernels_pay_for_importing_torch():
    code = "import sys, willitfit_grader.grade, willitfit_grader.results.publish\n"
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_publishing_changes_no_record(quick_grade, put, right, tmp_path, monkeypatch):
    from willitfit_grader.batch import Batch

    def records():
        return {path: path.read_bytes() for path in (tmp_path / "out/records").iterdir()}

    after_batch, run = [], Batch.run
    monkeypatch.setattr(Batch, "run", lambda *arguments: (run(*arguments), after_batch.append(records())))
    sheet = "Identifier,Full name,Grade,Last modified (submission)\nParticipant 7,Ada,,2026-03-03 09:00\n"
    download = put("d.zip", {"Ada_7_assignsubmission_file/x.ipynb": right})
    rows = quick_grade(download, "--sheet", put("s.csv", sheet), "--due", "2026-03-02", "--late-penalty", 1)
    assert rows["Ada_7"]["score"] == "6" and after_batch == [records()]
