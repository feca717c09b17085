"""Times `willitfit run` as its user waits for it: whole commands, by the wall clock, on two cores.

Each figure is the median of several rounds, and each round times every command once.
"""

import argparse
import ast
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from willitfit.units import GiB, format_bytes

SCRIPT = Path(__file__).parents[1] / "examples" / "train.py"
RUN = [sys.executable, "-m", "willitfit", "run", "--sizes-only", "--steps", "2"]
IMPORTS_TARGET, SEVERAL_TARGET, HOST_TARGET_BYTES = 1.25, 4, 3 * GiB
# The shapes of Llama 3 8B, built on the host in float32 and then moved, as scripts mostly do.
LARGE_MODEL = """
import torch
from torch import nn

def layer():
    return nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in SHAPES))

SHAPES = [(4096, 6144), (6144, 4096), (4096, 20480), (20480, 4096)]
model = nn.Sequential(nn.Embedding(128256, 4096), *(layer() for _ in range(32)), nn.Linear(4096, 128256))
assert sum(weight.numel() for weight in model.parameters()) > 8e9
model = model.to(torch.bfloat16).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
while True:
    model(torch.randint(128256, (1, 1024), device="cuda")).float().logsumexp(-1).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def cost_of(command: list[str]) -> tuple[float, float, int]:
    """Seconds by the wall clock, seconds of CPU, and the most RAM that one process held."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            output.seek(0)
            sys.exit(f"{command} failed:\n{output.read().decode()}")
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    statements = ast.parse(SCRIPT.read_text()).body
    imports = [ast.unparse(each) for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
    on_t4 = [*RUN, "--gpu", "t4"]
    commands = {
        "the script's imports": [sys.executable, "-c", "\n".join(imports)],
        "one run": [*on_t4, str(SCRIPT)],
        "--largest": [*on_t4, "--largest", str(SCRIPT), "--batch-size", "{}"],
        "--gpu all": [*RUN, "--gpu", "all", str(SCRIPT)],
        "--what-if": [*on_t4, "--what-if", str(SCRIPT)],
    }
    cost_of(commands["one run"])  # fills the disk's cache, and builds the virtual GPU if need be
    costs = [{name: cost_of(command) for name, command in commands.items()} for _ in range(rounds)]
    seconds = {name: statistics.median(each[name][0] for each in costs) for name in commands}

    print(f"ResNet-50 at batch 128, two steps in --sizes-only, on virtual GPUs; median of {rounds}")
    missed = False
    for name in commands:
        cpu_seconds = statistics.median(each[name][1] for each in costs)
        line = f"{name:<22}{seconds[name]:6.1f} s  ({cpu_seconds:4.1f} s of CPU)"
        if name != "the script's imports":
            base, target = ("one run", SEVERAL_TARGET)
            if name == "one run":
                base, target = "the script's imports", IMPORTS_TARGET
            ratio = seconds[name] / seconds[base]
            missed |= ratio > target
            line += f"  {ratio:.2f} times {base} (target {target})"
        print(line)

    with tempfile.TemporaryDirectory() as scratch:
        script, report = Path(scratch, "large.py"), Path(scratch, "report.json")
        script.write_text(LARGE_MODEL)
        host_bytes = cost_of([*RUN, "--gpu", "h100", "--json", str(report), str(script)])[2]
        peak = format_bytes(json.loads(report.read_text())["peak_allocated_bytes"])
    print(
        f"8B parameters, {peak} on a virtual H100: {format_bytes(host_bytes)} of host RAM "
        f"(target {format_bytes(HOST_TARGET_BYTES)})"
    )
    return missed or host_bytes > HOST_TARGET_BYTES


if __name__ == "__main__":
    sys.exit(main())
