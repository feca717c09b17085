"""Tests a lab's tests: right answers must pass and wrong ones fail, each with room to spare.

The answers run in the grader's own kernel and get its verdict, but in this process and with no sandbox.
This needs torch and no Jupyter, so it also runs on a bare machine with a real GPU.
"""

import contextlib
import gc
import io
import random
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from willitfit.checks import Figure
from willitfit.errors import WillItFitError
from willitfit.labs.lab import Outcome

from ..course import Master, Question, source_of
from ..examine import doubts
from ..examine.judge import judge
from ..examine.report import Report
from ..extract.dependencies import split
from ..personal import Variant
from ..sandbox.kernel import Kernel, describe
from ..state.verdict import Verdict
from . import trial_answers
from .trial_answers import TrialAnswer

MARGIN = 0.10  # cards differ by less than this, so no verdict within it may be relied on
_BROKEN = {"NameError", "UnboundLocalError", "SyntaxError", "ImportError", "ModuleNotFoundError"}
_SLIPS = {*_BROKEN, "AttributeError"}  # which an empty answer may well cause


@dataclass
class Trial:
    """One answer, put through its question's visible and hidden tests."""

    answer: TrialAnswer
    verdict: Verdict
    outcomes: list[Outcome]
    problem: str  # empty if the tests treated the answer as they should
    cpu_seconds: float

    @property
    def passed(self) -> bool:
        return self.verdict.passed


def layout_problems(master: Master) -> list[str]:
    """What the lab lacks, short of running it."""
    written = trial_answers.load_answers(master)
    problems = []
    for question in master.questions:
        verdicts = [answer.right for answer in written if answer.question == question.name]
        wants = {
            "three wrong answers in answers.py": verdicts.count(False) >= 3,
            "a second right answer in answers.py": any(verdicts),
            "hidden tests": "### BEGIN HIDDEN TESTS" in source_of(question.test),
            "a function or a class as its answer": question.defines,
            "### BEGIN SOLUTION in its answer": "### BEGIN SOLUTION" in source_of(question.answer),
        }
        problems += [f"{question.name} needs {what}" for what, has in wants.items() if not has]
    return problems


def trials(
    master: Master,
    *,
    seed: int | None = None,
    only: str | None = None,
    traces: bool = False,
    sizes_key: str = "",
) -> Iterator[Trial]:
    """Try every answer, in one process; with a `seed`, in a random order and with other hidden sizes.

    With `traces`, a failed peak says what was alive, as it does for a student.
    """
    questions = {question.name: question for question in master.questions}
    if only is not None and only not in questions:
        raise WillItFitError(f"{master.name} has no question {only!r}; it has {', '.join(questions)}")
    written = trial_answers.load_answers(master)
    queue = [
        answer
        for name, question in questions.items()
        for answer in [trial_answers.reference(question), *written, *trial_answers.empty_answers(question)]
        if answer.question == name and only in (None, name)
    ]
    if seed is not None:
        random.Random(seed).shuffle(queue)
    disguised: set[tuple[str, bool]] = set()
    with Bench(master, traces, sizes_key if seed is None else str(seed)) as bench:
        while queue:
            answer = queue.pop(0)
            trial = bench.try_answer(answer)
            yield trial
            figure = trial.outcomes[-1].failed_figure if trial.outcomes else None
            if figure and figure.relation in ("at most", "fits") and not answer.right and not answer.shortcut:
                capped = figure.relation == "fits"
                if (answer.question, capped) not in disguised:
                    disguised.add((answer.question, capped))
                    question = questions[answer.question]
                    queue[:0] = trial_answers.disguises(question, answer, label=figure.label, capped=capped)


def size_trials(master: Master, only: str | None = None, secrets: int = 0) -> Iterator[Trial]:
    """Any secret must suit the reference solutions, so try them across the hidden sizes' ranges.

    Both ends of a range tend to be round numbers, which the allocator does not round up. So the size after
    the lowest is tried too, and then the sizes of `secrets` made-up secrets.
    """
    places = {"lowest": 0, "second lowest": 1, "highest": -1}
    names = [
        q.name for q in master.questions if only in (None, q.name) and "secret_size" in source_of(q.test)
    ]
    with Bench(master) as bench:
        for name in names:
            for words, place in places.items():
                yield bench.try_sizes(name, f"at the {words} hidden sizes", place=place)
            for seed in range(secrets):
                yield bench.try_sizes(name, f"with --shuffle {seed}", key=str(seed))


