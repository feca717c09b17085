"""The workspaces of NVIDIA's libraries: which the virtual GPU could not have. Reading this needs no torch.

A library asks PyTorch's allocator for a workspace during a call, so it counts toward the peak. cuBLAS's are
PyTorch's own choice, and cuDNN plans its own for a description of the card (`native/cudnn_plans.c`).
"""

import ctypes
import sys

from ..units import MiB
from . import state
from .runtime import cublaslt, library

_UNKNOWNS = {
    "unplanned": (
        "cuDNN's workspaces are missing, so the peak may be too low: this cuDNN could not plan without a "
        "GPU. That takes cuDNN 9.8 or later and cuBLASLt, as pip installs them with torch."
    ),
    "legacy_convolutions": (
        "The workspaces of convolutions are missing, so the peak may be too low: cuDNN can plan them "
        "without a GPU only if TORCH_CUDNN_V8_API_DISABLED is not set."
    ),
    "trials": (
        "cudnn.benchmark is on. The spike of its trial is included, but the winner is unknown: a real GPU "
        "keeps the fastest engine, whose workspace may be as large as the trial's. This run kept cuDNN's "
        "first choice."
    ),
}


class _Workspaces(ctypes.Structure):
    """As in `native/workspaces.h`."""

    _fields_ = [(name, ctypes.c_int) for name in ("may_plan", "unplanned", "trials", "legacy_convolutions")]


def _native() -> _Workspaces:
    return _Workspaces.in_dll(library.loaded().library, "wif_workspaces")


def prepare_planning() -> None:
    """Call this between loading the runtime and importing torch."""
    runtime = library.loaded()
    _native().may_plan = cublaslt.load(runtime.torch, runtime.folder)


def unknowns() -> dict[str, str]:
    """A sentence for each kind of workspace that this process has used, and whose size is not known."""
    if library.attached_card() is None:
        return {}
    found = {name: sentence for name, sentence in _UNKNOWNS.items() if getattr(_native(), name)}
    if state.activity.recurrent_layers:
        found["recurrent"] = (
            "RNNs ran on PyTorch's own kernels. With cuDNN's, a real GPU needs another amount."
        )
    if state.activity.library_calls:
        found["libraries"] = "The workspaces of solvers and FFTs are missing."
    return found


def is_workspace_size(size_bytes: int) -> bool:
    """Whether a request that the allocator refused may have been for a convolution's workspace.

    PyTorch catches that error itself, and tries an engine that needs less. `size_bytes` is what the
    allocator's observers are told, which is rounded up to a segment. On a real card this is not known.
    """
    if library.attached_card() is None:
        return False
    spans = [(max(1, size_bytes - 2 * MiB + 1), size_bytes)]
    if size_bytes == 20 * MiB:
        spans.append((MiB + 1, 10 * MiB))
    has_workspace_between = library.loaded().library.wif_has_workspace_between
    return any(has_workspace_between(*map(ctypes.c_size_t, span)) for span in spans)


def cudnn_version() -> str | None:
    """The cuDNN that torch has loaded, such as "9.19.0". Its choice of engines differs between releases.

    This starts CUDA.
    """
    torch = sys.modules.get("torch")
    number = torch and torch.backends.cudnn.version()
    if not number:
        return None
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1_000)
    return f"{major}.{rest // 100}.{rest % 100}"
