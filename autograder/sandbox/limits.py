"""What a kernel may use, and the error for one that has been stopped."""

from dataclasses import dataclass

from willitfit.units import GiB, MiB


@dataclass(frozen=True)
class Limits:
    seconds: float = 30  # computing or sleeping; waiting for a busy core is free
    ram_bytes: int = 4 * GiB
    disk_bytes: int = 1 * GiB
    output_bytes: int = 128 * MiB
    processes: int = 32
    threads: int = 512


class Stopped(Exception):
    """The kernel is gone. `kind` is "time", "limit" or "crash".

    If the code may not be to blame, it is "machine", or "slow" for time spent in the virtual GPU.
    """

    def __init__(self, kind: str, cause: str) -> None:
        super().__init__(cause)
        self.kind = kind
