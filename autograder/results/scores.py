"""Stage 5: each student's status and score, from the gradebook as it stands, manual marks included."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING

from ..course import Master, grading_of
from ..records import Record
from ..verdict import Verdict

if TYPE_CHECKING:
    from .gradebook import Gradebook, Mark
    from .lateness import Policy

GRADED, NEEDS_REVIEW, NOT_SUBMITTED = "graded", "needs_review", "not_submitted"


@dataclass(slots=True)
class Standing:
    student: str
    status: str
    score: float | None = None
    device: str = ""
    notes: list[str] = field(default_factory=list)
    pending: float = 0.0  # the points of the written answers that are not marked yet
    penalty: float = 0.0
    lateness: str = ""


def earned(points: float, verdict: Verdict) -> float | None:
    """What a question worth `points` gets: all or nothing, and None while a person has to look."""
    if verdict.review:
        return None
    return points if verdict.passed else 0


def points_of(master: Master) -> dict[str, float]:
    written = {grading_of(cell)["grade_id"]: grading_of(cell)["points"] for cell in master.written}
    return {question.name: question.points for question in master.questions} | written


def standing_of(
    record: Record,
    marks: "dict[str, Mark]",
    master: Master,
    book: "Gradebook",
    policy: "Policy",
    time: datetime | None,
    extension: dict[str, str],
) -> Standing:
    standing = Standing(record.who.student, NOT_SUBMITTED, device=record.device)
    if not record.submitted:
        standing.notes.append("the upload is empty")
        return standing
    reviews = []
    if not marks:
        reviews.append("missing from the gradebook: grade this student again")
    for name in (question.name for question in master.questions if marks):
        verdict = record.verdicts.get(name)
        if marks[name].manual:
            standing.notes.append(f"{name}: marked by hand")
        elif marks[name].score is None:
            reviews.append(f"{name}: {verdict.review}" if verdict else record.problem)
    for name in (grading_of(cell)["grade_id"] for cell in master.written if marks):
        if marks[name].score is None and not reviews:
            standing.pending += points_of(master)[name]
            standing.notes.append(f"written answer {name} is pending")
        elif marks[name].score is not None and not marks[name].manual:
            standing.notes.append(f"written answer {name} is blank")
    if record.marked_before_change and any(mark.manual for mark in marks.values()):
        standing.notes.append("the answers changed after marks were given by hand, and those marks were kept")

    lateness = policy.judge(time, record.late, extension)
    total = sum(mark.score or 0 for mark in marks.values())
    standing.penalty = round(
        max(0, min(total, policy.penalty(lateness.days, sum(points_of(master).values())))), 4
    )
    standing.lateness = lateness.note + (f": {standing.penalty:g} off" if standing.penalty else "")
    if lateness.undecided:
        reviews.append(lateness.note)
    elif standing.lateness:
        standing.notes.append(standing.lateness)
    elif policy.due and lateness.time is None and record.who.lms != "Canvas":
        standing.notes.append("no submission time is known, so it counts as on time")
    if marks:
        book.set_lateness(
            record.who.student, lateness.time, lateness.due, lateness.extension, standing.penalty
        )

    standing.notes = [*dict.fromkeys(reviews), *standing.notes, *record.notes]
    standing.status = NEEDS_REVIEW if reviews else GRADED
    standing.score = None if reviews else round(total - standing.penalty, 4)
    return standing
