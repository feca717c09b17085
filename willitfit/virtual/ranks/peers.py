"""Whether other processes are there to meet this one. gloo works between real processes on one machine."""

import contextlib
import multiprocessing
import os
import socket
import time
import zlib

PATIENCE_SECONDS = 15.0
_announcements: list[socket.socket] = []


def are_coming(meeting_place: str, rank: int, size: int) -> bool:
    """A launcher vouches for its ranks. Ranks that were started by hand have a few seconds to appear."""
    # A name in Linux's abstract namespace leaves no file, and ends with its process.
    names = [f"\0willitfit-{zlib.crc32(meeting_place.encode())}-{peer}" for peer in range(size)]
    _announcements.append(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    with contextlib.suppress(OSError):  # this process has announced itself for an earlier group
        _announcements[-1].bind(names[rank])
    del names[rank]
    has_launcher = multiprocessing.parent_process() or multiprocessing.active_children()
    if has_launcher or "TORCHELASTIC_RUN_ID" in os.environ:
        return True
    deadline = time.monotonic() + PATIENCE_SECONDS
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as visitor:
        while all(map(visitor.connect_ex, names)):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    return True
