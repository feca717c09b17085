"""What the grader tells the library, in one object.

In a student's notebook nobody is grading, and the defaults apply. The grader's kernel makes a `Grading`
and keeps it in force while it runs a lab. It cannot be an argument, because the lab's own cells make the
`Lab` and call the checks.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from .._support import frames
from ..measuring import counters


@dataclass
class Grading:
    variant: dict[str, Any] = field(default_factory=dict)  # becomes `Lab.variant`
    sizes_key: str = ""  # from the instructor's secret; `Lab.secret_size` draws from it
    sizes_place: int | None = None  # an index into the range of each hidden size, for `verify`
    cap_scale: float = 1.0  # `verify` moves the cap of `assert_fits`, to show that no verdict is a near thing
    own_folders: tuple[str, ...] = ()  # the grader's code, of which no student is shown a line
    inside_an_answer: Callable[[], bool] = bool  # a comparison that an answer makes is not the test's
    around_watch: Callable[[counters.Watch], AbstractContextManager[Any]] = nullcontext  # each measurement
    around_own_work: Callable[[], AbstractContextManager[Any]] = nullcontext  # our own use of the GPU

    def is_lesson_code(self, path: str) -> bool:
        """Whether a file or a cell was written by the student or by the lab's author."""
        return frames.is_users(path) and not path.startswith(self.own_folders)


_in_force = [Grading()]


def current() -> Grading:
    return _in_force[-1]


@contextmanager
def in_force(grading: Grading) -> Iterator[None]:
    _in_force.append(grading)
    counters.around_watch.append(grading.around_watch)
    counters.around_own_work.append(grading.around_own_work)
    try:
        # Outside a check, `measure` would register kernels for the operators whose work the grader counts.
        with counters.for_checks():
            yield
    finally:
        counters.around_own_work.remove(grading.around_own_work)
        counters.around_watch.remove(grading.around_watch)
        _in_force[:] = [each for each in _in_force if each is not grading]
