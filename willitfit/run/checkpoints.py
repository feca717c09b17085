"""Keeps a real checkpoint from being lost to one whose values the virtual GPU never computed."""

import functools
import itertools
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import device
from .report import Details
from .when_imported import when_imported

# For each module, its function that saves. Both take the file second.
_SAVERS = {"torch": ("save", "f"), "safetensors.torch": ("save_file", "filename")}


def guard_saving(details: Details, started: float) -> None:
    """Copy a file from before `started` aside, when it is about to be overwritten with such values."""

    def guard(module: str, function: str, parameter: str) -> None:
        save: Callable[..., None] = getattr(sys.modules[module], function)

        @functools.wraps(save)
        def guarded(*args: Any, **kwargs: Any) -> None:
            details.habits.saved = True
            file = args[1] if len(args) > 1 else kwargs.get(parameter)
            is_unreal = device.activity().skipped or device.rank_count() > 1
            if is_unreal and isinstance(file, str | os.PathLike) and (copy := _keep(Path(file), started)):
                details.kept_files.append(
                    f"The script overwrote {file} with values that are not real. The old file is now {copy}."
                )
            save(*args, **kwargs)

        setattr(sys.modules[module], function, guarded)

    for module, (function, parameter) in _SAVERS.items():
        when_imported(module, functools.partial(guard, module, function, parameter))


def _keep(path: Path, started: float) -> Path | None:
    import fcntl

    if not (path := path.resolve()).is_file():
        return None
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # another trial may be about to overwrite it too
        if path.stat().st_ctime >= started:
            return None
        names = (path.with_name(f"{path.name}.kept{number or ''}") for number in itertools.count())
        copy = shutil.copy2(path, next(name for name in names if not name.exists()))
        path.touch()
    return Path(copy)
