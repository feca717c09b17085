"""The rule for each kind of comparison that a check makes. The grader applies it too, without torch."""


def holds(kind: str, found: float, expected: float, tolerance: float = 0.0) -> bool:
    """NaN never holds. For "close", `found` is the error and `expected` the expected values' norm."""
    if kind == "at most":
        return found <= expected
    if kind == "at least":
        return found >= expected
    if kind == "equal":
        return abs(found - expected) <= tolerance * abs(expected)
    if kind == "close":
        return found <= tolerance * expected
    return kind == "fits"  # the allocator has judged that one
