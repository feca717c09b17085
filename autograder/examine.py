"""Stage 3: run each answer against the master's tests, in sandboxed kernels.

A question runs with only the statements that its answer depends on, so a scratch cell that hangs
or fills the card is never run. Questions share a kernel, for speed, but a failure counts only when
it happens in a fresh one. Last, what still fails is tried after all of the student's code, in case
it relies on a side effect.
"""

import ast
import re
import sys
from dataclasses import dataclass, field
from typing import Any

from willitfit.errors import WillItFitError

from .course import Master, Question, source_of
from .extract.answers import Answer, Work
from .extract.dependencies import Statement, split
from .sandbox.launcher import Launcher
from .sandbox.session import Session, Stopped
from .verdict import Verdict

_REFERENCE_SECONDS = 600
_SLOWER_THAN_REFERENCE = 10
_SHARE_FOR_SCRATCH = 1 / 3  # of the time limit, for code that no answer is known to need
_MOST_RESTARTS = 4  # statements of one submission that may hang or crash and be left out
# Failures that the same code would not have had on Colab.
_NOT_THE_STUDENTS_FAULT = re.compile(
    r"No module named '[\w.]+'"
    r"|Permission denied|Operation not permitted|Read-only file system|No space left on device"
    r"|No such file or directory: '/(content|tmp)\b[^']*'|Parent directory /(content|tmp)\b\S* does not exist"
    r"|the virtual GPU (cannot|does not|runs)[^\n]*"
    r"|CUDA error: (?!device-side assert|out of memory)[^\n]*"
)


def imported_modules(master: Master) -> list[str]:
    """What the given cells import, for the warm parent to load."""
    modules = []
    for statement in (s for cell in master.given for s in split(source_of(cell), 0)):
        node = ast.parse(statement.source).body[0]
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules += [f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)]
    return modules


class Examiner:
    """Grades any number of submissions, once the lab's own solutions have passed on this machine."""

    def __init__(self, master: Master, launcher: Launcher) -> None:
        self.master, self.launcher = master, launcher
        self.device = ""
        self.seconds: dict[str, float] = dict.fromkeys((q.name for q in master.questions), _REFERENCE_SECONDS)
        with _Sitting(self) as sitting:
            for question in master.questions:
                verdict = sitting.attempt(question, split(source_of(question.answer), 1))
                if not verdict.passed:
                    raise WillItFitError(
                        f"nothing was graded, because the lab's own solution to {question.name} fails "
                        f"on this machine ({self.device}, sandbox {launcher.sandbox}): {verdict.message}"
                    )
                self.seconds[question.name] = max(
                    launcher.limits.seconds, _SLOWER_THAN_REFERENCE * sitting.seconds
                )

    def examine(self, work: Work) -> tuple[dict[str, Verdict], list[str]]:
        """A verdict for each question, and notes on what had to be done to reach it."""
        with _Sitting(self) as sitting:
            verdicts = {q.name: sitting.judge(q, work.answers[q.name]) for q in self.master.questions}
            failed = [
                question
                for question in self.master.questions
                if work.answers[question.name].statements
                and not (verdicts[question.name].passed or verdicts[question.name].stopped)
            ]
            run_already = {statement for answer in work.answers.values() for statement in answer.statements}
            if failed and set(work.everything) - run_already:
                verdicts |= sitting.passes_after(work.everything, failed)
            return verdicts, list(dict.fromkeys(sitting.notes))


