"""Runs a file as `python FILE ARGS` would, and says how it ended."""

import builtins
import importlib.machinery
import os
import sys
import threading
import types
from dataclasses import dataclass
from pathlib import Path

from ..errors import WillItFitError


@dataclass
class Ending:
    """`error` is what ended the script, unless it ran to its last line or exited with 0."""

    exit_status: int = 0
    error: BaseException | None = None


def read_script(path: str) -> bytes:
    if path.endswith(".ipynb"):
        raise WillItFitError(
            f"{path} is a notebook: export it as a .py file, or use `%%memory --timeline` in its cells"
        )
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise WillItFitError(f"cannot read the script {path}: {error.strerror}") from None


def run_as_main(source: bytes, path: str, arguments: list[str]) -> Ending:
    """Run the script in this process. Its module stays in place, for pickle and its `atexit` functions."""
    file = os.path.abspath(path)
    module = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", file)
    vars(module).update(__file__=file, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"], sys.argv = module, [path, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    try:
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except SystemExit as error:
        status = 0 if error.code is None else error.code
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
        return Ending(int(status), error if status else None)
    except BaseException as error:
        assert error.__traceback__
        frames = error.__traceback__.tb_next  # all but this function's own
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return Ending(130 if isinstance(error, KeyboardInterrupt) else 1, error)
    return Ending()


def wait_for_threads() -> None:
    """A script is not over until its threads are. An idle pool's threads end only with the interpreter."""

    def is_working(thread: threading.Thread) -> bool:
        owner = getattr(getattr(thread, "_target", None) or thread, "__module__", None) or ""
        return not (thread.daemon or thread is threading.current_thread() or owner.startswith("concurrent."))

    while working := list(filter(is_working, threading.enumerate())):
        working[0].join()


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the GPU's memory ran out, in this error or in one that led to it."""
    torch, met = sys.modules.get("torch"), set()
    while torch and error is not None and id(error) not in met:
        # Outside the allocator, the error is CUDA's or a library's own.
        signs = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")
        if isinstance(error, torch.OutOfMemoryError):
            return True
        if isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs):
            return True
        met.add(id(error))
        error = error.__cause__ or error.__context__
    return False
