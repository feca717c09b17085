"""Loads the stand-in CUDA runtime, and gives Python its side of `native/runtime.h`."""

import ctypes
import threading
from ctypes import c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p

from ...errors import WillItFitError
from ...machine import TorchBuild
from ..cards import Card
from . import build

_ALLOCATION_REPORT = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"  # see native/blocks.c


class _Card(ctypes.Structure):
    _fields_ = [
        ("name", c_char * 64),
        ("total_bytes", c_size_t),
        ("context_bytes", c_size_t),
        ("major", c_int),
        ("minor", c_int),
        ("sm_count", c_int),
        ("cuda_version", c_int),
    ]


class _Thread(ctypes.Structure):
    _fields_ = [("in_operator", c_int), ("last_error", c_int), ("next_count", c_int64), ("refused", c_char_p)]


class _PerThread(threading.local):
    def __init__(self, library: ctypes.CDLL) -> None:
        library.wif_thread.restype = c_void_p
        self.state = _Thread.from_address(library.wif_thread())


class Runtime:
    """The loaded library. Loading it before torch makes its functions win over NVIDIA's."""

    def __init__(self, card: Card, torch: TorchBuild) -> None:
        self.torch = torch
        self.folder = build.runtime_folder(torch)
        try:
            # PyDLL keeps the GIL during a call: these calls are too short to be worth releasing it.
            self.library = library = ctypes.PyDLL(str(self.folder / build.CUDA_LIBRARY), ctypes.RTLD_GLOBAL)
            ctypes.CDLL(str(self.folder / build.NVML_LIBRARY))
        except OSError as error:
            raise WillItFitError(
                f"the virtual GPU could not be loaded ({error}): delete {self.folder}, "
                "or set WILLITFIT_CACHE to a folder from which programs may run"
            ) from None
        self.become(card)
        if not library.wif_open_arena():
            raise WillItFitError(
                "the virtual GPU needs address space (not RAM) of twice the card's memory, "
                "and this process may not have it: lift the limit with `ulimit -v unlimited`"
            )
        self.arena_start, self.arena_end = (c_size_t * 2).in_dll(library, "wif_arena")
        self.thread = _PerThread(library)
        self.written_bytes = c_size_t.in_dll(library, "wif_written_bytes")
        self.skipped_blocks = c_size_t.in_dll(library, "wif_skipped_blocks")
        self.is_skipped = ctypes.PYFUNCTYPE(c_int, c_void_p, c_size_t)(("wif_is_skipped", library))
        self.growth = ctypes.PYFUNCTYPE(c_size_t, c_void_p, c_size_t)(("wif_growth", library))
        self.skip = ctypes.PYFUNCTYPE(None, c_void_p, c_size_t)(("wif_skip", library))
        self.zero = ctypes.PYFUNCTYPE(None, c_void_p, c_size_t)(("wif_zero", library))
        self.wrote = ctypes.PYFUNCTYPE(None, c_void_p, c_size_t, c_int)(("wif_wrote", library))

    def become(self, card: Card) -> None:
        self.card = card
        major, minor = map(int, str(self.torch.cuda).split(".")[:2])
        fields = vars(card) | {"name": card.name.encode()[:63], "cuda_version": 1000 * major + 10 * minor}
        for name, value in fields.items():
            setattr(_Card.in_dll(self.library, "wif_card"), name, value)

    def has_been_used(self) -> bool:
        """PyTorch remembers a card's properties, so from then on it cannot become another."""
        return bool(
            c_int.in_dll(self.library, "wif_card_was_described") or self.library.wif_context_is_open()
        )

    def connect_profiler(self) -> None:
        """Once torch is loaded, pass on to its profiler the reports that we intercept."""
        report = getattr(ctypes.CDLL(str(self.torch.folder / "lib" / "libc10.so")), _ALLOCATION_REPORT)
        c_void_p.in_dll(self.library, "wif_profiler_report").value = ctypes.cast(report, c_void_p).value


_loaded: list[Runtime] = []


def load(card: Card, torch: TorchBuild) -> Runtime:
    _loaded.append(Runtime(card, torch))
    return _loaded[0]


def attached_card() -> Card | None:
    return _loaded[0].card if _loaded else None


def loaded() -> Runtime:
    """The runtime of this process. The modules that use it are imported only after `load`."""
    return _loaded[0]
