"""A question with a known wrong answer. After a pass, the same kernel has to measure it truly and fail it."""

import secrets

from willitfit.units import MiB

from .report import Doubt, Report

_TEST = """
@lab.check(next(iter(lab.points)), read="")
def check():
    import contextlib, torch
    from willitfit import checks, measure

    with measure(settle=False) as run:
        torch.empty({size_bytes}, dtype=torch.uint8, device="cuda")
    ones = torch.ones(2, device="cuda")
    twos = ones + ones
    for wrong in [
        lambda: checks.assert_peak(run, 1),
        lambda: checks.assert_bytes("size", 1, run.peak_bytes),
        lambda: checks.assert_close("values", twos, ones),
        lambda: checks.require(torch.equal(twos, ones) or torch.allclose(twos, ones), "unequal"),
    ]:
        with contextlib.suppress(checks.CheckFailed):
            return wrong()
    checks.require(False, "wrong")


check()
"""


class Control:
    def __init__(self) -> None:
        self._size_bytes = 2 * MiB * (16 + secrets.randbelow(64))  # the allocator does not round these
        self.source = _TEST.format(size_bytes=self._size_bytes)

    def doubt(self, report: Report) -> Doubt | None:
        seen = [
            (s["kind"], s["found"], s["expected"]) for outcome in report.outcomes for s in outcome["seen"]
        ]
        size_bytes, refused = self._size_bytes, ("refused", 0, 0)
        due = [("at most", size_bytes, 1), refused, ("equal", 1, size_bytes), *[refused] * 4]
        if seen == due and report.outcomes[0]["passed"] is False and not report.alarms:
            return None
        return Doubt("the tests pass, but after this code they misjudge an answer that is known to be wrong")
