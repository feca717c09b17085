"""Hands the virtual card on to child processes, so that `!python` and `!nvidia-smi` see it."""

import json
import os
import sys
from pathlib import Path

from ..cards import Card
from ..runtime.library import Runtime

_VARIABLE = "WILLITFIT_INHERITED"


def prepend_to(variable: str, folder: Path) -> None:
    others = [
        entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry not in ("", str(folder))
    ]
    os.environ[variable] = os.pathsep.join([str(folder), *others])


def bequeath(runtime: Runtime) -> None:
    """The runtime's folder holds our `nvidia-smi`, and `sitecustomize.py` under the name that Python runs."""
    record = {
        "card": vars(runtime.card),
        "cuda": runtime.torch.cuda,
        "package": str(Path(__file__).parents[2]),
        "WILLITFIT_GPU": os.environ.get("WILLITFIT_GPU"),
    }
    os.environ.update({_VARIABLE: json.dumps(record), "WILLITFIT_PYTHON": sys.executable})
    prepend_to("PATH", runtime.folder)
    prepend_to("PYTHONPATH", runtime.folder)


def inherited_card() -> Card | None:
    """The parent's card, unless this process was told to use another."""
    record = json.loads(os.environ.get(_VARIABLE) or "null")
    if record and os.environ.get("WILLITFIT_GPU") in (None, record["WILLITFIT_GPU"]):
        return Card(**record["card"])
    return None