class Bench:
    """A kernel in this process that has run a lab's given cells. Use it as a context manager."""

    def __init__(self, master: Master, traces: bool = False, sizes_key: str = "") -> None:
        self._master, self._traces = master, traces
        self._sizes_key = sizes_key
        self._questions = {question.name: question for question in master.questions}
        self._alarms: list[dict[str, Any]] = []
        self._clean: dict[str, list[Report]] = {name: [] for name in self._questions}

    def __enter__(self) -> "Bench":
        self._kernel = Kernel(lambda message: self._alarms.append(message["alarm"]))
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                cells = [source_of(cell) for cell in self._master.given]
                self._kernel.given(cells, sizes_key=self._sizes_key)
        except Exception as error:
            self._kernel.close()
            raise WillItFitError(f"{self._master.name}: a given cell raised {describe(error)}") from error
        gc.collect()
        gc.freeze()  # spares each check a walk over all of PyTorch's objects
        return self

    def __exit__(self, *_: object) -> None:
        gc.unfreeze()
        self._kernel.close()

    def use_variant(self, variant: Variant) -> None:
        """Go on with another case of a personal lab."""
        solutions = variant.solutions
        self._kernel.lab.use_variant(variant.data)  # type: ignore[attr-defined]
        for question in self._master.questions:
            answer = question.answer | {"source": solutions.get(question.name, source_of(question.answer))}
            self._questions[question.name], self._clean[question.name] = replace(question, answer=answer), []

    def try_sizes(self, name: str, words: str, *, place: int | None = None, key: str = "") -> Trial:
        """The reference answer, with the hidden sizes at a `place` in their ranges or drawn from a `key`."""
        reference, grading = trial_answers.reference(self._questions[name]), self._kernel.grading
        grading.sizes_place, grading.sizes_key, self._clean[name] = place, key, []
        trial = self.try_answer(reference)
        grading.sizes_place, grading.sizes_key, self._clean[name] = None, self._sizes_key, []
        return replace(trial, answer=replace(reference, description=f"{reference.description}, {words}"))

    def try_answer(self, answer: TrialAnswer) -> Trial:
        question, clean = self._questions[answer.question], self._clean[answer.question]
        reference = trial_answers.reference(question)
        if not clean and answer != reference:
            clean.append(self._run(question, reference))
        started = time.process_time()
        report = self._run(question, answer)
        outcomes, seconds = list(self._kernel.lab.outcomes), time.process_time() - started
        if not clean:
            clean.append(report)
        if len(clean) == 1 and report.claims_a_pass and any(doubts.other_figures(report, clean)):
            clean.append(self._run(question, reference))
        verdict = judge(report, clean if clean[0].claims_a_pass else ())
        return Trial(answer, verdict, outcomes, _problem(answer, verdict, report, outcomes), seconds)

    def _run(self, question: Question, answer: TrialAnswer) -> Report:
        self._alarms.clear()
        statements, errors = [], []
        self._kernel.grading.cap_scale = 1 - MARGIN if answer.right else 1 + MARGIN
        with contextlib.redirect_stdout(io.StringIO()):
            self._kernel.begin()
            try:
                statements = split(answer.source, 1)
                for statement in statements:
                    self._kernel.run(statement.source, statement.cell, statement.line)
            except Exception as error:
                errors.append(describe(error))
            reply = self._kernel.test(source_of(question.test), question.defines, self._traces)
            self._kernel.begin()  # lets go of the answer's tensors
        return Report(statements, reply, self._alarms[:], errors)


def _problem(answer: TrialAnswer, verdict: Verdict, report: Report, outcomes: list[Outcome]) -> str:
    if report.errors or ("error" in report.reply and all(outcome.passed for outcome in outcomes)):
        return f"raised {[*report.errors, report.reply.get('error')][0]} outside a check"
    if not outcomes:
        return "the test cell calls no check"
    last = outcomes[-1]
    if not last.judged:
        return f"could not be judged: {last.message}"
    if answer.right and verdict.review_line:
        return f"should pass, but would go to review: {verdict.review} ({verdict.review_line})"
    if answer.right and not verdict.passed:
        return f"should pass, but failed: {verdict.message}"
    if not answer.right and (
        verdict.passed or (answer.shortcut and _earns_points(report) and not report.reply["replaced"])
    ):
        return f"should lose points, but passed: {last.message}"
    if last.error in (_BROKEN if answer.shortcut else _SLIPS):
        return f"fails by a slip, not by the mistake it describes: {last.message}"
    if answer.fails_by and not re.search(answer.fails_by, f"{last.message}\n{verdict.review}"):
        return f"fails, but not for its memory or its disguise: {last.message}"
    told = " ".join(f"{verdict.message} {verdict.cause} {verdict.review}".split())
    if answer.says not in told:
        return f"should be told {answer.says!r}, but is told: {told}"
    if answer.shortcut:
        return ""
    deciding = (
        [f for outcome in outcomes for f in outcome.figures] if verdict.passed else [last.failed_figure]
    )
    near = [figure for figure in deciding if figure and _is_near(figure)]
    return f"is within {MARGIN:.0%} of the limit: {near[0]}" if near else ""


def _earns_points(report: Report) -> bool:
    return report.claims_a_pass and all(outcome["score"]["share"] for outcome in report.outcomes)


def _is_near(figure: Figure) -> bool:
    if figure.relation == "fits":
        return False  # either the cap was moved by the margin, or the answer is the very edge
    value, limit = float(figure.measured_bytes), float(figure.allowed_bytes)
    if figure.relation == "equal":
        value, limit = abs(value - limit), figure.tolerance * abs(limit)
    return (1 - MARGIN) * limit < value < (1 + MARGIN) * limit
