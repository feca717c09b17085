"""Due dates, extensions and the late penalty. A date that could be read two ways is refused."""

import math
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import dateutil.parser

from willitfit.errors import WillItFitError

from ..sheets.table import Table, plain

_ISO = re.compile(
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)"
    r"(?:[ T]+(\d\d?):(\d\d)(?::(\d\d)(?:\.\d+)?)?)? ?(Z|UTC|[+-]\d\d(?::?\d\d)?)?"
)
_SPELT_OTHERWISE = re.compile(
    r"(\d\d?[-/.]\d\d?[-/.]|\d\d?[- ][A-Za-z]{3,9}[- ]|[A-Za-z]{3,9} \d\d?,? )\d{4}"
    r"(,? \d\d?:\d\d(:\d\d)?( ?[AP]M)?)?"
)


def parse_time(text: str, what: str) -> datetime:
    """A time with no seconds means the end of that minute, and a date the end of that day."""
    try:
        if match := _ISO.fullmatch(text.strip()):
            year, month, day, hour, minute, second, zone = match.groups()
            clock = f"{hour or 23:0>2}:{minute or 59}:{second or 59}"
            return datetime.fromisoformat(
                f"{year}-{month:0>2}-{day:0>2} {clock}{(zone or '').replace('UTC', 'Z')}"
            )
        if _SPELT_OTHERWISE.fullmatch(text.strip()):  # as a spreadsheet rewrites it
            end = datetime(2000, 1, 1, 23, 59, 59)
            readings = {dateutil.parser.parse(text, default=end, dayfirst=first) for first in (True, False)}
            if len(readings) == 1:
                return readings.pop()
    except ValueError as error:
        raise WillItFitError(f"{what} {text!r} is no date: {error}") from None
    raise WillItFitError(f"{what} {text!r} could be misread: write it year first, as 2026-01-31 23:59")


def read_extensions(path: Path) -> dict[str, dict[str, str]]:
    """Rows of `student` with a new `due` date, extra `days`, or the time `submitted`."""
    extensions: dict[str, dict[str, str]] = {}
    for line, row in Table(path).records("student", ("due", "days", "submitted")):
        student = row.pop("student")
        for column in row.keys() - {"days"}:
            parse_time(row[column], f"{path}, line {line}:")
        if not re.fullmatch(r"\d{1,3}([.,]\d\d?)?", row.get("days", "0")):
            raise WillItFitError(f"{path}, line {line}: {row['days']!r} is not a number of days")
        if not row or {"due", "days"} <= row.keys() or extensions.setdefault(plain(student), row) != row:
            raise WillItFitError(f"{path}, line {line}: give {student} one row, with either `due` or `days`")
    return extensions


@dataclass(frozen=True)
class Lateness:
    days: int = 0
    note: str = ""
    undecided: bool = False
    time: datetime | None = None  # these three are for the gradebook, in UTC
    due: datetime | None = None
    extension: timedelta | None = None


@dataclass
class Policy:
    due: str = ""
    timezone: str = ""
    late_penalty: str = ""  # for each day begun: "10%" of the lab's points, or "1.5" points
    extensions: dict[str, dict[str, str]] = field(default_factory=dict)

    def check(self) -> None:
        if self.timezone:
            try:
                ZoneInfo(self.timezone)
            except (ZoneInfoNotFoundError, ValueError, OSError):
                raise WillItFitError(
                    f"{self.timezone!r} is no time zone: name one like Europe/Paris"
                ) from None
        if self.due:
            parse_time(self.due, "--due")
        elif self.late_penalty or self.extensions:
            raise WillItFitError("a late penalty and extensions need --due")
        if self.late_penalty and not re.fullmatch(r"\d{1,3}(\.\d+)? ?%?", self.late_penalty):
            raise WillItFitError(f"--late-penalty {self.late_penalty!r}: give points (1.5) or a share (10%)")

    def penalty(self, days: int, max_score: float) -> float:
        amount = float(self.late_penalty.rstrip("%") or 0)
        return days * (amount * max_score / 100 if self.late_penalty.endswith("%") else amount)

    def check_comparable(self, time: datetime) -> None:
        if self.due and not self.timezone and bool(time.tzinfo) != bool(parse_time(self.due, "--due").tzinfo):
            raise WillItFitError(
                "of the due date and the submission times, only one has a time zone: add --timezone, "
                "such as --timezone America/New_York"
            )

    def _local(self, time: datetime) -> datetime:
        """The time on the course's own clock, so that a day is a day across a change to summer time."""
        self.check_comparable(time)
        zone = ZoneInfo(self.timezone) if self.timezone else parse_time(self.due, "--due").tzinfo
        return time.astimezone(zone) if time.tzinfo else time.replace(tzinfo=zone)

    def judge(self, time: datetime | None, marked_late: bool, extension: dict[str, str]) -> Lateness:
        """`extension` is the student's row of --extensions, plus `granted` if the LMS has one of its own."""
        if not self.due:
            return Lateness(note="the LMS marks it late" if marked_late else "")
        common = due = self._local(parse_time(self.due, "--due"))
        if "due" in extension:
            due = self._local(parse_time(extension["due"], "extension"))
        due += timedelta(days=float(extension.get("days", "0").replace(",", ".")))
        if "submitted" in extension:
            time = parse_time(extension["submitted"], "submission time")
        if time is None:
            if not marked_late:
                return Lateness(due=_utc(common))
            note = "the LMS marks it late but gives no time"
            if self.late_penalty:
                note += ": put it in the `submitted` column of --extensions"
            return Lateness(note=note, undecided=bool(self.late_penalty), due=_utc(common))
        time = self._local(time).replace(microsecond=0)
        days = max(0, math.ceil((time - due) / timedelta(days=1)))
        if days and self.late_penalty and extension.keys() - {"submitted"} == {"granted"}:
            note = f"late, but Moodle grants an extension until {extension['granted']}: "
            return Lateness(0, note + "put the date that counts in --extensions", True, due=_utc(common))
        notes = [f"extension to {due:%Y-%m-%d %H:%M}"] * (due != common)
        notes += [f"handed in {time:%Y-%m-%d %H:%M}, {days} day{'s' * (days > 1)} late"] * bool(days)
        return Lateness(
            days, ", ".join(notes), False, _utc(time), _utc(common), _utc(due) - _utc(common) or None
        )


def _utc(time: datetime) -> datetime:
    return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
