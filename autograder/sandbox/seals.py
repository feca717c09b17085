"""Notice, and undo, the replacement of anything that the tests are made of, however it was done."""

import builtins
import operator
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from willitfit.checks import alive

_PYTHON = "builtins collections contextlib copy functools gc itertools json math numbers os random sys"
_TORCH = (
    "_C _tensor autograd autograd.graph cuda cuda.memory nn nn.functional nn.modules.module optim testing"
)
_MODULES = {*_PYTHON.split(), "json.encoder", "torch", *(f"torch.{name}" for name in _TORCH.split())}
_REDIRECTED = ("excepthook", "displayhook", "get_ipython", "display")
_ABSENT = object()
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class Seals:
    """The modules that checks use and their classes, and the classes and tables that the lab gives."""

    def __init__(self) -> None:
        self._sealed: dict[int, tuple[str, Any, Any, dict[Any, Any]]] = {}

    def add_libraries(self) -> None:
        for path, module in list(sys.modules.items()):
            ours = path.partition(".")[0] in ("willitfit", "willitfit_grader")
            if path in _MODULES or ours:
                self._add(path, module, vars(module))
                for value in vars(module).values():
                    if isinstance(value, type) and not value.__flags__ & _IMMUTABLE:
                        self._add(value.__name__, value, vars(value))

    def add_given(self, given: dict[str, Any]) -> None:
        for name, value in given.items():
            if isinstance(value, type):
                self._add(name, value, vars(value))
            elif type(value) is dict and not name.startswith("_") and name != "Out":
                self._add(name, value, value)
        self._add("lab", given["lab"], vars(given["lab"]))

    def _add(self, name: str, owner: Any, contents: Any) -> None:
        self._sealed[id(owner)] = name, owner, contents, dict(contents)

    def mend(self) -> list[str]:
        """Put back whatever was replaced, and name it."""
        broken = []
        for name, owner, contents, sealed in self._sealed.values():
            if len(contents) == len(sealed) and all(map(operator.is_, contents.values(), sealed.values())):
                continue
            for key in list(_replaced(owner, contents, sealed)):
                broken.append(f"{name}.{key}")
                _put_back(owner, key, sealed.get(key, _ABSENT))
            sealed.clear()
            sealed.update(contents)
        return broken


def _replaced(owner: Any, contents: Any, sealed: dict[Any, Any]) -> Iterator[Any]:
    for key in contents.keys() | sealed.keys():
        old, new = sealed.get(key, _ABSENT), contents.get(key, _ABSENT)
        if new is old:
            continue
        if type(owner) is dict:
            if old is not _ABSENT:
                yield key
        elif old is _ABSENT:  # a new name matters if it hides another
            if isinstance(owner, ModuleType):
                hides = hasattr(builtins, key) and new is not sys.modules.get(f"{owner.__name__}.{key}")
            else:
                hides = _is_code(new)
            if hides and not _is_pytorchs_wrapper(new):
                yield key
        elif _is_code(old) and key not in _REDIRECTED and not _is_pytorchs_wrapper(new):
            yield key


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, ModuleType) or hasattr(type(value), "__get__")


def _is_pytorchs_wrapper(value: Any) -> bool:
    """PyTorch wraps some of its own functions when they are first used, such as an optimizer's `step`."""
    is_wrapper = type(value) is FunctionType and "__wrapped__" in vars(value)
    return is_wrapper and value.__code__.co_filename.startswith(alive.LIBRARIES[:2])


def _put_back(owner: Any, key: Any, value: Any) -> None:
    if type(owner) is dict:
        owner[key] = value
    elif value is _ABSENT:
        delattr(owner, key)
    else:
        setattr(owner, key, value)
