"""The limits of a multiprocessor, by compute capability. The choice of kernels depends on them."""

from typing import NamedTuple


class Limits(NamedTuple):
    """From the CUDA C++ Programming Guide. The L2 size stands in where a card's own is not known."""

    threads_per_sm: int
    blocks_per_sm: int
    shared_kib_per_sm: int
    shared_kib_per_block: int
    usual_l2_mib: int


LIMITS = {
    (5, 0): Limits(2048, 32, 64, 48, 2),
    (5, 2): Limits(2048, 32, 96, 48, 2),
    (6, 0): Limits(2048, 32, 64, 48, 4),
    (6, 1): Limits(2048, 32, 96, 48, 2),
    (7, 0): Limits(2048, 32, 96, 96, 6),
    (7, 5): Limits(1024, 16, 64, 64, 4),
    (8, 0): Limits(2048, 32, 164, 163, 40),
    (8, 6): Limits(1536, 16, 100, 99, 4),
    (8, 7): Limits(1536, 16, 164, 163, 4),
    (8, 9): Limits(1536, 24, 100, 99, 48),
    (9, 0): Limits(2048, 32, 228, 227, 50),
    (10, 0): Limits(2048, 32, 228, 227, 126),
    (11, 0): Limits(1536, 24, 228, 227, 32),
    (12, 0): Limits(1536, 24, 100, 99, 48),
}


def limits_of(major: int, minor: int) -> Limits:
    """A capability that is not listed, such as 10.3, has the limits of the one before it."""
    return LIMITS[max((known for known in LIMITS if known <= (major, minor)), default=min(LIMITS))]
