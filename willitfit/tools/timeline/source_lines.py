"""Finds, in a stack of calls, the line that a reader would hold responsible. It does not import torch."""

import functools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

_OURS = f"{Path(__file__).parents[2]}{os.sep}"
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_CELL = re.compile(r"<ipython-input-|.*[/\\]ipykernel_\d+[/\\]|.*[/\\]ipython-input-")
_LAUNCHERS = ("IPython", "ipykernel", "tornado", "traitlets")


class Source(NamedTuple):
    """A line outside PyTorch. If it is a library's, `caller` is the line of the user's that led there."""

    path: str = ""
    number: int = 0
    caller: str = ""

    @property
    def code(self) -> str:
        return linecache.getline(self.path, self.number).strip()


@functools.cache
def _holds_packages(folder: str) -> bool:
    return any(Path(folder).glob("*.dist-info"))


def _installed_name(path: str) -> str | None:
    """The path within site-packages, or within a folder on the path that `pip install --target` filled."""
    if _INSTALLED.match(path):
        return _INSTALLED.sub("", path)
    for folder in filter(None, sys.path[1:]):
        start = os.path.join(os.path.abspath(folder), "")
        if path.startswith(start) and _holds_packages(folder):
            return path.removeprefix(start)
    return None


def is_installed(path: str) -> bool:
    """Whether a file is Python's, ours or an installed package's, and so not the user's own."""
    return (
        path.startswith((_OURS, sysconfig.get_path("stdlib") + os.sep)) or _installed_name(path) is not None
    )


@functools.cache
def _in_torch(folder: str = "") -> str:
    return os.path.join(sys.modules["torch"].__path__[0], folder, "")


@functools.cache
def short_name(path: str) -> str:
    """`train.py`, `torchvision/models/resnet.py`, or `cell`."""
    return "cell" if _CELL.match(path) else _installed_name(path) or os.path.basename(path)


@functools.cache
def _owner(path: str) -> str:
    if path.startswith((_OURS, _in_torch(), "<frozen")):
        return "plumbing"
    if name := _installed_name(path):
        return "plumbing" if name.startswith(_LAUNCHERS) else "library"
    return "plumbing" if is_installed(path) else "user"


def builds_module(frames: list[dict[str, Any]]) -> bool:
    """Whether a stack, innermost first, is that of a layer making its weights or moving them to the GPU."""
    for frame in frames[:8]:
        if frame["filename"].startswith(_in_torch("nn")):
            return frame["name"] in ("__init__", "convert", "<lambda>")
    return False


def responsible(frames: Iterable[tuple[str, int]]) -> Source:
    """Choose among (path, line number) pairs, innermost first."""
    library = None
    for path, number in frames:
        owner = _owner(path)
        if owner == "user":
            return Source(*library, f"{short_name(path)}:{number}") if library else Source(path, number)
        if owner == "library" and library is None:
            library = (path, number)
    return Source(*library) if library else Source()
