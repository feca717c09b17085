"""A Gradescope autograder: `write_zip` packs it, and `main` is what runs in Gradescope's container."""

import contextlib
import importlib.metadata
import io
import json
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import willitfit
from willitfit.errors import WillItFitError

from .course import Master, load_master
from .grade import Options, grade
from .records import Record, Records, write_whole
from .sandbox import confinement
from .verdict import Verdict

_SCRIPTS = Path(__file__).with_name("templates") / "gradescope"
_NEEDED = ["torch", "torchvision", "numpy", "matplotlib", "nvidia-ml-py", "tqdm", "nbgrader", "jupytext"]
_NEEDED += ["ipython", "psutil", "pyyaml"]
_PINNED = ("torch", "torchvision", "nbgrader")  # the rest change no figure, and may need a newer Python


def _requirements() -> str:
    """The versions installed here, so that Gradescope's figures are this machine's."""
    pins = {}
    for name in _PINNED:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            pins[name] = "==" + importlib.metadata.version(name).partition("+")[0]
    return "".join(f"{name}{pins.get(name, '')}\n" for name in _NEEDED)


def write_zip(master: Master, target: Path, visibility: str) -> None:
    settings = {"format": 1, "lab": master.name, "visibility": visibility}
    files = {script.name: script.read_bytes() for script in _SCRIPTS.iterdir()}
    files["requirements.txt"] = _requirements().encode()
    files["settings.json"] = json.dumps(settings).encode()
    files[f"course/solutions/{master.name}/{master.path.name}"] = master.path.read_bytes()
    for name, root in (
        ("willitfit", Path(willitfit.__file__).parent),
        ("willitfit_grader", Path(__file__).parent),
    ):
        for path in root.rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                files[f"packages/{name}/{path.relative_to(root).as_posix()}"] = path.read_bytes()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if content.startswith(b"#!") else 0o100644) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    write_whole(target, packed.getvalue())


def _explanation(verdict: Verdict) -> str:
    if verdict.passed:
        return "Every check passed."
    parts = [("", verdict.message), ("Likely cause: ", verdict.cause), ("Read: ", verdict.section)]
    return "\n".join(title + text for title, text in parts if text)


def _without_score(cause: str) -> dict[str, Any]:
    return {
        "output": f"Not graded: {cause}. Hand in again, or tell your instructor.",
        "output_format": "text",
    }


def results_of(master: Master, record: Record, visibility: str) -> dict[str, Any]:
    """Gradescope's results.json. What could not be graded has no score, so it shows as an error."""
    reviews = [f"{name}: {verdict.review}" for name, verdict in record.verdicts.items() if verdict.review]
    if reviews or not record.verdicts:
        return _without_score("; ".join(reviews) or record.problem or "the upload is empty")
    tests = [
        {
            "name": question.name,
            "score": question.points * record.verdicts[question.name].passed,
            "max_score": question.points,
            "output": _explanation(record.verdicts[question.name]),
            "output_format": "text",
            "visibility": visibility,
        }
        for question in master.questions
    ]
    lines = [f"Your notebook was read, and measured on a {record.device}."]
    lines += ["A person marks the written answer."] * bool(master.written)
    lines += record.notes if visibility == "visible" else []
    return {
        "output": "\n".join(lines),
        "output_format": "text",
        "stdout_visibility": "hidden",
        "tests": tests,
    }


def _sandbox(root: Path) -> str:
    try:
        return confinement.choose("auto")
    except WillItFitError:
        # The container holds nothing else of value, so an account without rights is enough.
        for private in (root / "source" / "course", root / "results"):
            private.chmod(0o700)
        return "account"


def main(root: Path) -> int:
    """Grade `root`/submission into `root`/results/results.json."""
    settings = json.loads((root / "source" / "settings.json").read_text())
    (root / "results").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        submissions, out = Path(scratch, "submissions"), Path(scratch, "out")
        try:
            master = load_master(root / "source" / "course", settings["lab"])
            shutil.copytree(root / "submission", submissions / "submission", symlinks=True)
            grade(master, submissions, out, Options(sandbox=_sandbox(root)))
            results = results_of(master, next(iter(Records(out))), settings["visibility"])
        except (WillItFitError, OSError) as error:
            print(error, file=sys.stderr)
            results = _without_score("the autograder could not run, through no fault of yours")
    write_whole(root / "results" / "results.json", json.dumps(results, indent=1))
    if "tests" not in results:  # Gradescope may discard such results, and it always shows staff the log
        print(results["output"], file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
