"""What this machine has: a real GPU, and which torch. Nothing here imports torch or starts CUDA."""

import dataclasses
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

from .errors import WillItFitError

# Asked in another process, because one that has started the CUDA driver cannot fork.
_ASK_THE_DRIVER = """
import ctypes, sys
driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
device, name, version = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.c_int()
if not (driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0)):
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDriverGetVersion(ctypes.byref(version))
    print(f"gpu {version.value} {name.value.decode()}")
"""


@dataclasses.dataclass(frozen=True)
class RealGpu:
    """A card, and the newest major version of CUDA that its driver runs."""

    name: str
    cuda_major: int


def real_gpu() -> RealGpu | None:
    """The first GPU that CUDA can see, if there is one."""
    try:
        answer = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _ASK_THE_DRIVER], capture_output=True, text=True, timeout=120
        )
    except subprocess.TimeoutExpired:
        raise WillItFitError(
            "the NVIDIA driver did not answer: check `nvidia-smi`, or set WILLITFIT_GPU=t4 for a virtual GPU"
        ) from None
    found = re.search(r"^gpu (\d+) (.+)", answer.stdout, re.MULTILINE)
    return RealGpu(found[2].strip(), int(found[1]) // 1000) if found else None


def real_gpu_name() -> str | None:
    return gpu.name if (gpu := real_gpu()) else None


@dataclasses.dataclass(frozen=True)
class TorchBuild:
    """An installed torch. `cuda` is a version such as "12.8", or None in a build without CUDA."""

    folder: Path
    version: str
    cuda: str | None

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in re.findall(r"\d+", self.version)[:2])


def find_torch() -> TorchBuild:
    """The torch that `import torch` gives."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None or not (Path(spec.origin).parent / "version.py").exists():
        raise WillItFitError("PyTorch is not installed: run `pip install torch`")
    return read_torch(Path(spec.origin).parent)


def read_torch(folder: Path) -> TorchBuild:
    text = (folder / "version.py").read_text(encoding="utf-8")
    fields = dict(re.findall(r"""^(\w+)[^=\n]*= *['"](.*)['"]""", text, re.MULTILINE))
    return TorchBuild(folder, fields.get("__version__", "unknown"), fields.get("cuda"))


def require_torch_for(gpu: RealGpu) -> None:
    """Refuse a torch that would say only later, or only in a warning, that it cannot use this card."""
    torch, page = find_torch(), "https://pytorch.org/get-started/locally/"
    if not torch.cuda:
        raise WillItFitError(
            f"this machine has a {gpu.name}, but torch {torch.version} is built without CUDA: "
            f"install a CUDA build, as {page} describes"
        )
    # A driver runs every minor version of its own CUDA, but not the next major one.
    if int(torch.cuda.partition(".")[0]) > gpu.cuda_major:
        raise WillItFitError(
            f"this machine has a {gpu.name}, but its driver is for CUDA {gpu.cuda_major} and torch "
            f"{torch.version} is built for CUDA {torch.cuda}: update the driver, install a build for "
            f"CUDA {gpu.cuda_major} as {page} describes, or set WILLITFIT_GPU=t4 for a virtual GPU"
        )


def require_final_python() -> None:
    """Ubuntu 22.04's `python3.11` is a release candidate that lacks a function which torch calls."""
    if not hasattr(sys, "get_int_max_str_digits"):
        raise WillItFitError(
            f"torch cannot make an optimizer on Python {sys.version.split()[0]}: use 3.11.1 or later"
        )


def require_linux() -> None:
    if sys.platform != "linux":
        system, way_out = {
            "darwin": ("macOS", "a Linux container or virtual machine"),
            "win32": ("Windows", "WSL 2"),
        }.get(sys.platform, (sys.platform, "a Linux machine"))
        raise WillItFitError(
            f"the virtual GPU runs on Linux only, and this is {system}: "
            f"open the notebook on Colab with a GPU runtime, or use {way_out}"
        )
