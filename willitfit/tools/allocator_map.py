"""A map of the caching allocator: the segments it took from the card, and the blocks it cut them into."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import groupby

import torch

from ..display.barcharts import Bar, BarChart
from ..display.panel import Note, Panel, View, measured_panel
from ..measuring import baseline
from ..measuring.call_counts import helper
from ..units import format_bytes

SHOWN_ROWS = 16
TEXT_WIDTH = 40


@dataclass(frozen=True)
class Block:
    address: int
    size_bytes: int
    active: bool  #: whether a tensor is in it


@dataclass
class Segment:
    """One piece of the card, from one `cudaMalloc`. It can go back only whole."""

    pool: str  #: "small" (requests up to 1 MiB) or "large"
    blocks: list[Block]
    expandable: bool  #: if so, its free pages can go back one by one

    @property
    def size_bytes(self) -> int:
        return sum(block.size_bytes for block in self.blocks)

    @property
    def free_bytes(self) -> int:
        return sum(block.size_bytes for block in self.blocks if not block.active)

    @property
    def stranded_bytes(self) -> int:
        return self.free_bytes if self.free_bytes < self.size_bytes and not self.expandable else 0

    def _layout(self) -> tuple[tuple[bool, int], ...]:
        """Runs of used and of free bytes."""
        runs = groupby(self.blocks, key=lambda block: block.active)
        return tuple((active, sum(block.size_bytes for block in run)) for active, run in runs)


class _Strips(BarChart):
    """In a terminal, the order of the blocks matters as much as their sum."""

    def text(self) -> str:
        lines = []
        for bar in self.bars:
            widths = [(name, max(1, round(TEXT_WIDTH * size / bar.total_bytes))) for name, size in bar.pieces]
            strip = "".join(("#" if name == "allocated" else ".") * width for name, width in widths)
            lines.append(f"{bar.label}: {bar.caption}\n  [{strip}]")
        return "\n".join([*lines, "# allocated  . cached"])


@dataclass(repr=False)
class AllocatorMap(View):
    """What `allocator_map()` found."""

    segments: list[Segment]  #: in the order of their addresses

    @property
    def reserved_bytes(self) -> int:
        return sum(segment.size_bytes for segment in self.segments)

    @property
    def allocated_bytes(self) -> int:
        return self.reserved_bytes - sum(segment.free_bytes for segment in self.segments)

    @property
    def stranded_bytes(self) -> int:
        """Free, but sharing a segment with a tensor, so that `empty_cache()` cannot give it back."""
        return sum(segment.stranded_bytes for segment in self.segments)

    @property
    def largest_free_bytes(self) -> int:
        sizes = [
            block.size_bytes for segment in self.segments for block in segment.blocks if not block.active
        ]
        return max(sizes, default=0)

    def panel(self) -> Panel:
        ordered = sorted(self.segments, key=lambda segment: (-segment.free_bytes, -segment.size_bytes))
        alike = Counter((each.pool, each.size_bytes, each.free_bytes, each._layout()) for each in ordered)
        rows = [
            Bar(
                f"{count} × " * (count > 1) + format_bytes(size_bytes) + ", small pool" * (pool == "small"),
                [("allocated" if active else "cached", block_bytes) for active, block_bytes in blocks],
                f"{format_bytes(free_bytes)} free" + " in each" * (count > 1) if free_bytes else "full",
            )
            for (pool, size_bytes, free_bytes, blocks), count in list(alike.items())[:SHOWN_ROWS]
        ]
        note = (
            f"The largest free block is {format_bytes(self.largest_free_bytes)}. "
            f"{format_bytes(self.stranded_bytes)} is stranded: free, but in segments that a tensor pins."
        )
        if hidden := sum(list(alike.values())[SHOWN_ROWS:]):
            note += f" {hidden} more segments, with no more free than these, are not shown."
        title = (
            f"{format_bytes(self.allocated_bytes)} allocated of {format_bytes(self.reserved_bytes)} reserved "
            f"in {len(self.segments)} segment{'s' * (len(self.segments) != 1)}"
        )
        return measured_panel(title, _Strips(rows), Note(note))


def _segments() -> list[Segment]:
    return [
        Segment(
            segment["segment_type"],
            [
                Block(block["address"], block["size"], block["state"] != "inactive")
                for block in segment["blocks"]
            ],
            segment["is_expandable"],
        )
        for segment in sorted(torch.cuda.memory_snapshot(), key=lambda segment: segment["address"])
        if segment["device"] == torch.cuda.current_device()
    ]


class ActiveBlocks:
    """The blocks that are in use now, to look addresses up in."""

    def __init__(self) -> None:
        self.blocks = [block for segment in _segments() for block in segment.blocks if block.active]

    def at(self, address: int) -> Block | None:
        index = bisect_right(self.blocks, address, key=lambda block: block.address) - 1
        inside = index >= 0 and address < self.blocks[index].address + self.blocks[index].size_bytes
        return self.blocks[index] if inside else None


@helper
def allocator_map() -> AllocatorMap:
    """Draw each segment as a strip of its blocks, those with the most free memory first."""
    baseline.require_gpu()
    return AllocatorMap(_segments())
