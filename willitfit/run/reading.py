"""What the script's text says before it runs: what it imports, and where it evaluates or saves."""

import ast
import functools
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..errors import WillItFitError
from .script import find_module

CANNOT_WORK = {
    "vllm": "vLLM takes a fixed share of the card (gpu_memory_utilization) in processes of its own",
    "sglang": "SGLang takes a fixed share of the card (mem_fraction_static) in processes of its own",
    "tensorrt_llm": "TensorRT-LLM allocates outside PyTorch",
    "llama_cpp": "llama.cpp allocates outside PyTorch",
    "ollama": "Ollama runs its models in a server of its own",
}
# After such a statement, an import may not do what it would have done before.
_STEERS_IMPORTS = re.compile(
    r"environ\[.*\] *[|+]?= |environ\.(update|setdefault|pop)|environ \|=|putenv|load_dotenv|"
    r"sys\.path\.insert|sys\.path(\[.*\])? = |sys\.modules\[.*\] = "
)
_SETS_A_VARIABLE = re.compile(
    r"os\.environ\['(\w+)'\] = '([^'\\]*)'|os\.environ\.setdefault\('(\w+)', '([^'\\]*)'\)"
)
_LATER_WORK = {
    "evaluation": re.compile(r"eval\w*|\w+_eval\w*|valid(ate|ation)\w*|test|predict|generate"),
    "saving": re.compile(r"save\w*|push_to_hub|merge_and_unload"),
}


def _parse(source: bytes) -> ast.Module:
    """A mistake in the script is for Python to report, when it runs."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _imported(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom) and not statement.level:
        return [str(statement.module)]
    return []


def refuse_what_cannot_work(source: bytes, command: str) -> None:
    """`command` is the module or program that was named, such as "vllm"."""
    names = [command, *(name for statement in _parse(source).body for name in _imported(statement))]
    for name in names:
        if why := CANNOT_WORK.get(name.partition(".")[0]):
            raise WillItFitError(f"this job cannot be measured: {why}")


def opening_statements(source: bytes, folder: str) -> tuple[list[str], bool]:
    """The script's imports of installed libraries, which can be done once for all its runs.

    The variables that it sets among them come too, in their order. The list ends at the first
    statement that could change what an import does. The flag is whether there was none.
    """
    statements: list[str] = []
    for statement in _opening(source, folder, set()):
        if statement is None:
            return statements, False
        statements.append(statement)
    return statements, True


def _opening(source: bytes, folder: str, met: set[str]) -> Iterator[str | None]:
    for statement in _parse(source).body:
        text = ast.unparse(statement)
        if _SETS_A_VARIABLE.fullmatch(text):
            yield f"import os; {text}"
        elif _STEERS_IMPORTS.search(text):
            yield None
        for name in _imported(statement):
            spec = find_module(name.partition(".")[0], folder)
            if spec is None:
                yield None
            elif not is_users(spec.origin):
                if name.partition(".")[0] not in sys.stdlib_module_names:
                    yield text if isinstance(statement, ast.ImportFrom) else f"import {name}"
            else:  # the user's own code may read the arguments, so only its imports are done early
                for module in (spec, find_module(name, folder)):
                    path = module.origin if module else None
                    if path and path.endswith(".py") and path not in met:
                        met.add(path)
                        yield from _opening(Path(path).read_bytes(), folder, met)


def is_users(path: str | None) -> bool:
    """Whether a module's file belongs to the user's project, and not to Python or an installed library."""
    return path is None or not (path in ("built-in", "frozen") or path.startswith(_library_folders()))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    """Python's own folder, and each folder on the path in which packages have been installed."""
    installed = (entry for entry in sys.path[1:] if any(Path(entry).glob("*.dist-info")))
    return tuple(
        f"{folder}/" for folder in [sysconfig.get_path("stdlib"), Path(__file__).parents[1], *installed]
    )


def later_work(source: bytes) -> dict[str, int]:
    """The first line that seems to ask for evaluation, and the first that seems to save."""
    lines: dict[str, int] = {}
    for node in ast.walk(_parse(source)):
        if isinstance(node, ast.Call):
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        elif isinstance(node, ast.keyword) and node.arg == "eval_dataset":
            name = "eval"
        else:
            continue
        for work, pattern in _LATER_WORK.items():
            if pattern.fullmatch(name):
                lines[work] = min(lines.get(work, node.lineno), node.lineno)
    return lines
