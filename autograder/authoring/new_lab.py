"""Starts a new lab from a small one that already passes `verify`."""

import re
from pathlib import Path

from willitfit.errors import WillItFitError

from . import release

_TEMPLATES = Path(__file__).parents[1] / "templates" / "lab"


def new_lab(course: Path, name: str) -> Path:
    """Write `solutions/<name>/` and the hand-out. Returns the text to edit."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,49}", name) or name == "answers":
        raise WillItFitError(f"{name!r} cannot name a lab: use up to 50 small letters, digits, - and _")
    if not course.is_dir():
        raise WillItFitError(f"there is no folder {course}")
    folder = course / "solutions" / name
    for taken in (folder, release.handout_path(course, name)):
        if taken.exists():
            raise WillItFitError(f"{taken} exists already: choose another name")
    folder.mkdir(parents=True)
    for template, target in (("lab.py.txt", f"{name}.py"), ("answers.py.txt", "answers.py")):
        text = (_TEMPLATES / template).read_text(encoding="utf-8")
        (folder / target).write_text(text.replace("LAB_NAME", name), encoding="utf-8")
    release.generate(course, name)
    return folder / f"{name}.py"
