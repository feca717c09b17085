"""What the output folder remembers between runs: one record a student, each written in one step."""

import fcntl
import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from willitfit.errors import WillItFitError

from .intake.uploads import Identity
from .verdict import Verdict

FORMAT = 1


@dataclass
class Record:
    who: Identity
    fingerprint: str = ""  # of the notebook, the lab, the grader and the limits; empty means "try again"
    lab_digest: str = ""
    work_digest: str = ""
    time: str = ""
    late: bool = False
    device: str = ""
    problem: str = ""  # why nothing could be run
    notes: list[str] = field(default_factory=list)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    marked_before_change: bool = False
    replaces: str = ""  # the work digest of the upload that the instructor's copy stands in for

    @property
    def submitted(self) -> bool:
        return bool(self.verdicts or self.problem)


def safe_id(student: str) -> str:
    """The student's id in the gradebook, which nbgrader also uses in paths and web addresses."""
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,99}", student):
        return student
    plain = "".join(c for c in unicodedata.normalize("NFKD", student) if not unicodedata.combining(c))
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", plain).strip("-_")[:60] or "student"
    return f"{readable}-{hashlib.sha256(student.encode()).hexdigest()[:8]}"


def write_whole(path: Path, content: str | bytes) -> None:
    """Whenever the process is killed, `path` holds either the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
    os.replace(partial, path)


def _read(path: Path) -> dict[str, Any] | None:
    try:
        data = json.loads(path.read_bytes())
        version = data.pop("format")
    except (FileNotFoundError, ValueError, KeyError, AttributeError, TypeError):
        return None
    if version != FORMAT:
        raise WillItFitError(
            f"{path} has format {version} and this version reads {FORMAT}: upgrade willitfit"
        )
    return data


class Records:
    def __init__(self, out: Path) -> None:
        self.out, self._folder, self._settings = out, out / "records", out / "grading.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not self.out.exists():  # it may lie in a course that is about to be published
            write_whole(self.out / ".gitignore", "*\n")
        with open(self.out / ".lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise WillItFitError(f"another run is grading into {self.out}: wait for it to end") from None
            yield

    def settings(self) -> dict[str, Any]:
        settings = _read(self._settings)
        if settings is None and self._settings.exists():
            raise WillItFitError(f"{self._settings} is damaged: delete it, and give the due date again")
        return settings or {}

    def save_settings(self, settings: dict[str, Any]) -> None:
        write_whole(self._settings, json.dumps({"format": FORMAT, **settings}, indent=1))

    def save(self, record: Record) -> None:
        path = self._folder / f"{safe_id(record.who.student)}.json"
        write_whole(path, json.dumps({"format": FORMAT, **asdict(record)}))

    def replacement_path(self, student: str, lab: str) -> Path:
        """Where a notebook that the instructor gave in place of an upload is kept."""
        return self.out / "replacements" / safe_id(student) / f"{lab}.ipynb"

    def of(self, student: str) -> Record | None:
        return self._load(self._folder / f"{safe_id(student)}.json")

    def __iter__(self) -> Iterator[Record]:
        return filter(None, map(self._load, sorted(self._folder.glob("*.json"))))

    def _load(self, path: Path) -> Record | None:
        if (data := _read(path)) is None:
            return None
        verdicts = {name: Verdict(**verdict) for name, verdict in data["verdicts"].items()}
        data.update(who=Identity(**data["who"]), verdicts=verdicts)
        return Record(**data)
