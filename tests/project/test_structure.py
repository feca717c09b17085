"""Imports run one way, private PyTorch calls stay in their place, and the command line starts light."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import willitfit
from willitfit.cli import COMMANDS

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "willitfit"
MEASURING = ["measuring", "checks", "conduct", "isolation", "labs"]


def imports(path):
    """The absolute names that a file of the package imports, at any depth."""
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)


def offenders(paths, *forbidden):
    pattern = re.compile(rf"({'|'.join(map(re.escape, forbidden))})(\.|$)")
    return [(str(path), name) for path in paths for name in imports(path) if pattern.match(name)]


def test_only_the_command_line_knows_the_grader():
    library = [path for path in PACKAGE.rglob("*.py") if "cli" not in path.parts and path.stem != "__main__"]
    assert offenders(library, "willitfit_grader", "willitfit.cli", "nbgrader", "nbformat", "jupytext") == []
    assert offenders((ROOT / "autograder").rglob("*.py"), "willitfit.cli") == []
    lessons = [*ROOT.glob("book/*.md"), *ROOT.glob("solutions/*/*.py")]
    assert [path for path in lessons if re.search(r"(import|from) willitfit_grader", path.read_text())] == []


def test_measuring_does_not_know_the_virtual_gpu():
    paths = [
        path for name in MEASURING for path in [*PACKAGE.glob(f"{name}.py"), *PACKAGE.glob(f"{name}/*.py")]
    ]
    assert offenders(paths, "willitfit.virtual", "willitfit.device.is_virtual", "willitfit.display") == []


def test_the_virtual_gpu_does_not_know_measuring():
    above = [f"willitfit.{name}" for name in [*MEASURING, "display"]]
    assert offenders((PACKAGE / "virtual").rglob("*.py"), *above) == []


def test_the_virtual_gpu_needs_no_module_that_may_be_importing_torch():
    """It is installed in the middle of `import torch`, when the module that asked for torch is half made."""

    def loads_torch(path):
        return re.search(r"^(import|from) torch\b", path.read_text(), re.MULTILINE)

    waiting = [f"willitfit.{path.stem}" for path in PACKAGE.glob("*.py") if loads_torch(path)]
    assert "willitfit.torch_private" in waiting
    assert offenders((PACKAGE / "virtual").rglob("*.py"), *waiting) == []


def test_private_pytorch_calls_stay_in_their_place():
    def is_private(node):
        return isinstance(node, ast.Attribute) and re.fullmatch(
            r"torch(\.\w+)*\._[a-zA-Z]\w*", ast.unparse(node)
        )

    sources = [*PACKAGE.rglob("*.py"), *(ROOT / "autograder").rglob("*.py")]
    found = [
        (path.name, ast.unparse(node))
        for path in sources
        if path.name not in ("torch_private.py", "dynamo_private.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if is_private(node)
    ]
    assert found == []


def test_every_public_name_exists_and_is_not_a_module():
    assert [name for name in willitfit.__all__ if isinstance(getattr(willitfit, name), type(sys))] == []


@pytest.mark.parametrize("words", [["--version"], ["--help"], *([name, "--help"] for name in COMMANDS)])
def test_help_does_not_import_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "willitfit", *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "willitfit" in done.stdout
    assert not re.search(r"\| +(torch|nbgrader|matplotlib)$", done.stderr, re.MULTILINE)


def test_the_tests_for_a_real_gpu_load_on_a_machine_without_jupyter():
    absent = ["IPython", "ipykernel", "jupyter_client", "nbformat", "nbgrader", "jupytext"]
    program = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({absent}))\n"
        "sys.exit(pytest.main(['tests/gpu', '--collect-only', '-q', '-p', 'no:cacheprovider']))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
