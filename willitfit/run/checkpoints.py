"""Keeps a real checkpoint from being lost to one whose values the virtual GPU never computed."""

import functools
import itertools
import os
import shutil
from pathlib import Path
from typing import Any

from .. import device


def guard_torch_save(notes: list[str]) -> None:
    """Once work has been skipped, copy an older file aside before `torch.save` overwrites it."""
    import torch

    save, seen = torch.save, set()

    @functools.wraps(save)
    def guarded(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, str | os.PathLike) and (path := Path(f).resolve()) not in seen:
            if path.is_file() and device.activity().skipped:
                names = (path.with_name(f"{path.name}.kept{number or ''}") for number in itertools.count())
                copy = shutil.copy2(path, next(name for name in names if not name.exists()))
                notes.append(f"The script overwrote {f} after work was skipped. The old file is now {copy}.")
            seen.add(path)
        save(obj, f, *args, **kwargs)

    torch.save = guarded
