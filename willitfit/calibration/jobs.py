"""Runs each case and each lab in a process of its own, against the clock.

A job then starts with an empty allocator, and one that crashes, hangs or spoils the CUDA context
costs only what it has not yet sent. Importing torch takes seconds, so most jobs are forked from one
warm parent, which never starts CUDA itself.
"""

import contextlib
import ctypes
import importlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from .. import device
from ..virtual.cards import Card
from .records import Machine, Result

CASE_SECONDS = 30  # by its arithmetic, the slowest case that is recorded takes a T4 a third of this
GRACE_SECONDS = 10
OUT_OF_TIME = "its time ran out"
_T = TypeVar("_T")

# The caller's own settings would make figures that no replay could match.
_SETTINGS = (
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "TORCH_CUBLASLT_UNIFIED_WORKSPACE",
)


@dataclass(frozen=True)
class Job:
    kind: str  # "case" or "lab"
    name: str
    work: Callable[[], Iterator[Result]]
    env: dict[str, str] = field(default_factory=dict)
    ranks: int = 1
    card: Card | None = None  # a virtual card of its own, in place of the one that the other jobs get

    @property
    def forkable(self) -> bool:
        """Importing torch may read the allocator's settings, and count the cards."""
        return self.ranks == 1 and not any("ALLOC_CONF" in name for name in self.env)


@dataclass(frozen=True)
class Ended:
    """The last message of a job. `problem` is empty if it did all of its work."""

    name: str
    problem: str

    @property
    def out_of_time(self) -> bool:
        return self.problem.startswith(OUT_OF_TIME)


class _Failure(Exception):
    """A child process did not finish."""


def describe(card: Card | None, seconds: float) -> Machine | str:
    """What a fresh process finds when it uses the card (None: the real one), or why it cannot."""
    try:
        return list(_in_child("spawn", partial(_describe, card), seconds))[0]
    except _Failure as failure:
        return str(failure)


def run_jobs(jobs: list[Job], card: Card | None, deadline: float | None = None) -> Iterator[Result | Ended]:
    """Yield each result as soon as it exists. `deadline` is a `time.time()`."""
    left = list(jobs)

    def cold(chosen: list[Job]) -> Iterator[Result | Ended]:
        for job in chosen:
            yield from _run(job, card, "spawn", _seconds_for(job, left, deadline))
            left.remove(job)

    yield from cold([job for job in left if not job.forkable])
    if left and hasattr(os, "fork"):
        seconds = None if deadline is None else deadline - time.time() + GRACE_SECONDS
        # If this torch starts the driver while it is imported, no fork can use the card: go on without.
        with contextlib.suppress(_Failure):
            for message in _in_child("spawn", partial(_from_warm_parent, left, card, deadline), seconds):
                if isinstance(message, Ended):
                    left.pop(0)
                yield message
    yield from cold(left[:])


def _seconds_for(job: Job, left: list[Job], deadline: float | None) -> float | None:
    """The cases come first. The labs share what time remains, and each leaves its spare to the rest."""
    if deadline is None:
        return None
    remaining = deadline - time.time()
    return min(CASE_SECONDS, remaining) if job.kind == "case" else remaining / len(left)


def _attach(card: Card | None, ranks: int = 1) -> None:
    for name in _SETTINGS:
        os.environ.pop(name, None)
    # With this, torch.cuda.is_available() asks NVML and leaves the driver alone, so that forks work.
    if card is None:
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    device.setup(card, quiet=True, ranks=ranks if ranks > 1 else None)
    # A parent may have left the virtual runtime in this process, where it would pass for a driver.
    stand_in = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "wif_card")
    if card is None and (device.is_virtual() or stand_in):
        raise RuntimeError("the GPU that this process sees is a virtual one")


def _describe(card: Card | None) -> Iterator[Machine]:
    _attach(card)
    yield Machine.here()


def _warm_up() -> None:
    for module in ("torch", "torch._dynamo", "torchvision"):  # the first optimizer imports the second
        importlib.import_module(module)


def in_a_fork(function: Callable[[], _T]) -> _T:
    """For a job that needs several fresh processes. It must not have started CUDA itself."""
    _warm_up()
    (value,) = _in_child("fork", lambda: iter([function()]), None)
    return value


def _from_warm_parent(jobs: list[Job], card: Card | None, deadline: float | None) -> Iterator[Result | Ended]:
    _attach(card)
    _warm_up()
    list(_in_child("fork", partial(_describe, card), CASE_SECONDS))
    for index, job in enumerate(jobs):
        yield from _run(job, card, "fork", _seconds_for(job, jobs[index:], deadline))


def _run(job: Job, card: Card | None, method: str, seconds: float | None) -> Iterator[Result | Ended]:
    problem = ""
    try:
        yield from _in_child(method, partial(_work, job, card), seconds)
    except _Failure as failure:
        problem = str(failure)
    yield Ended(job.name, problem)


def _work(job: Job, card: Card | None) -> Iterator[Result]:
    _attach(job.card or card, job.ranks)
    os.environ.update(job.env)
    before = device.activity()
    for result in job.work():
        result.convolutions = (device.activity() - before).convolutions > 0
        before = device.activity()
        yield result


def _in_child(method: str, work: Callable[[], Iterator[Any]], seconds: float | None) -> Iterator[Any]:
    """Yield what `work` yields in a new process, which is gone, with its GPU memory, when this ends."""
    if seconds is not None and seconds <= 0:
        raise _Failure(f"{OUT_OF_TIME} before it began")
    leads_group = method == "spawn" and hasattr(os, "setpgid")
    context: Any = multiprocessing.get_context(method)
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_send, args=(work, writer, leads_group))
    child.start()
    writer.close()
    stop = None if seconds is None else time.monotonic() + seconds
    try:
        while reader.poll(None if stop is None else max(0, stop - time.monotonic())):
            try:
                message = reader.recv()
            except (EOFError, OSError):
                child.join(GRACE_SECONDS)
                raise _Failure(f"its process died with status {child.exitcode}") from None
            if message is None:
                return
            if isinstance(message, _Failure):
                raise message
            yield message
        raise _Failure(f"{OUT_OF_TIME} after {seconds:.0f} s")
    finally:
        if leads_group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with the job that it may have forked
        child.kill()
        child.join(GRACE_SECONDS)
        reader.close()


def _send(work: Callable[[], Iterator[Any]], writer: Any, leads_group: bool) -> None:
    if leads_group:
        os.setpgid(0, 0)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):  # cases print their figures, and PyTorch logs each OOM
        os.dup2(nowhere, descriptor)
    try:
        for message in work():
            writer.send(message)
    except Exception as error:
        first_line = (str(error).splitlines() or [""])[0]
        writer.send(_Failure(f"{type(error).__name__}: {first_line[:300]}"))
    else:
        writer.send(None)
