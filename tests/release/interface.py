"""Prints the public interface of the checkout in the current folder, as JSON.

To pin a release, save the output as `tests/release/COMMIT/interface.json`.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import willitfit
from willitfit.cli import COMMANDS


def parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": repr(each.default)})
        for each in inspect.signature(function).parameters.values()
    ]


def members(cls):
    """A class's public attributes: the parameters of each method, and None for a field or property."""
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    assigned = re.findall(r"\bself\.(\w+)(?=[\w., ]*(?::[^=\n]+)? = )", inspect.getsource(cls))
    found = {name: getattr(cls, name, None) for name in [*fields, *assigned, *dir(cls)]}
    return {
        name: parameters(value) if inspect.isfunction(value) else None
        for name, value in sorted(found.items())
        if not name.startswith("_")
    }


def library():
    reference = Path("book/reference.md").read_text()
    paths = re.findall(r"auto(?:function|class):: ([\w.]+)", reference)
    names = {}
    for path in [*paths, *(f"willitfit.{name}" for name in willitfit.__all__)]:
        value, short = pkgutil.resolve_name(path), path.rpartition(".")[2]
        if inspect.isclass(value):
            # The tools return the others, and where those are defined is private.
            built_by_users = short in willitfit.__all__ and not issubclass(value, Exception)
            names[short] = {"members": members(value)}
            names[short] |= {"parameters": parameters(value)} if built_by_users else {}
        else:
            names[path] = {"parameters": parameters(value)} if callable(value) else {}
    return names


def flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"willitfit.cli.{command}").add_arguments(parser)
    positions = iter(range(len(parser._actions)))
    return {
        flag: {
            "takes": action.nargs,
            "required": action.required,
            "choices": action.choices and list(action.choices),
        }
        for action in parser._actions
        for flag in action.option_strings or [f"argument {next(positions) + 1}"]
    }


if __name__ == "__main__":
    willitfit.setup("t4", quiet=True)
    print(json.dumps({"library": library(), "commands": {name: flags(name) for name in COMMANDS}}, indent=1))
