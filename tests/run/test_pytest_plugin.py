"""A memory budget in an ordinary pytest suite, whose modules import torch at the top."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest, torch, willitfit
willitfit.setup("l4")

@pytest.mark.parametrize("count", [2**27, 2**29])
def test_budget(count):
    with willitfit.sizes_only(), willitfit.measure() as step:
        torch.empty(count, device="cuda")
    willitfit.assert_peak(step, "1GiB")
"""


def pytest_in(folder, *options):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WILLITFIT_INH")}
    environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "willitfit.pytest_plugin", *options]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_card_is_in_place_before_conftest_imports_torch(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nwillitfit_gpu = l4")
    (tmp_path / "conftest.py").write_text("import torch")
    (tmp_path / "test_budget.py").write_text(TESTS)
    printed = pytest_in(tmp_path).stdout
    assert "GPU: virtual NVIDIA L4" in printed and "1 failed, 1 passed" in printed and "2.00 GiB" in printed


def test_it_does_nothing_unasked_and_names_a_wrong_card(tmp_path):
    (tmp_path / "test_plain.py").write_text("import willitfit\ndef test(): assert not willitfit.is_virtual()")
    assert pytest_in(tmp_path).returncode == 0
    assert "no virtual GPU called 'v9'" in pytest_in(tmp_path, "--willitfit-gpu", "v9").stderr
