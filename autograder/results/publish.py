"""Stage 7: write grades.csv, the feedback, the class report and the instructor's own sheet."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from ..course import Master
from ..records import Records, write_whole
from ..roster import Roster
from ..sheets.layout import Sheet
from .feedback import ClassReport, write_feedback
from .gradebook import Gradebook
from .lateness import Policy
from .scores import NEEDS_REVIEW, NOT_SUBMITTED, Standing, points_of, standing_of

_NOTES_CHARACTERS = 4000


@dataclass
class Summary:
    standings: list[Standing]
    max_score: float
    warnings: list[str] = field(default_factory=list)  # what the instructor should know before uploading
    sheet: Path | None = None


def _write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    def cell(value: object) -> str:
        if isinstance(value, float | int):
            return f"{value:g}"
        text = " ".join("".join(c if c.isprintable() else " " for c in str(value or "")).split())
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text  # or a spreadsheet would run it

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([cell(value) for value in row] for row in rows)
    write_whole(path, text.getvalue())


def publish(
    master: Master, lab_digest: str, records: Records, book: Gradebook, policy: Policy, roster: Roster
) -> Summary:
    summary = Summary([], sum(points_of(master).values()))
    report, outdated, untimed, stopped = ClassReport(master), 0, 0, 0
    for record in records:
        student = record.who.student
        person, marks = roster.matching.people.get(student), book.marks(student)
        time = datetime.fromisoformat(record.time) if record.time else person.time if person else None
        if time and not record.time:  # Moodle's sheet gives it, and a later run may lack the sheet
            record.time = time.isoformat()
            records.save(record)
        granted = {"granted": person.extended_to} if person and person.extended_to else {}
        extension = granted | roster.extensions.get(student, {})
        standing = standing_of(record, marks, master, book, policy, time, extension)
        if record.submitted:
            write_feedback(records.out, master, record, marks, standing)
            report.count(record)
            stopped += any(verdict.stopped and not verdict.review for verdict in record.verdicts.values())
            untimed += not time and record.who.lms != "Canvas" and "submitted" not in extension
        if record.verdicts and record.lab_digest != lab_digest:
            standing.notes.append("graded with an earlier version of the lab")
            outdated += 1
        if student in roster.matching.unmatched:
            standing.notes.insert(
                standing.status == NEEDS_REVIEW, f"not in the sheet: {roster.matching.unmatched[student]}"
            )
        elif student in roster.matching.by_name:
            standing.notes.append("matched to the sheet by full name")
        summary.standings.append(standing)

    if pending := sum(standing.pending > 0 for standing in summary.standings):
        summary.warnings.append(
            f"{pending} score(s) are not final: the written answer is still to be marked."
        )
    if stopped:
        summary.warnings.append(
            f"{stopped} student(s) lost a question to a crash or a limit: see their notes."
        )
    if outdated:
        summary.warnings.append(f"{outdated} student(s) were graded with an earlier version of the lab.")
    if untimed and policy.due:
        summary.warnings.append(f"{untimed} upload(s) have no submission time and count as on time.")
    if roster.unused_extensions:
        summary.warnings.append(f"These extensions match NO upload: {', '.join(roster.unused_extensions)}.")
    if roster.sheet:
        _fill(roster.sheet, roster, summary, records.out)
    else:
        for path in records.out.glob("*-filled.*"):
            summary.warnings.append(f"{path} was NOT brought up to date: run again with --sheet.")
    summary.standings.sort(key=lambda standing: standing.student.casefold())
    rows = [
        [s.student, s.status, s.score, summary.max_score, s.device, "; ".join(s.notes)[:_NOTES_CHARACTERS]]
        for s in summary.standings
    ]
    _write_csv(
        records.out / "grades.csv", [["student", "status", "score", "max_score", "device", "notes"], *rows]
    )
    report.write(records.out, summary.standings, summary.warnings)
    return summary


def _fill(sheet: Sheet, roster: Roster, summary: Summary, out: Path) -> None:
    """Write each graded student's score. Every other cell, of this column too, stays as it is."""
    people, unmatched = roster.matching.people, roster.matching.unmatched
    scale = sheet.points / summary.max_score if sheet.points and summary.max_score else 1
    scored = [
        (people[s.student].row, s.score)
        for s in summary.standings
        if s.student in people and s.score is not None
    ]
    # Canvas marks an excused student EX, and a score in that cell would withdraw the excuse.
    values = [
        (row, sheet.number(score * scale)) for row, score in scored if row[sheet.column].upper() != "EX"
    ]
    summary.sheet = out / f"{sheet.path.stem}-filled{sheet.path.suffix}"
    write_whole(summary.sheet, sheet.table.replaced(sheet.column, values))

    how = f"out of {summary.max_score:g}"
    if scale != 1:
        how = f"scaled from the lab's {summary.max_score:g} points to the column's {sheet.points:g}"
    elif not sheet.points:
        how += " (the sheet gives no maximum; --sheet-points scales them)"
    summary.warnings.append(f"{len(values)} score(s) went into the column “{sheet.title}”, {how}.")
    if replaced := sum(row[sheet.column] not in ("", "-", value) for row, value in values):
        summary.warnings.append(f"{replaced} of them replaced a grade that was in the sheet.")
    if excused := len(scored) - len(values):
        summary.warnings.append(f"{excused} graded student(s) are excused (EX) in the sheet, and stay so.")
    if sheet.points and (over := sum(score > summary.max_score for _, score in scored)):
        summary.warnings.append(f"{over} score(s) are above the maximum: Moodle skips those on import.")
    if unmatched:
        _write_csv(
            out / "unmatched.csv",
            [["student", "sheet_id", "reason"], *([s, "", why] for s, why in unmatched.items())],
        )
        summary.warnings.append(
            f"{len(unmatched)} upload(s) match no single row and are NOT in the sheet: add their ids to "
            f"{out / 'unmatched.csv'} and run again."
        )
    else:
        (out / "unmatched.csv").unlink(missing_ok=True)
    claimed = {person.row.line for person in people.values()}
    for person in sheet.people if people or not unmatched else ():
        if person.row.line in roster.matching.doubtful:
            summary.standings.append(
                Standing(person.label, NEEDS_REVIEW, notes=["an unmatched upload may be theirs"])
            )
        elif person.row.line not in claimed:
            notes = ["unless one of the unmatched uploads is theirs"] if unmatched else []
            summary.standings.append(Standing(person.label, NOT_SUBMITTED, notes=notes))
