"""A lab's checks: each runs in isolation, says what it measured, and adds to the visible score."""

import contextlib
import functools
import inspect
import io
import re
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointError

from ..checks import CheckFailed, Figure, alive, assertions, grading, host_memory, observations, scoring
from ..device import device_label
from ..errors import WillItFitError
from ..measuring import baseline
from ..measuring.budgets import CapLifted, CardTooSmall
from . import isolation
from .student_ids import keyed_digest

_UNANSWERED = "not answered yet"
_DEVICE_ASSERT = "device-side assert"
_LONGEST_REPEAT_SECONDS = 5  # a check that took longer is not run again to trace its memory


@dataclass
class Outcome:
    """The result of one call of a check."""

    question: str
    passed: bool
    message: str = ""
    cause: str = ""
    section: str = ""
    device: str = ""
    figures: list[Figure] = field(default_factory=list)
    failed_figure: Figure | None = None
    error: str = ""  # the name of the exception, if the answer raised one
    answered: bool = True
    judged: bool = True  # False if the GPU could not run the check at all
    seen: list[observations.Observation] = field(default_factory=list)
    traceable: bool = False  # whether it failed on a peak, or on what was left
    replaced: list[str] = field(default_factory=list)  # measuring functions that had to be put back
    needs_restart: bool = False  # CUDA has failed for good in this process
    score: scoring.Score = field(default_factory=scoring.Score)
    line: int = 0  # of the test cell, where the check was called; it tells a hidden case from a visible one


class Lab:
    """The questions of one lab, with their points, and how each has fared so far."""

    def __init__(self, name: str, *, chapter: str, points: Mapping[str, float]) -> None:
        baseline.require_gpu()
        self.name, self.chapter, self.points = name, chapter, dict(points)
        self.outcomes: list[Outcome] = []
        self.variant = dict(
            grading.current().variant
        )  #: plain data that the grader has for this student; empty elsewhere
        self.traces_failures = True  #: whether a check that fails on memory runs again, to say what held it
        self._question, self._sizes_drawn = "", 0
        # The first optimizer imports torch._dynamo, and that import keeps its callers' frames in a cycle.
        torch.optim.SGD([torch.zeros(1)])
        self._guard = isolation.PatchGuard()

    def check(
        self, question: str, *, read: str, chapter: str = ""
    ) -> Callable[[Callable[..., None]], Callable[..., None]]:
        """Make a function the check of `question`. Every call must pass.

        `read` names the section to read, and `chapter` its chapter if that is not the lab's own.
        """
        if question not in self.points:
            raise WillItFitError(f"{question!r} is not among this lab's questions: {', '.join(self.points)}")
        self.outcomes[:] = [outcome for outcome in self.outcomes if outcome.question != question]
        self._question, self._sizes_drawn = question, 0

        def decorate(body: Callable[..., None]) -> Callable[..., None]:
            @functools.wraps(body)
            def run(*args: Any, **kwargs: Any) -> None:
                outcome = Outcome(question, False, "the check was interrupted", device=device_label())
                outcome.section = f"“{read}” in the chapter {chapter or self.chapter}"
                outcome.line = _line_of_cell()
                self.outcomes.append(outcome)
                started = time.process_time()
                self._run(body, args, kwargs, outcome)
                quick = time.process_time() - started < _LONGEST_REPEAT_SECONDS
                if outcome.traceable and self.traces_failures and quick:
                    self._trace(body, args, kwargs, outcome)
                if not outcome.passed:
                    message = f"{question} ({outcome.device}): {outcome.message}"
                    raise CheckFailed(message, outcome.cause, outcome.section)
                mark = "✓" if outcome.score.share == 1 else "◐"
                print(f"{mark} {question} ({outcome.device}): {outcome.message}")

            return run

        return decorate

    def secret_size(self, low: int, high: int, step: int = 1) -> int:
        """One of `low`, `low + step` and so on up to `high`, for a hidden case.

        It is drawn from the instructor's secret, so it is the same for a whole class and in every regrade,
        but nobody can look it up. Each call below a `check` gives that question's next size.
        """
        if step < 1 or not (sizes := range(low, high + 1, step)):
            raise WillItFitError(f"there is no size from {low} to {high} in steps of {step}")
        self._sizes_drawn += 1
        if (place := grading.current().sizes_place) is not None:
            return sizes[place % len(sizes)]
        drawn = keyed_digest(grading.current().sizes_key, f"{self._question} {self._sizes_drawn}")
        return sizes[int(drawn, 16) % len(sizes)]

    def _run(self, body: Callable[..., None], args: Any, kwargs: Any, outcome: Outcome) -> None:
        """Fill in `outcome`. No exception gets out, because its frames would hold the answer's tensors."""
        self._guard.restore()
        started = False
        with isolation.quiet_stderr() as from_cuda:
            try:
                with isolation.standard_settings(), isolation.tidy_memory():
                    started = True
                    self._call(body, args, kwargs, outcome)
            except RuntimeError as error:
                if _DEVICE_ASSERT not in str(error):
                    raise
                outcome.needs_restart = True
            if outcome.needs_restart:
                _explain_device_assert(outcome, from_cuda(), started)

    def _call(self, body: Callable[..., None], args: Any, kwargs: Any, outcome: Outcome) -> None:
        assertions.recorded = outcome.figures
        try:
            with observations.collected(outcome.seen), scoring.kept_in(outcome.score), host_memory():
                body(*args, **kwargs)
            outcome.passed = True
            said = filter(None, [*map(str, outcome.figures), outcome.score.reason])
            outcome.message = "; ".join(said) or "the results are right"
        except (Exception, SystemExit) as error:
            _explain(error, _file_of(body), outcome)
        finally:
            assertions.recorded = None
            outcome.replaced = self._guard.restore()
            if outcome.replaced:
                outcome.passed, outcome.failed_figure, outcome.traceable = False, None, False
                outcome.message = f"the answer replaced {outcome.replaced[0]}, so nothing could be measured"
                outcome.cause = "an answer has to leave PyTorch's counters and the checks as they are"

    def _trace(self, body: Callable[..., None], args: Any, kwargs: Any, outcome: Outcome) -> None:
        """Repeat a failed call with the allocator's history on, which is too slow for every call."""
        again = Outcome(outcome.question, False)
        with alive.tracing(_file_of(body)), contextlib.redirect_stdout(io.StringIO()):
            self._run(body, args, kwargs, again)
        if again.failed_figure == outcome.failed_figure:
            outcome.message = again.message

    def score(self) -> None:
        """Print the points that the visible checks gave when they last ran, and what to hand in."""
        earned = 0.0
        for question, points in self.points.items():
            results = [outcome for outcome in self.outcomes if outcome.question == question]
            passed = bool(results) and all(outcome.passed for outcome in results)
            share = min(outcome.score.share for outcome in results) if passed else 0
            earned += points * share
            state = "passed" if passed else "failed" if results else "check not run yet"
            if passed:
                state = min(results, key=lambda outcome: outcome.score.share).score.reason or state
            elif results and not results[-1].answered:
                state = _UNANSWERED
            elif results and not results[-1].judged:
                state = "the check could not run"
            print(f"{'✓' if share == 1 else '✗'} {question:<28}{points * share:.3g} / {points:g}  {state}")
        print(f"\nVisible score: {earned:g} of {sum(self.points.values()):g} ({device_label()}).")
        print("Grading runs the same checks on other sizes too, and a person marks your written answer.")
        print(f"Hand in this notebook as {self.name}.ipynb. On Colab: File > Download > Download .ipynb.")


