"""Reads the figures out of an out-of-memory message, in any of the wordings that PyTorch has used."""

import re
from dataclasses import dataclass

from ..errors import WillItFitError

MAX_CHARACTERS = 20_000_000
_SPAN = 2000  # one message is never longer, even with a line for each of eight processes

# All patterns read text in lower case with the white space taken out, so that no re-wrapping matters.
_SIZE = r"(\d{1,20}(?:\.\d{1,20})?)([kmgtpe]i?b|bytes?)"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# What a log, a launcher, pytest, a quotation or a box puts at the start of each line.
_MARGIN = re.compile(
    r"^(?:[ \t>#|│]|E |\[[^\]\n]{1,60}\]:?|\(\w+ pid=\d+\)|\d{4}-\d\d-\d\d[T ][\d:.,]+Z?)+", re.M
)
_START = re.compile(
    r"(?P<backend>cuda|hip|xpu|mps)(?:backend|error:|runtimeerror\(2\):)?_?outofmemory(?!error)"
    r"|(?P<library>cuda_error_out_of_memory|cudaerrormemoryallocation|cu(?:blas|dnn)_status_alloc_failed)"
    r"|(?P<host>defaultcpuallocator:(?:can'?tallocatememory|notenoughmemory))"
)
_FIGURES = {
    "requested_bytes": [f"triedtoallocate(?:morethan)?{_SIZE}"],
    "total_bytes": [
        f"totalcapaci?tyof{_SIZE}",
        f"{_SIZE}totalcapacity",
        f"maxallowed:{_SIZE}",
        f"devicelimit:{_SIZE}",
    ],
    "free_bytes": [f"{_SIZE}(?:is)?free", rf"free\(accordingtocuda\):{_SIZE}"],
    "allocated_bytes": [
        f"{_SIZE}(?:isallocatedbypytorch|alreadyallocated)",
        f"(?:mps|currently)allocated:{_SIZE}",
    ],
    "cached_bytes": [f"{_SIZE}(?:isreservedbypytorchbutunallocated|cached)"],
    "allowed_bytes": [f"{_SIZE}allowed"],
    "process_bytes": [f"thisprocesshas{_SIZE}"],
    "pool_bytes": [f"{_SIZE}allocatedinprivatepools"],
}


@dataclass(repr=False)
class Message:
    """The figures in one message. Whatever it does not give is None."""

    backend: str  #: "cuda", "hip", "xpu", "mps" or "host"
    requested_bytes: int | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    allocated_bytes: int | None = None
    cached_bytes: int | None = None  #: reserved by PyTorch, but in no tensor
    allowed_bytes: int | None = None  #: the cap on this process
    process_bytes: int | None = None  #: all that this process uses, the context included
    pool_bytes: int | None = None  #: allocated in the private pools of CUDA graphs


def _size(patterns: list[str], text: str) -> int | None:
    for pattern in patterns:
        if match := re.search(pattern, text):
            # Where PyTorch writes GB, as it did for Apple's GPUs, it means GiB.
            return round(float(match[1]) * 1024 ** "bkmgtpe".index(match[2][0]))
    return None


def _read_one(start: re.Match[str], text: str) -> Message:
    message = Message("host" if start["host"] else start["backend"] or "cuda")
    for name, patterns in _FIGURES.items():
        setattr(message, name, _size(patterns, text))
    if message.requested_bytes is None:  # the cudaMallocAsync allocator has a wording of its own
        message.requested_bytes = _size([f"requested:{_SIZE}"], text)
    reserved_bytes = _size([f"{_SIZE}reservedintotal"], text)
    if reserved_bytes is not None and message.allocated_bytes is not None:
        message.cached_bytes = max(0, reserved_bytes - message.allocated_bytes)
    return message


def read_message(text: str) -> Message:
    """Find the last message with figures in `text`, or else the last one without."""
    if len(text) > MAX_CHARACTERS:
        raise WillItFitError(f"that is over {MAX_CHARACTERS:,} characters: give only the end of the log")
    text = _COLOUR.sub("", text).replace("\\n", "\n").replace("\r", "\n")
    squeezed = re.sub(r"[\s│\u200b\ufeff]+", "", _MARGIN.sub("", text)).lower()
    squeezed = (
        squeezed.replace("allocationondevice", "cudaoutofmemory")
        if "wouldexceedallowed" in squeezed
        else squeezed
    )
    starts = list(_START.finditer(squeezed))[-100:]
    # A message whose first words were not copied still has its figures.
    if not starts and re.search(f"triedtoallocate{_SIZE}.{{0,12}}gpu", squeezed):
        squeezed = "cudaoutofmemory" + squeezed[squeezed.rindex("triedtoallocate") :]
        starts = list(_START.finditer(squeezed))[:1]
    if not starts:
        raise WillItFitError(
            "not an OOM message: expected text such as 'CUDA out of memory. Tried to allocate'"
        )
    stops = [start.start() for start in starts[1:]] + [len(squeezed)]
    messages = [
        _read_one(start, squeezed[start.end() : min(stop, start.end() + _SPAN)])
        for start, stop in zip(starts, stops, strict=True)
    ]
    # A traceback may end in a summary that cuts the message short, so the fullest one wins.
    return max(
        reversed(messages),
        key=lambda each: (each.requested_bytes is not None, each.allocated_bytes is not None),
    )
