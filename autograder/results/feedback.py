"""Stage 6: a page for each student, and one report on the class. Neither holds any test's source."""

import functools
import re
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from willitfit.units import format_bytes

from ..course import Master
from ..records import Record, safe_id, write_whole
from .gradebook import Mark
from .scores import GRADED, NEEDS_REVIEW, NOT_SUBMITTED, Standing, points_of

_MOST_BARS = 20


@functools.cache
def _template(name: str) -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parents[1] / "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"bytes": format_bytes, "points": lambda value: f"{round(value, 2):g}"}
    return environment.get_template(name)


def feedback_path(student: str, lab: str) -> str:
    return f"feedback/{safe_id(student)}/{lab}/{lab}.html"


def write_feedback(
    out: Path, master: Master, record: Record, marks: dict[str, Mark], standing: Standing
) -> None:
    page = _template("feedback.html").render(
        lab=master.name, points=points_of(master), record=record, marks=marks, standing=standing
    )
    write_whole(out / feedback_path(standing.student, master.name), page)


class ClassReport:
    """Counts as students go by, so that no record has to be kept."""

    def __init__(self, master: Master) -> None:
        self._master = master
        self._tried: Counter[str] = Counter()
        self._passed: Counter[str] = Counter()
        self._failures: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], str] = {}

    def count(self, record: Record) -> None:
        for name, verdict in record.verdicts.items():
            if verdict.review:
                continue
            self._tried[name] += 1
            self._passed[name] += verdict.passed
            if not verdict.passed:
                first_line = verdict.message.partition("\n")[0][:200]
                error = re.match(r"\w+(Error|Exception)\b", first_line)
                kind = error[0] if error else verdict.cause or re.sub(r"\d[\d.,]*", "N", first_line)
                self._failures[name, kind] += 1
                self._examples.setdefault((name, kind), first_line)

    def write(self, out: Path, standings: list[Standing], warnings: list[str]) -> None:
        points = points_of(self._master)
        total = sum(points.values())
        scores = sorted(standing.score for standing in standings if standing.score is not None)
        width = max(1, -(-int(total) // _MOST_BARS))
        bars = Counter(int(max(0, min(score, total)) // width) for score in scores)
        context: dict[str, Any] = {
            "lab": self._master.name,
            "total": total,
            "scores": scores,
            "median": scores and (scores[len(scores) // 2] + scores[(len(scores) - 1) // 2]) / 2,
            "bars": [(index * width, bars[index]) for index in range(int(total // width) + 1)],
            "rates": [(q.name, self._passed[q.name], self._tried[q.name]) for q in self._master.questions],
            "failures": [(*key, count, self._examples[key]) for key, count in self._failures.most_common(10)],
            "devices": sorted({standing.device for standing in standings} - {""}),
            "warnings": warnings,
            "link": lambda standing: feedback_path(standing.student, self._master.name),
        }
        for status in (GRADED, NEEDS_REVIEW, NOT_SUBMITTED):
            context[status] = [standing for standing in standings if standing.status == status]
        write_whole(out / "report.html", _template("report.html").render(context))
