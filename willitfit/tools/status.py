"""The status line: what PyTorch has allocated, what it has reserved, and what the driver sees."""

from contextlib import suppress
from dataclasses import dataclass

import torch

from ..display.barcharts import Bar, BarChart
from ..display.panel import Panel, View, measured_panel, source_label
from ..measuring import baseline
from ..measuring.call_counts import helper
from ..units import format_bytes


@dataclass(repr=False)
class Status(View):
    """Three views of one card, from the innermost out: allocated, reserved and used."""

    allocated_bytes: int  #: in live tensors
    reserved_bytes: int  #: taken from the card by PyTorch's allocator
    used_bytes: int  #: in use on the whole card, as NVML and nvidia-smi report it
    free_bytes: int
    total_bytes: int

    @property
    def cached_bytes(self) -> int:
        """Reserved, but in no tensor."""
        return self.reserved_bytes - self.allocated_bytes

    @property
    def context_bytes(self) -> int:
        """Used, but not by the allocator: the CUDA context, and any other process on the card."""
        return max(0, self.used_bytes - self.reserved_bytes)

    def bar(self, label: str) -> Bar:
        pieces = {
            "allocated": self.allocated_bytes,
            "cached": self.cached_bytes,
            "context": self.context_bytes,
        }
        used = f"{format_bytes(self.used_bytes)} of {format_bytes(self.total_bytes)}"
        return Bar(label, list(pieces.items()), used)

    def _line(self) -> str:
        names = ("allocated", "reserved", "used", "context")
        return ", ".join(f"{name} {format_bytes(getattr(self, f'{name}_bytes'))}" for name in names)

    def panel(self) -> Panel:
        return measured_panel(self._line(), BarChart([self.bar("used")]))

    def __repr__(self) -> str:
        return f"{self._line()} ({source_label(True).removeprefix('Measured on a ')})"


def _nvml_used_bytes() -> int | None:
    with suppress(ImportError):
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            # NVML numbers the cards in its own way and ignores CUDA_VISIBLE_DEVICES, so ask by UUID.
            uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
            card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            # Version 1 counts what the driver keeps for itself as used; version 2 and nvidia-smi do not.
            return int(pynvml.nvmlDeviceGetMemoryInfo(card, version=pynvml.nvmlMemory_v2).used)
    return None


@helper
def status() -> Status:
    """Read the card now. Without NVML, "used" is CUDA's own total minus free."""
    baseline.require_gpu()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    used_bytes = _nvml_used_bytes() or total_bytes - free_bytes
    return Status(
        torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), used_bytes, free_bytes, total_bytes
    )
