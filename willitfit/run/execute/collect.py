"""Copies what the watcher measured into a `Run`."""

import dataclasses
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ... import device
from ..._support import machine
from ...virtual import workspaces
from ...virtual.cards import CARDS, Card
from ...virtual.runtime import library
from ..report.known_allocations import name_of
from ..report.run import GpuFigures, ObservedUsage, PeakLine, Run
from .script import Ending
from .watcher import Watcher

if TYPE_CHECKING:
    from ...measuring.counters import Watch
    from ...tools.timeline.timeline import Timeline

KEPT_LINES = 200


def read_figures(ending: Ending, watcher: Watcher) -> Run:
    job, usage = watcher.job, watcher.internal.usage
    is_cut = watcher.was_cut() or ending.was_interrupted
    seen = {"evaluation": usage.evaluated, "saving": usage.saved}
    run = Run(
        job.script,
        device.device_label(),
        device.is_virtual(),
        ending.exit_status,
        list(job.arguments),
        torch=machine.find_torch().version,
        ranks=device.rank_count(),
        steps=watcher.steps,
        stopped_early=is_cut,
        not_reached=[work for work, was_seen in seen.items() if is_cut and not was_seen],
        internal=replace(
            watcher.internal,
            card=library.attached_card(),
            unknown_workspaces=list(workspaces.unknowns()),
        ),
    )
    growth = watcher.pacer and watcher.pacer.growth
    if not (watcher.watches and growth and watcher.models):
        return run
    # With several GPUs, the one that decides the verdict.
    fullest = max(
        watcher.watches,
        key=lambda watch: (bool(ending.error and watch.refusals), watch.peak_allocated_bytes),
    )
    run = _with_card(_with_counters(run, fullest))
    if _split(fullest, watcher):
        run = _with_peak(run, watcher.timelines[fullest.device])
    filling = fullest if growth.device is None else watcher.watches[growth.device]
    return replace(
        run,
        gpus=[
            GpuFigures(
                watch.device,
                watch.peak_allocated_bytes,
                watch.peak_reserved_bytes,
                len(watch.refusals),
                _split(watch, watcher),
            )
            for watch in watcher.watches
            if watch.peak_reserved_bytes or watch.refusals or watch.device < (job.gpus or 0)
        ],
        growth=growth.growth(run.room_bytes - filling.peak_allocated_bytes),
        offloaded_bytes=watcher.models.offloaded_bytes(),
        managed_bytes=device.managed_bytes(),
        cudnn=workspaces.cudnn_version(),
    )


def _split(watch: "Watch", watcher: Watcher) -> dict[str, int]:
    timeline = watcher.timelines.get(watch.device)
    return timeline.peak_split if timeline and watch.peak_allocated_bytes else {}


def _with_peak(run: Run, timeline: "Timeline") -> Run:
    names = [field.name for field in dataclasses.fields(PeakLine) if field.name != "name"]
    return replace(
        run,
        peak_split_bytes=timeline.peak_split,
        peak_stage=timeline.peak_stage if len(timeline.stages) > 1 else None,
        lines=[
            PeakLine(**{name: getattr(line, name) for name in names}, name=name_of(line))
            for line in timeline.lines[:KEPT_LINES]
        ],
        internal=replace(run.internal, usage=_with_stages(run.internal.usage, timeline)),
    )


def _with_stages(usage: ObservedUsage, timeline: "Timeline") -> ObservedUsage:
    phases = [stage.phase for stage in timeline.stages]
    at_peak, *following = phases[[stage.name for stage in timeline.stages].index(timeline.peak_stage) :]
    leads_to_backward = following[0] == "backward" if following else usage.last_had_grad
    in_evaluation = usage.evaluated and at_peak == "forward" and not leads_to_backward
    return replace(
        usage,
        ran_backward="backward" in phases,
        peaked_in_step=at_peak == "step",
        peaked_without_graph=in_evaluation or (usage.ran_modules and not usage.built_graph),
    )


def _with_counters(run: Run, watch: "Watch") -> Run:
    last = watch.refusals[-1] if watch.refusals else None
    return replace(
        run,
        gpu_index=watch.device,
        peak_allocated_bytes=watch.peak_allocated_bytes,
        peak_reserved_bytes=watch.peak_reserved_bytes,
        refused_requests=len(watch.refusals),
        used_gpu=bool(watch.peak_reserved_bytes or watch.refusals),
        requested_bytes=last.size_bytes if last else None,
        allocated_at_refusal_bytes=last.allocated_bytes if last else None,
        reserved_at_refusal_bytes=last.reserved_bytes if last else None,
    )


def _with_card(run: Run) -> Run:
    """The script may have chosen among several cards, and may have set itself a cap."""
    from ...measuring import counters
    from ...torch_private import allocator_settings

    torch, index = sys.modules["torch"], run.gpu_index
    card = torch.cuda.get_device_properties(index)
    is_native = torch.cuda.get_allocator_backend() == "native"
    fraction = torch.cuda.get_per_process_memory_fraction(index) if is_native else 1
    return replace(
        run,
        device=f"{'virtual' if run.virtual else 'real'} {card.name}",
        total_bytes=card.total_memory,
        cap_bytes=int(fraction * card.total_memory) if fraction < 1 else None,
        internal=replace(
            run.internal,
            card=run.internal.card or _nearest_card(card),
            had_alloc_retries=is_native and bool(counters.retries(index) or run.refused_requests),
            has_expandable_segments=is_native and "expandable_segments:True" in allocator_settings(),
        ),
    )


def _nearest_card(real: Any) -> Card | None:
    alike = [card for card in CARDS.values() if (card.major, card.minor) == (real.major, real.minor)]
    return min(alike, key=lambda card: abs(card.sm_count - real.multi_processor_count), default=None)
