"""Attach a GPU before any test imports torch: a virtual T4, unless another is asked for."""

import os
import sys

import pytest

import willitfit
from willitfit.cli import find_grader

find_grader()
# Test modules import torch before pytest has read its options. The variable reaches child processes too.
if "--real-gpu" not in sys.argv:
    os.environ.setdefault("WILLITFIT_GPU", "t4")
willitfit.setup()


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="fail unless the tests run on a real card")


def pytest_configure(config):
    if config.getoption("--real-gpu") and willitfit.is_virtual():
        raise pytest.UsageError(f"these tests need a real card, and this is a {willitfit.device_label()}")
