"""The tools in a new process, with no workspace yet: under `run` and `%load_ext`, and on other GPUs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from willitfit import GiB, MiB

ROOT = Path(__file__).parents[2]
IMPORTS = "import torch, willitfit\nfrom willitfit import MiB, budget, epochs, measure, status, timeline\n"
PRODUCT = """
def product():
    x = torch.ones(32, 32, device="cuda")
    with measure() as m:
        y = x @ x
    print("=", m.peak_bytes)
"""
IN_A_SHELL = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("%load_ext willitfit")
for cell in {cells!r}:
    shell.run_cell(cell)
"""
CASES = {
    "alone": PRODUCT + "product()",
    "epochs": PRODUCT + "for _ in epochs(1): product()",
    "timeline": PRODUCT + "with timeline(): product()",
    "budget": PRODUCT + "with budget('1GiB'): product()",
    "load_ext": IN_A_SHELL.format(cells=[IMPORTS + PRODUCT + "torch.cuda.init()", "product()"]),
    "cell magic": IN_A_SHELL.format(cells=[IMPORTS + PRODUCT + "torch.cuda.init()", "%%memory\nproduct()"]),
    "run": f"""
from willitfit.cli import main
open("product.py", "w").write({IMPORTS + PRODUCT + "product()"!r})
main(["run", "product.py"])
""",
    "no product": """
with budget("1GiB"), measure(), timeline() as t:
    for _ in (log := epochs(1)):
        x = torch.empty(1024, device="cuda")
    now = status()
sizes = [t.peak_bytes, log.rows[0].peak_bytes, now.allocated_bytes, torch.cuda.max_memory_allocated()]
print("=", [*sizes, now.reserved_bytes])
""",
    "first cell": IN_A_SHELL.format(
        cells=[IMPORTS + "torch.empty(MiB * 16, device='cuda')\ntorch.cuda.reset_peak_memory_stats()"]
    ),
    "own peak": """
with budget("2GiB"):
    z = torch.empty(2**28, device="cuda"); del z
print("=", torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
""",
    "h100": """
willitfit.setup("h100", quiet=True)
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False, device="cuda") for _ in range(2)))
with willitfit.sizes_only(), timeline() as t:
    y = model(torch.ones(8192, 1024, device="cuda"))  # the batch and each output are 32 MiB too
print("=", [t.peak_split[kind] // MiB for kind in ("workspace", "activations", "other")])
""",
    "two GPUs": """
with measure() as first, measure(device=1) as second, timeline(device="cuda:1") as t:
    a = torch.empty(20 * MiB, dtype=torch.uint8, device="cuda:0")
    torch.empty(60 * MiB, dtype=torch.uint8, device="cuda:1")
    torch.cuda.reset_peak_memory_stats(1)
    torch.cuda.set_device(1)
with budget(40 * MiB, device=0), measure(device=0) as capped, measure() as other:
    torch.empty(100 * MiB, dtype=torch.uint8, device="cuda:1")
    try:
        torch.empty(100 * MiB, dtype=torch.uint8, device="cuda:0")
    except torch.OutOfMemoryError:
        pass
tensors = [each.allocated_bytes - each.workspace_bytes for each in (status(device=0), status())]
sizes = [first.peak_bytes, second.peak_bytes, t.peak_bytes - t.peak_split["workspace"], *tensors]
print("=", [size // MiB for size in [*sizes, *capped.refused_bytes, other.peak_bytes]] + other.refused_bytes)
""",
}


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("first_use.py")],
        input=json.dumps({name: IMPORTS + source for name, source in CASES.items()}),
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        cwd=tmp_path_factory.mktemp("first_use"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return dict(part.split("\n", 1) for part in done.stdout.split("\n## ")[1:])


def answer(text):
    found = re.search(r"^= (.*)", text, re.M)
    assert found, text
    return json.loads(found[1])


@pytest.mark.parametrize("name", ["alone", "epochs", "timeline", "budget", "load_ext", "cell magic", "run"])
def test_the_first_product_measures_the_same_inside_any_tool(printed, name):
    assert answer(printed[name]) == 4096


def test_no_tool_shows_a_workspace_that_the_program_never_needed(printed):
    assert answer(printed["no product"]) == [4096, 4096, 4096, 4096, 2 * MiB]


def test_a_reset_hides_nothing_from_the_cell_that_starts_cuda(printed):
    assert "peak +64.00 MiB, held +0 B" in printed["first cell"]


def test_the_programs_own_peak_outlives_a_budget(printed):
    assert answer(printed["own peak"]) == GiB


def test_an_h100s_workspace_is_told_from_activations_of_the_same_size(printed):
    assert answer(printed["h100"]) == [32, 64, 32]


def test_each_gpu_has_its_own_figures(printed):
    assert answer(printed["two GPUs"]) == [20, 60, 60, 20, 0, 100, 100]