@dataclass
class _Sitting:
    """One submission's kernels, of which one lives at a time."""

    examiner: Examiner
    session: Session | None = None
    seconds: float = 0.0  # what the last test took
    left_out: set[Statement] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def __enter__(self) -> "_Sitting":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        session, self.session = self.session, None
        if session:
            session.close()

    def _kernel(self) -> Session:
        if not self.session:
            self.session = session = self.examiner.launcher.kernel()
            try:
                reply = session.ask(
                    "given", _REFERENCE_SECONDS, cells=[*map(source_of, self.examiner.master.given)]
                )
            except Stopped as stop:
                last_line = session.printed.decode(errors="replace").strip().rpartition("\n")[2]
                reply = {"error": f"it {stop}. {last_line}"}
            if "error" in reply:
                raise WillItFitError(
                    f"a kernel could not run the lab's given cells on this machine: {reply['error']}"
                )
            self.examiner.device = reply["device"]
        return self.session

    def judge(self, question: Question, answer: Answer) -> Verdict:
        if answer.syntax_error:
            newer = sys.version_info < (3, 12) and re.search(
                r"f-string|^(type \w+ =|(def|class) \w+\[)",
                f"{answer.syntax_error}\n{answer.source}",
                re.MULTILINE,
            )
            review = f"{answer.syntax_error}, which Python 3.12 may accept: grade with that" if newer else ""
            return Verdict(False, answer.syntax_error, review=review)
        if not answer.statements:
            return Verdict(False, "Not answered.")
        shared = self.session is not None
        verdict = self.attempt(question, answer.statements)
        if verdict.stopped in ("crash", "machine") or (
            shared and not verdict.passed and verdict.stopped != "time"
        ):
            self.close()
            verdict = self.attempt(question, answer.statements)
        if verdict.stopped in ("time", "limit", "crash"):
            self.notes.append(f"{question.name}: {verdict.message}")
        return verdict

    def passes_after(self, statements: list[Statement], questions: list[Question]) -> dict[str, Verdict]:
        """Which of these questions pass once all of the student's code has run, as it would from the top."""
        self.close()
        passed = {}
        for question in questions:
            verdict = self.attempt(question, None if self.session else statements, everything=True)
            if verdict.stopped:
                break
            if verdict.passed:
                passed[question.name] = verdict
                self.notes.append(f"{question.name}: passes only after all of the student's cells have run")
        return passed

    def attempt(
        self, question: Question, statements: list[Statement] | None, everything: bool = False
    ) -> Verdict:
        """Run the test after these statements, or with None, after those that ran last."""
        seconds = self.examiner.seconds[question.name]
        try:
            allowed = self.examiner.launcher.limits.seconds * _SHARE_FOR_SCRATCH if everything else seconds
            errors = [] if statements is None else self._define(statements, allowed)
            session = self._kernel()
            reply = session.ask("test", seconds, source=source_of(question.test), names=question.defines)
        except Stopped as stop:
            self.close()
            review = f"the test {stop}" if stop.kind == "machine" else ""
            return Verdict(False, f"The code {stop}.", review=review, stopped=stop.kind)
        self.seconds = session.seconds
        if reply.get("threads", 1) > 1:
            self.close()
        for name in [*reply.get("replaced_before", []), *reply.get("replaced_during", [])]:
            self.notes.append(f"the student's code replaced {name}, which the tests use")
        return _verdict(reply, errors, session.printed.decode(errors="replace"))

    def _define(self, statements: list[Statement], seconds: float) -> list[str]:
        """Run statements in `seconds` and return their errors. Start again without one that is stopped."""
        while True:
            session, errors, spent = self._kernel(), {}, 0.0
            session.ask("begin", seconds)
            queue = [statement for statement in statements if statement not in self.left_out]
            for statement in queue:
                try:
                    where = {"cell": statement.cell, "line": statement.line}
                    reply = session.ask("run", seconds - spent, source=statement.source, **where)
                except Stopped as stop:
                    if stop.kind == "machine" or len(self.left_out) >= _MOST_RESTARTS:
                        raise
                    self.close()
                    self.left_out.add(statement)
                    self.notes.append(f"cell {statement.cell}, line {statement.line} was left out: it {stop}")
                    break
                spent += session.seconds
                if str(reply.get("error")).startswith("NameError") and statement not in errors:
                    queue.append(statement)  # what it needs may be defined further down
                errors[statement] = reply.get("error")
            else:
                return [f"cell {s.cell}, line {s.line}: {error}" for s, error in errors.items() if error]


def _verdict(reply: dict[str, Any], errors: list[str], printed: str) -> Verdict:
    """Points need a test cell that ran to its end, at least one check, and no check that failed."""
    outcomes = reply.get("outcomes", [])
    for outcome in outcomes:  # an answer can be any number at all, and a page has to print it
        outcome["figures"] = [
            figure
            for figure in outcome["figures"]
            if abs(figure["measured_bytes"]) + abs(figure["allowed_bytes"]) < 2**80
        ]
    failed = [outcome for outcome in outcomes if not outcome["passed"]]
    if reply.get("replaced_during"):
        return Verdict(
            False, f"The answer replaces {', '.join(reply['replaced_during'])}, which the tests use."
        )
    if outcomes and not failed and "error" not in reply:
        figures = list({str(f): f for outcome in outcomes for f in outcome["figures"]}.values())
        return Verdict(True, figures=figures, printed=printed)
    outcome = failed[0] if failed else {}
    message = "\n".join([outcome.get("message") or reply.get("error", "The test ran no check."), *errors[:3]])
    elsewhere = _NOT_THE_STUDENTS_FAULT.search(message)
    review = f"it may fail only on this machine or in the sandbox ({elsewhere[0][:200]})" if elsewhere else ""
    if not outcome.get("judged", True):
        review = f"the check could not run ({outcome['message']})"
    return Verdict(
        False,
        message[:4000],
        cause=(outcome.get("cause") or "")[:2000],
        section=outcome.get("section") or "",
        figures=outcome.get("figures", []),
        printed=printed,
        review=review,
    )
