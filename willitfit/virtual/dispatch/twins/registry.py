"""The table of twins, by operator name."""

from collections.abc import Callable
from typing import Any, TypeVar

TWINS: dict[str, Callable[..., Any]] = {}
Twin = TypeVar("Twin", bound=Callable[..., Any])


def twin_of(*names: str) -> Callable[[Twin], Twin]:
    def register(twin: Twin) -> Twin:
        TWINS.update({f"aten::{name}": twin for name in names})
        return twin

    return register
