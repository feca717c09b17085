"""Shares the allocator's one history among the timelines that are open."""

from collections.abc import Callable
from typing import Any

from ... import torch_private
from ...measuring.tensors import no_collection

ENTRIES = 300_000  # the most that PyTorch is asked to keep, for code in which no hook is ever called

Reader = Callable[[dict[str, Any]], None]  # is given a snapshot, and replays what is new in it

_readers: list[Reader] = []
_ours = False  # if the program switched the history on itself, we never clear it or switch it off


def join(reader: Reader) -> None:
    global _ours
    if not _readers:
        _ours = not torch_private.history_is_on()
    if not torch_private.history_is_on():
        torch_private.restart_history(ENTRIES)
    _readers.append(reader)


@no_collection()  # a release between the snapshot and the restart would be in neither
def empty() -> None:
    """Let every reader catch up, and then drop what all have read."""
    snapshot = torch_private.snapshot()
    for reader in _readers:
        reader(snapshot)
    if _ours:
        torch_private.restart_history(ENTRIES)


def leave(reader: Reader) -> None:
    _readers.remove(reader)
    if _ours and not _readers:
        torch_private.stop_history()
