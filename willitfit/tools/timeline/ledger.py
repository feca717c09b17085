"""Replays the allocator's own history into a list of blocks, each with a birth and a death.

Time is counted in events: event 0 is the first allocation or release after recording began.
"""

import math
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ...units import MiB
from .source_lines import Source, builds_module, responsible

ROUNDING_BYTES = 512
TICKS = ("alloc", "free_requested")  # the events that move `memory_allocated()`


@dataclass(slots=True)
class Allocation:
    size_bytes: int
    born: int  # -1 if it was there before
    source: Source
    died: float = math.inf
    label: str = ""  # what a hook saw living at its address


class Ledger:
    """Every allocation on one device."""

    def __init__(self, snapshot: dict[str, Any], device: int, ballast: Iterable[int] = ()) -> None:
        self.device = device
        self.allocations: list[Allocation] = []
        self.events = 0
        self.refused_bytes = 0  # the last request that ran out of memory, before it was rounded to a segment
        self.exact = True  # False once the replay has disagreed with the allocator
        self.labels: deque[tuple[int, int, str]] = deque()  # (event, address, label), not yet applied
        self._live: dict[int, Allocation] = {}
        self._sources: dict[Source, Source] = {}
        self._adopt(snapshot, -1)
        for address in ballast:
            self._live[address].label = "ballast"

    def label_workspaces(self, addresses: Iterable[int]) -> None:
        """Label blocks that are alive now, unless a hook has seen a tensor in them."""
        for address in addresses:
            self._live[address].label = self._live[address].label or "workspace"

    def _adopt(self, snapshot: dict[str, Any], now: int) -> bool:
        """Take over the allocator's present state, and say whether the replay had arrived at the same."""
        segments = [segment for segment in snapshot["segments"] if segment["device"] == self.device]
        blocks = [block for segment in segments for block in segment["blocks"]]
        sizes = {block["address"]: block["size"] for block in blocks if block["state"] == "active_allocated"}
        agreed = sizes == {address: each.size_bytes for address, each in self._live.items()}
        for address in [at for at, each in self._live.items() if sizes.get(at) != each.size_bytes]:
            self._live.pop(address).died = now
        for address in sorted(sizes.keys() - self._live.keys()):
            self._add(address, Allocation(sizes[address], now, Source()))
        self._taken = sorted(block["address"] for block in blocks if block["state"] != "inactive")
        self._segments = sorted((s["address"], s["total_size"]) for s in segments if not s["is_expandable"])
        settings = snapshot["allocator_settings"]
        if max(settings["roundup_power2_divisions"].values(), default=0) > 1:
            self.exact = False  # `_block_bytes` knows only the usual rounding
        self._expandable = settings["expandable_segments"]
        limit_bytes = settings["max_split_size"]
        self._split_limit_bytes = limit_bytes if limit_bytes > 0 else math.inf
        return agreed

    def _add(self, address: int, allocation: Allocation) -> None:
        self.allocations.append(allocation)
        self._live[address] = allocation

    def _block_bytes(self, address: int, requested_bytes: int) -> int:
        """The history has the bytes asked for, but the counters have the size of the block handed out."""
        size_bytes = -(-requested_bytes // ROUNDING_BYTES) * ROUNDING_BYTES
        index = bisect_right(self._segments, (address, math.inf)) - 1
        end = sum(self._segments[index]) if index >= 0 else 0
        if size_bytes <= MiB or self._expandable or end <= address:
            return size_bytes  # the small pool and expandable segments always split a block to size
        after = bisect_right(self._taken, address)
        hole_bytes = min([end, *self._taken[after : after + 1]]) - address
        # The large pool does not split off a remainder of 1 MiB or less: the tensor is charged for it.
        splits = hole_bytes - size_bytes > MiB and size_bytes < self._split_limit_bytes
        return size_bytes if splits else hole_bytes

    def _apply_labels(self, now: float) -> None:
        while self.labels and self.labels[0][0] <= now:
            _, address, label = self.labels.popleft()
            index = bisect_right(self._taken, address) - 1
            allocation = self._live.get(self._taken[index]) if index >= 0 else None
            inside = allocation is not None and address < self._taken[index] + allocation.size_bytes
            if allocation and inside and (label != "output" or not allocation.label):
                allocation.label = label

    def _allocate(self, address: int, requested_bytes: int, frames: list[dict[str, Any]]) -> None:
        source = responsible((frame["filename"], frame["line"]) for frame in frames)
        size_bytes = self._block_bytes(address, requested_bytes)
        allocation = Allocation(size_bytes, self.events, self._sources.setdefault(source, source))
        if builds_module(frames):  # a model that runs out of memory while it is built reaches no hook
            allocation.label = "parameters"
        self._add(address, allocation)
        insort(self._taken, address)

    def _replay(self, event: dict[str, Any]) -> None:
        action, address, size_bytes = event["action"], event.get("addr", 0), event["size"]
        if action in TICKS:
            self._apply_labels(self.events)
            if action == "alloc":
                self._allocate(address, size_bytes, event.get("frames", []))
            elif address in self._live:
                self._live.pop(address).died = self.events
            self.events += 1
        elif action == "free_completed":
            index = bisect_right(self._taken, address) - 1
            if index >= 0 and self._taken[index] == address:
                del self._taken[index]
        elif action in ("segment_alloc", "segment_map"):
            if action == "segment_alloc" and (address, size_bytes) not in self._segments:
                insort(self._segments, (address, size_bytes))
            self._expandable = action == "segment_map"  # the setting can change while we watch
        elif action == "segment_free" and (address, size_bytes) in self._segments:
            self._segments.remove((address, size_bytes))
        elif action == "oom":
            self.refused_bytes = size_bytes

    def catch_up(self, snapshot: dict[str, Any], now: int) -> None:
        """Replay what happened since the last snapshot. `now` is the number of events so far."""
        trace = snapshot["device_traces"][self.device]
        # The history may be older than our last snapshot. To replay a segment's event twice is harmless.
        ticks = [index for index, event in enumerate(trace) if event["action"] in TICKS]
        older = len(ticks) - (now - self.events)
        if older >= 0:
            for event in trace[ticks[older - 1] + 1 if older else 0 :]:
                self._replay(event)
        else:
            self.events += 1  # what the history has lost becomes a single jump
        if not self._adopt(snapshot, self.events - 1) or older < 0:
            self.exact = False
        self._apply_labels(now)
