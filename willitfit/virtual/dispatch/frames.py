"""Whose code is calling an operator: the user's, PyTorch's or another library's."""

import functools
import itertools
import re
import sys
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

_OURS = f"{Path(__file__).parents[2]}/"
_DISPATCH = f"{Path(__file__).parent}/"
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"
_GENERATES = re.compile(r"generat(e|ion)|greedy|(^|_)sample(_|$)")


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_dispatch(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_DISPATCH)


def caller() -> FrameType | None:
    """The frame that called the operator. Autograd's own thread may have none."""
    return next(itertools.filterfalse(_is_dispatch, outwards(sys._getframe(1))), None)


def is_inner_call() -> bool:
    """Whether the operator was called by another operator's kernel."""
    ours = itertools.takewhile(_is_dispatch, outwards(sys._getframe(1)))
    return sum(frame.f_code.co_name == "wrapper" for frame in ours) > 1


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def users_line(frame: FrameType | None) -> FrameType | None:
    """The innermost frame of the user's own code, or else the innermost of all.

    In the backward pass that is the line at which the main thread waits.
    """
    # A frame that held a reference to itself would keep its callers' tensors alive.
    is_main = threading.current_thread() is threading.main_thread()
    main = None if is_main else sys._current_frames().get(threading.main_thread().ident or 0)
    stack = [*outwards(frame), *outwards(main)]
    return next(itertools.filterfalse(is_library, stack), frame or main)


def is_library(frame: FrameType) -> bool:
    return _is_library(frame.f_code.co_filename, module_of(frame).partition(".")[0])


@functools.lru_cache(4096)
def _is_library(file: str, package: str) -> bool:
    if file.startswith((_OURS, _STANDARD_LIBRARY, "<frozen")) or package == "torch":
        return True
    # An installed package has its record beside it, in whichever folder it was put.
    folder, found, _ = file.rpartition(f"/{package}/")
    return "-packages/" in file or bool(found and any(Path(folder).glob("*.dist-info")))


def generates(frame: FrameType | None) -> bool:
    """Whether this is a loop that generates text, going by its name."""
    return frame is not None and (
        module_of(frame).startswith("transformers.generation")
        or bool(_GENERATES.search(frame.f_code.co_name))
    )
