"""Watches a whole script, from its first use of the GPU.

Not sooner: a script may set the allocator's options, choose a card or fork before it starts CUDA,
so we must neither import torch nor start CUDA for it.
"""

import functools
import mmap
import multiprocessing.process
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import WillItFitError
from ..import_hook import after_import
from .checkpoints import guard_torch_save
from .script import is_out_of_memory

if TYPE_CHECKING:
    from ..measuring.counters import Watch
    from ..tools.timeline.timeline import Timeline

# A child that has imported torch has worked for longer than this. `git` and `ldconfig` have not.
CHILD_CPU_SECONDS = 1.0


class StepsDone(SystemExit):
    """Unwinds the script after the last step wanted, past any `except Exception`."""


class Watcher:
    """`abandon` is called, and must not return, if the script catches `StepsDone` and trains on."""

    def __init__(self, max_steps: int | None, snapshot: Path | None, abandon: Callable[[], None]) -> None:
        self.seen: Watch | None = None  # None until the script uses the GPU
        self.timeline: Timeline | None = None
        self.no_timeline_because = ""
        self.kept_files: list[str] = []  # a sentence for each
        self.device = 0
        self.steps = 0
        self.stopped = False
        self.at_refusal_bytes: tuple[int | None, int | None] = None, None  # allocated and reserved
        self.thread_error, self.thread_ran_out = "", False
        self._from_forks = mmap.mmap(-1, 1)  # a byte that forked children share with us
        self.max_steps, self._snapshot, self._abandon = max_steps, snapshot, abandon
        self._process, self._recording = os.getpid(), ExitStack()
        self._loader_workers = self._other_children = 0
        self._child_seconds = _child_seconds()

    def arm(self) -> None:
        if "torch" in sys.modules:
            self._wait_for_cuda()
        else:
            after_import("torch", self._wait_for_cuda)
        self._count_children()
        print_error = threading.excepthook

        def note_error(details: threading.ExceptHookArgs) -> None:
            # The error itself is not kept: its frames hold the thread's tensors.
            if isinstance(details.exc_value, Exception):
                self.thread_error = details.exc_type.__name__
                self.thread_ran_out |= is_out_of_memory(details.exc_value)
            print_error(details)

        threading.excepthook = note_error

    def in_own_process(self) -> bool:
        """False in a child that the script has forked."""
        return os.getpid() == self._process

    def _wait_for_cuda(self) -> None:
        from .. import torch_private

        torch_private.after_cuda_starts(self._start)
        guard_torch_save(self.kept_files)

    def _start(self) -> None:
        if not self.in_own_process():
            self._from_forks[0] = 1
            return
        import torch

        from .. import torch_private
        from ..measuring import counters
        from ..tools.timeline.timeline import timeline

        self.device = torch.cuda.current_device()
        self.seen = self._recording.enter_context(counters.watch())

        def note_refusal(_size_bytes: int) -> None:
            self.at_refusal_bytes = counters.allocated_bytes(), torch.cuda.memory_reserved()

        torch_private.on_each_oom(note_refusal)
        try:
            recording = timeline(on_step=self._after_step, snapshot=self._snapshot)
            self.timeline = self._recording.enter_context(recording)
        except WillItFitError as error:
            self.no_timeline_because = str(error)

    def _after_step(self, steps: int) -> None:
        if not self.in_own_process():
            return
        self.steps = steps
        if self.stopped:
            self._abandon()
        if steps == self.max_steps:
            self.stopped = True
            raise StepsDone(0)

    def stop(self) -> None:
        self._recording.close()

    def _count_children(self) -> None:
        process_class: Any = multiprocessing.process.BaseProcess
        start = process_class.start

        @functools.wraps(start)
        def counted(process: Any) -> None:
            owner = getattr(getattr(process, "_target", None), "__module__", None) or ""
            if owner.startswith("torch.utils.data."):
                self._loader_workers += 1
            else:
                self._other_children += 1
            start(process)

        process_class.start = counted

    def fork_used_gpu(self) -> bool:
        return bool(self._from_forks[0])

    def had_children(self) -> bool:
        """Whether a child process may have used the GPU. A DataLoader's workers do not."""
        worked = _child_seconds() - self._child_seconds > CHILD_CPU_SECONDS
        return bool(self._other_children or (worked and not self._loader_workers))


def _child_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system
