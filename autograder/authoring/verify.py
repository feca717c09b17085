"""Tests a lab's tests: right answers must pass and wrong ones fail, each with room to spare.

This needs torch and no Jupyter, so it also runs on a bare machine with a real card.
"""

import contextlib
import gc
import io
import linecache
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from willitfit.checks import CheckFailed, Figure, assertions
from willitfit.errors import WillItFitError
from willitfit.labs import Lab, Outcome

from ..course import Master, Question, source_of
from . import trial_answers
from .trial_answers import Answer

MARGIN = 0.10  # cards differ by less than this, so no verdict within it may be relied on
_SLIPS = {
    "NameError",
    "UnboundLocalError",
    "SyntaxError",
    "ImportError",
    "ModuleNotFoundError",
    "AttributeError",
}


@dataclass
class Trial:
    """One answer, put through its question's visible and hidden tests."""

    answer: Answer
    passed: bool
    outcomes: list[Outcome]
    problem: str  # empty if the tests treated the answer as they should
    cpu_seconds: float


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


def trials(master: Master, *, seed: int | None = None, only: str | None = None) -> Iterator[Trial]:
    """Try every answer, in one process; with a `seed`, in a random order."""
    questions = {question.name: question for question in master.questions}
    if only is not None and only not in questions:
        raise WillItFitError(f"{master.name} has no question {only!r}; it has {', '.join(questions)}")
    queue = [trial_answers.reference(question) for question in master.questions] + trial_answers.load_answers(
        master
    )
    queue += [answer for question in master.questions for answer in trial_answers.empty_answers(question)]
    queue = [
        answer for name in questions for answer in queue if answer.question == name and only in (None, name)
    ]
    if seed is not None:
        random.Random(seed).shuffle(queue)
    given = _run_given(master)
    disguised: set[tuple[str, bool]] = set()
    gc.collect()
    gc.freeze()  # spares each check a walk over all of PyTorch's objects
    try:
        while queue:
            answer = queue.pop(0)
            trial = _try(given, questions[answer.question], answer)
            yield trial
            figure = trial.outcomes[-1].failed_figure if trial.outcomes else None
            if figure and figure.relation in ("at most", "fits") and not answer.right and not answer.shortcut:
                capped = figure.relation == "fits"
                if (answer.question, capped) not in disguised:
                    disguised.add((answer.question, capped))
                    queue[:0] = trial_answers.disguises(questions[answer.question], answer, capped=capped)
    finally:
        gc.unfreeze()


def _execute(source: str, filename: str, namespace: dict[str, Any]) -> None:
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    with contextlib.redirect_stdout(io.StringIO()):
        exec(compile(source, filename, "exec"), namespace)


def _run_given(master: Master) -> dict[str, Any]:
    given: dict[str, Any] = {"__name__": "__main__"}
    for number, cell in enumerate(master.given, 1):
        try:
            _execute(source_of(cell), f"given cell {number}", given)
        except Exception as error:
            raise WillItFitError(f"{master.name}: given cell {number} raised {error!r}") from error
    if not isinstance(given.get("lab"), Lab):
        raise WillItFitError(f"{master.name}: no given cell has `lab = Lab(...)`")
    return given


def _try(given: dict[str, Any], question: Question, answer: Answer) -> Trial:
    """As in grading, the answer has a namespace of its own, and the test sees only what was asked for."""
    lab, student, crash = given["lab"], dict(given), ""
    lab.outcomes.clear()
    started = time.process_time()
    assertions.cap_scale = 1 - MARGIN if answer.right else 1 + MARGIN
    try:
        _execute(answer.source, "answer", student)
        _execute(source_of(question.test), "test", given | {name: student[name] for name in question.defines})
    except Exception as error:
        if not (isinstance(error, CheckFailed) and lab.outcomes and not lab.outcomes[-1].passed):
            crash = f"raised {error!r} outside a check"
    finally:
        assertions.cap_scale = 1.0
        student.clear()
    outcomes = list(lab.outcomes)
    passed = not crash and bool(outcomes) and all(outcome.passed for outcome in outcomes)
    problem = crash or _problem(answer, passed, outcomes)
    return Trial(answer, passed, outcomes, problem, time.process_time() - started)


def _problem(answer: Answer, passed: bool, outcomes: list[Outcome]) -> str:
    if not outcomes:
        return "the test cell calls no check"
    last = outcomes[-1]
    if not last.judged:
        return f"could not be judged: {last.message}"
    if answer.right and not passed:
        return f"should pass, but failed: {last.message}"
    if not answer.right and passed:
        return f"should lose points, but passed: {last.message}"
    if answer.shortcut:
        return ""
    if last.error in _SLIPS:
        return f"fails by a slip, not by the mistake it describes: {last.message}"
    deciding = [f for outcome in outcomes for f in outcome.figures] if passed else [last.failed_figure]
    near = [figure for figure in deciding if figure and _is_near(figure)]
    return f"is within {MARGIN:.0%} of the limit: {near[0]}" if near else ""


def _is_near(figure: Figure) -> bool:
    if figure.relation == "fits":
        return False  # either the cap was moved by the margin, or the answer is the very edge
    value, limit = float(figure.measured_bytes), float(figure.allowed_bytes)
    if figure.relation == "equal":
        value, limit = abs(value - limit), figure.tolerance * abs(limit)
    return (1 - MARGIN) * limit < value < (1 + MARGIN) * limit
