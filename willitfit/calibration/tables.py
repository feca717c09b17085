"""Comparisons as Markdown, which reads well in a terminal and can be pasted into a page."""

from collections.abc import Iterable, Sequence
from typing import Any

from .comparison import Comparison, Pair
from .published import Replay


def _table(head: Sequence[str], rows: Iterable[Sequence[Any]], *, padded: bool = True) -> str:
    cells = [[printable(str(cell)).replace("|", "\\|") for cell in row] for row in (head, *rows)]
    widths = [max(3, *map(len, column)) if padded else 3 for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def printable(text: str) -> str:
    """A contributed file's text may not move the cursor or start a line."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def differences(pairs: list[Pair], recorded_on: str) -> str:
    rows = [
        (pair.title, pair.figure, *pair.cells(), "close" if pair.close else "NOT CLOSE") for pair in pairs
    ]
    return _table(["Case or answer", "Figure", recorded_on, "Replayed", "Difference", "Reading"], rows)


def _credit(source: dict[str, str]) -> str:
    if "repo" in source:
        return f"{source['repo']} at `{source['commit']}`"
    return f"<{source['url']}>" if "url" in source else f"{source['hint']} (address not recorded)"


def _counts(pairs: list[Pair]) -> tuple[int, int, int]:
    return len(pairs), sum(pair.exact for pair in pairs), sum(pair.close for pair in pairs)


def _totals(replays: list[Replay]) -> tuple[int, ...]:
    """How many cases there are, how many are exact, and close, in every figure; then the same for figures."""
    exact = sum(all(pair.exact for pair in replay.pairs) for replay in replays)
    close = sum(all(pair.close for pair in replay.pairs) for replay in replays)
    return len(replays), exact, close, *_counts([pair for replay in replays for pair in replay.pairs])


def case_rows(replays: list[Replay]) -> str:
    rows = []
    for replay in replays:
        case, credit = replay.case, "; ".join(map(_credit, replay.case.facts["source"]))
        card = case.facts["run_as"]["gpu"].upper() + (f" × {case.ranks}" if case.ranks > 1 else "")
        where = f"{card}, {replay.software.label}" if any(case.releases) else card
        rows.append((f"`{case.name}`", case.facts["what"], where, *_counts(replay.pairs), credit))
    head = ["Case", "What it measures", "Virtual card", "Figures", "Exact", "Close", "Source of the figures"]
    return _table(head, rows, padded=False)


def miss_rows(replays: list[Replay]) -> str:
    rows = [
        (f"`{pair.title}`", f"`{pair.figure}`", *pair.cells(), replay.cause(pair))
        for replay in replays
        for pair in replay.pairs
        if not pair.close
    ]
    return _table(["Case", "Figure", "Real", "Virtual", "Difference", "Cause"], rows, padded=False)


def published(replays: list[Replay], software: str) -> str:
    """The part of docs/fidelity.md that `make fidelity` writes."""
    cases, exact_cases, close_cases, figures, _, close = _totals(replays)
    summary = Comparison([pair for replay in replays for pair in replay.pairs]).summary()
    kinds = sorted({replay.case.kind for replay in replays})
    by_kind = [(kind, *_totals([each for each in replays if each.case.kind == kind])) for kind in kinds]
    head = [
        "Kind of job",
        "Cases",
        "Exact in every figure",
        "Close in every figure",
        "Figures",
        "Exact",
        "Close",
    ]
    paragraphs = [
        f"**{exact_cases} of {cases} cases are exact in every figure**, and {close_cases} are close in every "
        f"figure. {summary} That makes {close} of {figures} figures close ({close / max(1, figures):.1%}).",
        _table(head, by_kind, padded=False),
        "### The figures that are not close",
        miss_rows(replays),
        "### The cases",
        f"They ran with {software}, unless a row names other releases.",
        case_rows(replays),
    ]
    return "\n\n".join(paragraphs)
