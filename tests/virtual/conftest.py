"""Ways to run a program in a process of its own, and to compare the virtual GPU with the CPU."""

import copy
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import willitfit

ROOT = Path(__file__).parents[2]

# Importing torch takes seconds, so one process does it and forks for each program.
FORKING_SERVER = """
import json, os, signal, sys, willitfit
willitfit.setup("t4", quiet=True)
import torch, torch._dynamo
from torch import nn
ORDERLY_EXIT = False
for line in sys.stdin:
    script, gpu, memory, options = json.loads(line)
    if not os.fork():
        for descriptor in (1, 2):
            os.dup2(os.open(f"{script}.{descriptor}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
        signal.alarm(600)
        willitfit.setup(gpu, memory, quiet=True, **options)
        exec(compile(open(script).read(), script, "exec"))
        if ORDERLY_EXIT:
            sys.exit()
        sys.stdout.flush()
        os._exit(0)  # taking torch apart would cost a second
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture(autouse=True)
def on_the_virtual_gpu():
    if not willitfit.is_virtual():
        pytest.skip("these tests are about the virtual GPU, and a real one was asked for")
    torch.manual_seed(0)


def plain_environment():
    """The environment of a process that has inherited no card."""
    environment = {k: v for k, v in os.environ.items() if k not in ("WILLITFIT_INHERITED", "WILLITFIT_GPU")}
    return environment | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def fresh_python(tmp_path):
    """Run a program in a new interpreter."""

    def run(program, **variables):
        command = [sys.executable, "-c", textwrap.dedent(program)]
        environment = plain_environment() | {name: str(value) for name, value in variables.items()}
        return subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=900
        )

    return run


@pytest.fixture(scope="session")
def forking_server():
    command, pipe = [sys.executable, "-c", FORKING_SERVER], subprocess.PIPE
    with subprocess.Popen(command, env=plain_environment(), stdin=pipe, stdout=pipe, text=True) as server:
        yield server


@pytest.fixture
def on_unused_card(forking_server, tmp_path):
    """Run a program that must succeed, with torch, nn and willitfit imported. Returns what it printed."""

    def run(program, gpu="t4", memory=None, **options):
        script = tmp_path / "program.py"
        script.write_text(textwrap.dedent(program))
        print(json.dumps([str(script), gpu, memory, options]), file=forking_server.stdin, flush=True)
        assert int(forking_server.stdout.readline()) == 0, Path(f"{script}.2").read_text()
        return Path(f"{script}.1").read_text()

    return run


@pytest.fixture
def same_as_cpu():
    """Assert that a function or module gives the CPU's results and gradients on the card."""

    def results(function, inputs, device):
        if isinstance(function, torch.nn.Module):
            function = copy.deepcopy(function).to(device)
        inputs = [x.to(device, copy=True).requires_grad_(x.is_floating_point()) for x in inputs]
        leaves = torch.utils._pytree.tree_leaves(function(*inputs))
        outputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        wanted = [x for x in (*inputs, *getattr(function, "parameters", list)()) if x.requires_grad]
        losses = [output.sin().sum() for output in outputs if output.requires_grad]
        grads = torch.autograd.grad(sum(losses), wanted, allow_unused=True) if losses else ()
        return outputs, grads, list(getattr(function, "buffers", list)())

    def check(function, *inputs):
        on_card, on_cpu = results(function, inputs, "cuda"), results(function, inputs, "cpu")
        assert on_card[0][0].is_cuda
        torch.testing.assert_close(on_card, on_cpu, check_device=False, rtol=1e-4, atol=1e-4)

    return check
