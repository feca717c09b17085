"""Makes a calibration file, saving it as it grows."""

import datetime
import itertools
import re
import time
from collections.abc import Callable
from pathlib import Path

from ..errors import WillItFitError
from ..units import GiB, format_bytes
from ..virtual.cards import Card
from . import jobs
from .cases import Case
from .jobs import Ended, Job
from .records import Machine, Record

START_SECONDS = 120  # the first import of torch from a cold disk is slow
RETRY_SECONDS = 45
CONTEXT_LIMIT_BYTES = 1.5 * GiB  # no card's own context has been seen to take more


def record_card(
    card: Card | None,
    cases: list[Case],
    labs: list[Job],
    deadline: float,
    path_for: Callable[[Machine], Path],
) -> tuple[Record, Path]:
    """Measure on `card`, or with None on the real one, until all is done or `deadline` comes."""
    machine = jobs.describe(card, START_SECONDS)
    if isinstance(machine, str):
        raise WillItFitError(f"torch cannot use the GPU, so nothing was recorded: {machine}")
    path, record = path_for(machine), Record(datetime.date.today().isoformat(), machine)
    print(f"Measuring a {machine.device} with torch {machine.torch}, into {path}", flush=True)
    if machine.used_bytes > CONTEXT_LIMIT_BYTES:
        print(
            f"{format_bytes(machine.used_bytes)} of it is in use already. A record of an idle card is better."
        )
    record.unfinished = {
        case.name: f"left out: {why}" for case in cases if (why := _hindrance(case, machine))
    }
    queue = [case.job() for case in cases if case.name not in record.unfinished] + labs
    record.unfinished |= {job.name: "the recording was stopped" for job in queue}
    record.save(path)
    cut_short = _run(queue, card, deadline, record, path)
    # The labs that were quick may have left time enough for a slow one to start again.
    _run(cut_short[: max(0, int(deadline - time.time()) // RETRY_SECONDS)], card, deadline, record, path)
    return record, path


def _hindrance(case: Case, machine: Machine) -> str | None:
    # Before Ampere, bfloat16 is emulated: each of these would take a T4 a minute, on other kernels.
    if case.needs_fast_bfloat16 and machine.major < 8:
        return "this card has no fast bfloat16"
    if case.ranks > 1:
        return f"it needs {case.ranks} cards"
    if case.needs:
        return f"it needs {', '.join(case.needs)}"
    return "it takes too long" if case.costly else None


def _run(queue: list[Job], card: Card | None, deadline: float, record: Record, path: Path) -> list[Job]:
    """Add what the jobs measure to the record, and return the labs that ran out of time."""
    cut_short = []
    for message in jobs.run_jobs(queue, card, deadline):
        if isinstance(message, Ended):
            record.unfinished[message.name] = message.problem
            if not message.problem:
                del record.unfinished[message.name]
            if message.out_of_time:
                cut_short.append(message.name)
        elif all(message.key != result.key for result in record.results):
            record.results.append(message)
        record.save(path)
        if isinstance(message, Ended):  # only now, so that an interruption loses nothing that was announced
            print(f"  {message.name}: {message.problem or 'done'}", flush=True)
    return [job for job in queue if job.kind == "lab" and job.name in cut_short]


def default_path(course: Path, machine: Machine) -> Path:
    """A new file: among the course's calibrations for a real card, and here for a virtual one."""
    stem = re.sub(r"[^a-z0-9.]+", "-", f"{machine.card_name} torch {machine.torch}".lower())
    folder, stem = (Path(), f"virtual-{stem}") if machine.virtual else (course / "calibrations", stem)
    paths = (folder / f"{stem}{f'-{number}' * (number > 1)}.json" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())
