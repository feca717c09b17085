"""Other ways to run a notebook, for an answer that fails with only the statements that it names."""

from dataclasses import dataclass

from .dependencies import Statement


@dataclass
class Reading:
    """Another choice of statements that the student may have run before a test."""

    description: str
    statements: list[Statement]


def with_scratch(
    needs: list[Statement], end: float, used: set[Statement], runnable: list[Statement]
) -> list[Reading]:
    """Runs of the notebook from the top, if it has statements that do something and that no answer names."""
    scratch = [statement for statement in runnable if statement not in used and not statement.declares]
    everything = sorted(dict.fromkeys([*runnable, *used]), key=lambda each: (each.cell, each.line))
    readings = []
    if any(statement.cell <= end for statement in scratch):
        above = [statement for statement in everything if statement.cell <= end or statement in needs]
        readings.append(Reading("after all of the student's cells above the test have run", above))
    if any(statement.cell > end for statement in scratch) or _redefined(needs, end, used, runnable):
        readings.append(Reading("after all of the student's cells have run", everything))
    return readings


def _redefined(needs: list[Statement], end: float, used: set[Statement], runnable: list[Statement]) -> bool:
    """Whether a cell below the test defines something of the answer's again."""
    names = {name for statement in needs for name in statement.binds}
    return any(s.cell > end and s not in used and s.binds & names for s in runnable)
