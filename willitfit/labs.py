"""A lab's checks: each runs in isolation, says what it measured, and adds to the visible score."""

import functools
import inspect
import sysconfig
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from . import isolation
from .checks import CheckFailed, Figure, assertions
from .device import device_label
from .errors import WillItFitError
from .measuring import baseline
from .measuring.budgets import CapLifted, CardTooSmall

_LIBRARIES = (str(Path(__file__).parent), str(Path(torch.__file__).parents[1]), sysconfig.get_path("stdlib"))
_UNANSWERED = "not answered yet"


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
    judged: bool = True  # False if the card had too little free memory to run the check at all


class Lab:
    """The questions of one lab, with their points, and how each has fared so far."""

    def __init__(self, name: str, *, chapter: str, points: Mapping[str, float]) -> None:
        baseline.require_gpu()
        self.name, self.chapter, self.points = name, chapter, dict(points)
        self.outcomes: list[Outcome] = []
        # The first optimizer imports torch._dynamo, and that import keeps its callers' frames in a cycle.
        torch.optim.SGD([torch.zeros(1)])
        self._instruments = isolation.Instruments()

    def check(self, question: str, *, read: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
        """Make a function the check of `question`. Every call must pass; `read` names the section to read."""
        if question not in self.points:
            raise WillItFitError(f"{question!r} is not among this lab's questions: {', '.join(self.points)}")
        self.outcomes[:] = [outcome for outcome in self.outcomes if outcome.question != question]

        def decorate(body: Callable[..., None]) -> Callable[..., None]:
            @functools.wraps(body)
            def run(*args: Any, **kwargs: Any) -> None:
                outcome = Outcome(question, False, "the check was interrupted", device=device_label())
                outcome.section = f"“{read}” in the chapter {self.chapter}"
                self.outcomes.append(outcome)
                self._run(body, args, kwargs, outcome)
                if not outcome.passed:
                    message = f"{question} ({outcome.device}): {outcome.message}"
                    raise CheckFailed(message, outcome.cause, outcome.section)
                print(f"✓ {question} ({outcome.device}): {outcome.message}")

            return run

        return decorate

    def _run(self, body: Callable[..., None], args: Any, kwargs: Any, outcome: Outcome) -> None:
        """Fill in `outcome`. No exception gets out, because its frames would hold the answer's tensors."""
        self._instruments.restore()
        with isolation.quiet_stderr(), isolation.standard_settings(), isolation.tidy_memory():
            assertions.recorded = outcome.figures
            try:
                body(*args, **kwargs)
                outcome.passed = True
                outcome.message = "; ".join(map(str, outcome.figures)) or "the results are right"
            except (Exception, SystemExit) as error:
                _explain(error, inspect.unwrap(body).__code__.co_filename, outcome)
            finally:
                assertions.recorded = None
                if replaced := self._instruments.restore():
                    outcome.passed, outcome.failed_figure = False, None
                    outcome.message = f"the answer replaced {replaced[0]}, so nothing could be measured"
                    outcome.cause = "an answer has to leave PyTorch's counters and the checks as they are"

    def score(self) -> None:
        """Print the points that the visible checks gave when they last ran, and what to hand in."""
        earned = 0.0
        for question, points in self.points.items():
            results = [outcome for outcome in self.outcomes if outcome.question == question]
            passed = bool(results) and all(outcome.passed for outcome in results)
            earned += points * passed
            state = "passed" if passed else "failed" if results else "check not run yet"
            if results and results[-1].message == _UNANSWERED:
                state = _UNANSWERED
            print(f"{'✓' if passed else '✗'} {question:<28}{points * passed:g} / {points:g}  {state}")
        print(f"\nVisible score: {earned:g} of {sum(self.points.values()):g} ({device_label()}).")
        print("Grading runs the same checks on other sizes too, and a person marks your written answer.")
        print(f"Hand in this notebook as {self.name}.ipynb. On Colab: File > Download > Download .ipynb.")


def _explain(error: BaseException, test_file: str, outcome: Outcome) -> None:
    """Put an exception into words, with the student's own lines and none of the test's."""
    if isinstance(error, CheckFailed):
        outcome.message, outcome.cause, outcome.failed_figure = error.message, error.cause, error.figure
    elif isinstance(error, CapLifted):
        outcome.message, outcome.cause = str(error), "the answer has to work within the cap it is given"
    elif isinstance(error, CardTooSmall):
        outcome.message, outcome.judged = str(error), False
    elif isinstance(error, NotImplementedError) and not error.args:
        outcome.message = _UNANSWERED
        outcome.cause = "`raise NotImplementedError()` is still there, or the answer's cell was not run again"
    else:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if f.filename != test_file and not f.filename.startswith(_LIBRARIES)]
        lines = [f"\n  in {frame.name}, line {frame.lineno}: {frame.line}" for frame in own[-3:]]
        outcome.error = type(error).__name__
        outcome.message = f"{outcome.error}: {str(error)[:400]}" + "".join(lines)
        if isinstance(error, torch.OutOfMemoryError):
            outcome.cause = "the answer needs more memory than there is, and did not recover from the error"
        elif isinstance(error, NameError):
            outcome.cause = "a cell above has not been run, or a name is misspelt"
        else:
            outcome.cause = "an error in the line shown" if own else "the answer is not of the form asked for"
