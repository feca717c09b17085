"""Makes `native/cublaslt.c` the cuBLASLt that cuDNN finds, and leaves NVIDIA's in place for cuBLAS."""

import ctypes
import sys
from pathlib import Path

from ...machine import TorchBuild

FILE = "cublaslt.so"


def _name(torch: TorchBuild) -> str:
    return f"libcublasLt.so.{str(torch.cuda).partition('.')[0]}"


def link_flags(torch: TorchBuild, runtime: Path) -> list[str]:
    """cuBLAS asks its cuBLASLt for symbols of a version that has the library's name."""
    return [f"-Wl,-soname,{_name(torch)}", "-Wl,--default-symver", "-Wl,--no-as-needed", str(runtime)]


def load(torch: TorchBuild, folder: Path) -> bool:
    """Call this before torch is imported: of two libraries with one name, the first is found.

    From then on NVIDIA's can be had only by its path. If that is not known, this does nothing.
    """
    name = _name(torch)
    places = [
        torch.folder / "lib" / name
    ]  # in torch's own wheel; in NVIDIA's wheels; from conda or a toolkit
    for packages in (torch.folder.parent, *sys.path):
        places += Path(packages).glob(f"nvidia/*/lib/{name}")
    places += [Path(sys.prefix, "lib", name), Path("/usr/local/cuda/lib64", name)]
    nvidias = next(filter(Path.exists, places), None)
    if nvidias is None:
        return False
    ctypes.CDLL(str(folder / FILE))
    ctypes.CDLL(str(nvidias.absolute()), ctypes.RTLD_GLOBAL)
    return True
