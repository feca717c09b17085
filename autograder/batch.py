"""Take a class through stages 1 to 4 on every core, skipping what an earlier run finished."""

import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from tqdm import tqdm

import willitfit
from willitfit.errors import WillItFitError
from willitfit.units import GiB

from .course import Master, digest
from .examine import Examiner
from .extract.answers import Merger, Work
from .extract.choice import Choice, choose
from .intake.uploads import Attempt, Upload, single_upload
from .records import Record, Records, write_whole
from .sandbox.launcher import Launcher
from .verdict import Verdict

if TYPE_CHECKING:
    from .results.gradebook import Gradebook

_RAM_PER_JOB_BYTES = 2 * GiB


def _grader_digest() -> str:
    """A mended check changes verdicts just as a mended test does."""
    total = hashlib.sha256()
    for root in (Path(willitfit.__file__).parent, Path(__file__).parent):
        for path in sorted(root.rglob("*.py")):
            total.update(path.read_bytes())
    return total.hexdigest()


def _choose(upload: Upload, merger: Merger) -> Choice:
    """No upload, however odd, may stop the rest of the class."""
    try:
        return choose(upload, merger)
    except Exception as error:
        name = upload.attempts[-1].files[0].parts[0]
        return Choice(upload.attempts[-1], problem=f"the grader could not read {name}: {error!r:.200}")


def _digest_of(choice: Choice) -> str:
    return digest(json.dumps([(cell.kind, cell.source) for cell in choice.cells] or choice.problem))


def _examine(examiner: Examiner, work: Work) -> tuple[dict[str, Verdict], list[str]]:
    try:
        return examiner.examine(work)
    except (WillItFitError, OSError):
        raise  # the machine's fault, which the next submission would meet too
    except Exception as error:
        verdict = Verdict(False, review=f"the grader could not run this notebook: {error!r:.200}")
        return dict.fromkeys(work.answers, verdict), []


class Batch:
    """Threads wait on kernels; the calling thread alone reads uploads and writes results."""

    def __init__(
        self, master: Master, records: Records, launcher: Launcher, starter: ThreadPoolExecutor, forced: bool
    ) -> None:
        self._master, self._records, self._launcher = master, records, launcher
        self._starter, self._forced = starter, forced
        self._examiner: Future[Examiner] | None = None
        self.lab_digest = digest(json.dumps(master.notebook["cells"]))
        self._conditions = [
            self.lab_digest,
            _grader_digest(),
            asdict(launcher.limits),
            os.getenv("WILLITFIT_GPU"),
        ]

    def examiner(self) -> "Future[Examiner]":
        if not self._examiner:
            self._launcher.start()
            self._examiner = self._starter.submit(Examiner, self._master, self._launcher)
        return self._examiner

    def grade_all(self, uploads: list[Upload], book: "Gradebook", jobs: int | None) -> None:
        room = max(1, psutil.virtual_memory().available // _RAM_PER_JOB_BYTES)
        jobs = jobs or min(len(os.sched_getaffinity(0)), room)
        running: dict[Future[Any], tuple[Record, Choice]] = {}
        bar = tqdm(total=len(uploads), desc=f"Grading {self._master.name}", unit="student", mininterval=0.5)
        with bar, ThreadPoolExecutor(jobs) as pool:

            def collect(down_to: int) -> None:
                while len(running) > down_to:
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        record, choice = running.pop(future)
                        record.verdicts, notes = future.result()
                        record.notes += notes
                        self._save(record, choice, book)
                        bar.update()

            try:
                for record, choice in self._outstanding(uploads, book, bar):
                    examiner = self.examiner().result()
                    assert choice.work
                    record.device = examiner.device
                    running[pool.submit(_examine, examiner, choice.work)] = record, choice
                    # A real card serves one submission at a time, so that none takes another's memory.
                    collect(2 * jobs if self._launcher.ready() else 0)
                collect(0)
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                self._launcher.stop()
                raise

    def _outstanding(
        self, uploads: list[Upload], book: "Gradebook", bar: tqdm
    ) -> Iterator[tuple[Record, Choice]]:
        """The uploads that have to be run. The others are settled on the way."""
        merger = Merger(self._master, book.handout.cells)
        for upload in uploads:
            earlier = self._records.of(upload.who.student)
            choice, replaces = self._choice(upload, earlier, merger)
            time = choice.attempt.time.isoformat() if choice.attempt.time else ""
            record = Record(upload.who, lab_digest=self.lab_digest, time=time, late=choice.attempt.late)
            record.problem, record.notes = choice.problem, list(choice.notes)
            record.work_digest, record.replaces = _digest_of(choice), replaces
            record.fingerprint = digest(
                json.dumps([self._conditions, record.work_digest, choice.notes, time, record.late])
            )
            if earlier:
                if earlier.replaces and not replaces:
                    record.notes.append("the upload counts again, not the notebook that the instructor gave")
                marked = any(mark.manual for mark in book.marks(upload.who.student).values())
                changed = earlier.work_digest != record.work_digest
                record.marked_before_change = marked and (changed or earlier.marked_before_change)
                if not changed and not time:
                    record.time = earlier.time
                if (
                    earlier.fingerprint == record.fingerprint
                    and book.has(upload.who.student)
                    and not self._forced
                ):
                    bar.update()
                    continue
            if choice.work:
                yield record, choice
            else:
                self._save(record, choice, book)
                bar.update()

    def _choice(self, upload: Upload, earlier: Record | None, merger: Merger) -> tuple[Choice, str]:
        """What counts and, if that is the instructor's copy, the digest of the upload that it replaces.

        The copy has that upload's time, and goes on standing in for it in later runs, until it changes.
        """
        choice = _choose(upload, merger)
        kept = self._records.replacement_path(upload.who.student, self._master.name)
        if earlier and upload.replacement:
            write_whole(kept, upload.replacement.read_bytes())
            time = datetime.fromisoformat(earlier.time) if earlier.time else None
            attempt, replaces = Attempt(time=time, late=earlier.late), earlier.replaces or earlier.work_digest
        elif earlier and earlier.replaces == _digest_of(choice) and kept.exists():
            attempt, replaces = choice.attempt, earlier.replaces
        else:
            return choice, ""
        choice = _choose(single_upload(kept), merger)
        notes = ["the instructor gave this notebook in place of the upload", *choice.notes]
        return replace(choice, attempt=attempt, notes=notes), replaces

    def _save(self, record: Record, choice: Choice, book: "Gradebook") -> None:
        """The record goes last: a student who has one is done."""
        if record.submitted:
            book.save(record, choice.work)
        if any(verdict.review for verdict in record.verdicts.values()):
            record.fingerprint = ""
        self._records.save(record)