def _line_of_cell() -> int:
    """The line that the calling cell has reached, even if it calls the check through a function."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_lineno


def _file_of(body: Callable[..., None]) -> str:
    return inspect.unwrap(body).__code__.co_filename


def _explain_device_assert(outcome: Outcome, from_cuda: str, started: bool) -> None:
    """A kernel on the GPU has failed an assertion, and every later CUDA call of this process fails too."""
    outcome.passed, outcome.failed_figure, outcome.traceable, outcome.judged = False, None, False, started
    assertion = re.search(r"Assertion .* failed", from_cuda)
    where = "this check" if started else "an earlier cell"
    outcome.message = f"bad label or index: restart the session. The GPU stopped at an assertion in {where}"
    outcome.message += f": {assertion[0][:200]}" if assertion else ""
    outcome.cause = "a label or an index is out of range. On the CPU, the same code names the line"


def _explain(error: BaseException, test_file: str, outcome: Outcome) -> None:
    """Put an exception into words, with the student's own lines and none of the test's."""
    if isinstance(error, CheckFailed):
        outcome.message, outcome.cause, outcome.failed_figure = error.message, error.cause, error.figure
        outcome.traceable = error.traceable
    elif isinstance(error, CapLifted):
        outcome.message, outcome.cause = str(error), "the answer has to work within the cap it is given"
    elif isinstance(error, CardTooSmall):
        outcome.message, outcome.judged = str(error), False
    elif isinstance(error, RuntimeError) and re.search(r"NVML_SUCCESS.*INTERNAL ASSERT", str(error)):
        outcome.judged = False
        outcome.message = (
            "this GPU cannot report an out-of-memory error, because NVML is closed to it, as in a MIG "
            'container: restart the session, and begin with willitfit.setup("t4") for the virtual GPU'
        )
    elif isinstance(error, NotImplementedError) and not error.args:
        outcome.message, outcome.error, outcome.answered = _UNANSWERED, "NotImplementedError", False
        outcome.cause = "`raise NotImplementedError()` is still there, or the answer's cell was not run again"
    else:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if f.filename != test_file and grading.current().is_lesson_code(f.filename)]
        lines = [f"\n  in {frame.name}, line {frame.lineno}: {frame.line}" for frame in own[-3:]]
        outcome.error = type(error).__name__
        outcome.needs_restart = isinstance(error, RuntimeError) and _DEVICE_ASSERT in str(error)
        outcome.message = f"{outcome.error}: {str(error)[:400]}" + "".join(lines)
        if isinstance(error, torch.OutOfMemoryError):
            outcome.cause = "the answer needs more memory than there is, and did not recover from the error"
        elif isinstance(error, CheckpointError):
            outcome.cause = "does a checkpointed function read a loop's variable, which has changed since?"
        elif isinstance(error, NameError):
            outcome.cause = "a cell above has not been run, or a name is misspelt"
