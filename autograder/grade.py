"""Grade a class. A submission passes through these modules, in order:

1. intake/       whose file is it, and which notebook counts
2. merge         the answers in it, and the code that they need (with `statements`)
3. execute       the master's tests on those answers (in `sandbox/`)
4. gradebook     nbgrader's notebook and database (and `records`, for resuming)
5. standings     status and score, after manual marks and `lateness`
6. feedback      the student's page and the class report
7. export        grades.csv and the instructor's sheet (with `sheets/` and `roster`)

`batch` drives the first four for many students at once.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from willitfit.errors import WillItFitError

from .batch import Batch
from .course import Master
from .examine import imported_modules
from .intake.notebooks import Refused, Search
from .intake.uploads import Identity, Upload, read_uploads, single_upload
from .records import Records
from .results.lateness import Policy, read_extensions
from .roster import Roster
from .sandbox.launcher import Launcher
from .sandbox.session import Limits
from .sheets.layout import Sheet
from .sheets.matching import match, read_matches

if TYPE_CHECKING:
    from .results.publish import Summary


@dataclass
class Options:
    """The command's flags. Those about lateness stay as the last run had them if they are None."""

    sheet: Path | None = None
    column: str | None = None
    sheet_points: float | None = None
    matches: Path | None = None
    due: str | None = None
    timezone: str | None = None
    late_penalty: str | None = None
    extensions: Path | None = None
    students: list[str] = field(default_factory=list)  # grade these again, and nobody else
    jobs: int | None = None
    sandbox: str = "auto"
    limits: Limits = field(default_factory=Limits)


def grade(master: Master, source: Path, out: Path, options: Options) -> "Summary":
    if out.resolve() == source.resolve():
        raise WillItFitError("--out is the folder of submissions, which is never changed: name another")
    sheet = Sheet(options.sheet, master.name, options.column, options.sheet_points) if options.sheet else None
    uploads, records = _uploads(source, out), Records(out)
    private = [master.path.parents[2], master.path.parents[1], source, out, *filter(None, [options.sheet])]
    launcher = Launcher(options.sandbox, options.limits, imported_modules(master), master.path, private)
    with records.locked(), launcher:
        settings = _settings(master, records.settings(), options, out / "unmatched.csv")
        policy = Policy(**settings["lateness"])
        policy.check()
        for time in filter(None, (attempt.time for upload in uploads for attempt in upload.attempts)):
            policy.check_comparable(time)
        known = {record.who.student: record.who for record in records}
        if _is_one_notebook(source) and options.students:
            roster = Roster(list(known.values()), sheet, settings["matches"], {})
            uploads[0].who, uploads[0].replacement = _owner(options.students, roster, known), source
        known |= {upload.who.student: upload.who for upload in uploads}
        roster = Roster(list(known.values()), sheet, settings["matches"], policy.extensions)
        chosen = _chosen(uploads, roster, options.students)
        records.save_settings(settings)

        with ThreadPoolExecutor(1) as starter, ExitStack() as leaving:
            leaving.callback(launcher.stop)
            batch = Batch(master, records, launcher, starter, forced=bool(options.students))
            if any(records.of(upload.who.student) is None for upload in chosen):
                batch.examiner()  # torch and the lab's own solutions load while nbgrader does
            from .results.gradebook import opened
            from .results.publish import publish

            with opened(out, master) as book:
                batch.grade_all(chosen, book, options.jobs)
                return publish(master, batch.lab_digest, records, book, policy, roster)


def _is_one_notebook(source: Path) -> bool:
    if source.is_dir():
        return False
    with source.open("rb") as stream:
        return stream.read(2) != b"PK" and source.suffix.lower() != ".zip"


def _uploads(source: Path, out: Path) -> list[Upload]:
    if not source.is_file() and not source.is_dir():
        raise WillItFitError(f"there is no folder or file {source}")
    if not _is_one_notebook(source):
        return read_uploads(source, out)
    upload = single_upload(source)
    try:
        problems = [found.problem for found in Search().through(upload.attempts[0].files)]
    except Refused as refusal:
        raise WillItFitError(str(refusal)) from None
    if problems != [""]:
        raise WillItFitError(
            f"{source} {problems[0] if problems else 'is not a notebook, a zip or a folder'}"
        )
    return [upload]


def _owner(students: list[str], roster: Roster, known: dict[str, Identity]) -> Identity:
    if len(students) > 1:
        raise WillItFitError("one notebook belongs to one --student")
    if student := roster.find(students[0]):
        return known[student]
    new = Identity(students[0], name=students[0], ids=students)
    person = match(roster.sheet, [new], {}).people.get(new.student) if roster.sheet else None
    if known and not person:  # a misspelt name would split one student in two
        raise WillItFitError(
            f"--student {new.student!r} is not in grades.csv: use a name from there, or for a student "
            "with no upload, an id from the --sheet"
        )
    return next((known[name] for name, other in roster.matching.people.items() if other is person), new)


def _chosen(uploads: list[Upload], roster: Roster, aliases: list[str]) -> list[Upload]:
    by_student = {upload.who.student: upload for upload in uploads}
    for alias in aliases:
        if roster.find(alias) not in by_student:
            raise WillItFitError(f"--student {alias!r} is not in this download; grades.csv lists the names")
    return [by_student[str(student)] for student in dict.fromkeys(map(roster.find, aliases))] or uploads


def _settings(master: Master, earlier: dict[str, Any], options: Options, unmatched: Path) -> dict[str, Any]:
    if earlier.get("lab", master.name) != master.name:
        raise WillItFitError(
            f"this --out holds the grades of {earlier['lab']}: give each lab a folder of its own"
        )
    lateness = {} if options.due == "none" else earlier.get("lateness", {})
    for name in ("due", "timezone", "late_penalty"):
        if (value := getattr(options, name)) not in (None, "none"):
            lateness[name] = value
    if options.extensions:
        lateness["extensions"] = read_extensions(options.extensions)
    matches = earlier.get("matches", {})
    for path in filter(None, [unmatched if unmatched.exists() else None, options.matches]):
        matches |= read_matches(path)
    return {"lab": master.name, "lateness": lateness, "matches": matches}
