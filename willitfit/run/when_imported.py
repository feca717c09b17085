"""A trial finds its libraries imported already, and a first run does not."""

import sys
from collections.abc import Callable

from ..import_hook import after_import


def when_imported(module: str, action: Callable[[], object]) -> None:
    def act() -> None:
        action()

    if module in sys.modules:
        act()
    else:
        after_import(module, act)
