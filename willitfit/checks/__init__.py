"""What a lab's checks are written with."""

from .assertions import (
    CheckFailed,
    Figure,
    as_count,
    as_number,
    assert_at_least,
    assert_at_most,
    assert_bytes,
    assert_close,
    assert_fits,
    assert_held,
    assert_peak,
    assert_runs,
    assert_runs_out,
    require,
)

__all__ = [
    "CheckFailed",
    "Figure",
    "as_count",
    "as_number",
    "assert_at_least",
    "assert_at_most",
    "assert_bytes",
    "assert_close",
    "assert_fits",
    "assert_held",
    "assert_peak",
    "assert_runs",
    "assert_runs_out",
    "require",
]
