"""Turns what was seen of a script into a verdict, its figures, and the limits of both."""

import dataclasses
import shlex
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .. import device
from ..units import format_bytes
from .script import Ending, is_out_of_memory
from .watcher import Watcher

if TYPE_CHECKING:
    from ..tools.timeline.timeline import Line

FORMAT, VERSION = "willitfit-run", 1
KEPT_LINES = 20
TIGHT_SHARE = 0.9

# tests/fidelity holds these figures to the published cases that they come from.
CUDNN_SCRATCH = (
    "Convolutions ran, and cuDNN's scratch memory is not included: a real card chooses its own. It made "
    "under 1% of difference to ResNet-50 training at batch 256. But a small CNN at inference on a real T4 "
    "peaked up to 387 MiB higher, and at one size 3.3 times as high."
)


@dataclass
class Report:
    """The fields of the JSON file; docs/formats.md says what each means."""

    script: str
    device: str
    virtual: bool
    exit_status: int
    arguments: list[str] = field(default_factory=list)
    fits: bool | None = None
    verdict: str = ""
    used_gpu: bool = False
    steps: int = 0
    stopped_early: bool = False
    total_bytes: int | None = None
    cap_bytes: int | None = None
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    refused_requests: int = 0
    requested_bytes: int | None = None
    allocated_at_refusal_bytes: int | None = None
    reserved_at_refusal_bytes: int | None = None
    peak_stage: str | None = None
    peak_split_bytes: dict[str, int] = field(default_factory=dict)
    lines: list["Line"] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def command(self) -> str:
        return shlex.join([self.script, *self.arguments])

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}


def make_report(command: list[str], ending: Ending, watcher: Watcher) -> Report:
    report = Report(command[0], device.device_label(), device.is_virtual(), ending.exit_status, command[1:])
    report.steps, report.stopped_early = watcher.steps, watcher.stopped
    if seen := watcher.seen:
        report.peak_allocated_bytes = seen.peak_allocated_bytes
        report.peak_reserved_bytes = seen.peak_reserved_bytes
        report.refused_requests = len(seen.refused_bytes)
        report.requested_bytes = seen.refused_bytes[-1] if seen.refused_bytes else None
        report.allocated_at_refusal_bytes, report.reserved_at_refusal_bytes = watcher.at_refusal_bytes
        report.used_gpu = bool(seen.peak_reserved_bytes or seen.refused_bytes)
        _describe_card(report, watcher.device)
    if watcher.timeline and report.peak_allocated_bytes:
        report.peak_split_bytes, report.peak_stage = watcher.timeline.peak_split, watcher.timeline.peak_stage
        report.lines = watcher.timeline.lines[:KEPT_LINES]
    report.fits, report.verdict = _verdict(report, ending, watcher)
    report.notes = _notes_on_the_run(report, watcher) + _notes_on_the_virtual_gpu()
    return report


def _describe_card(report: Report, index: int) -> None:
    """The script may have chosen among several cards, and may have set itself a cap."""
    import torch

    card = torch.cuda.get_device_properties(index)
    report.device, report.total_bytes = (
        f"{'virtual' if report.virtual else 'real'} {card.name}",
        card.total_memory,
    )
    if torch.cuda.get_allocator_backend() == "native":
        fraction = torch.cuda.get_per_process_memory_fraction(index)
        report.cap_bytes = int(fraction * card.total_memory) if fraction < 1 else None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _verdict(report: Report, ending: Ending, watcher: Watcher) -> tuple[bool | None, str]:
    card = f"a {report.device}"
    if is_out_of_memory(ending.error) or watcher.thread_ran_out:
        request = f"a request for {format_bytes(report.requested_bytes)}" if report.requested_bytes else "it"
        when = f" after {counted(report.steps, 'optimizer step')}" if report.steps else ""
        return False, f"Does not fit on {card}: {request} ran out of memory{when}."
    if reason := _why_no_verdict(report, ending, watcher):
        return None, f"No verdict for {card}: {reason}."
    if not report.used_gpu:
        return True, f"Nothing to fit on {card}: the script never put a tensor on the GPU."
    if report.refused_requests:
        errors_caught = counted(report.refused_requests, "out-of-memory error")
        return True, f"Fits on {card}, but only by going on after {errors_caught}."
    so_far = f" for {counted(report.steps, 'optimizer step')}" if watcher.stopped else ""
    alone = ", not counting the processes that the script started" if watcher.had_children() else ""
    return True, f"Fits on {card}{so_far}{alone}."


def _why_no_verdict(report: Report, ending: Ending, watcher: Watcher) -> str:
    if isinstance(ending.error, SystemExit):
        return f"the script exited with status {report.exit_status}"
    if isinstance(ending.error, KeyboardInterrupt):
        return "the script was interrupted"
    if ending.error is not None:
        return f"the script raised {type(ending.error).__name__}, which is not the GPU running out of memory"
    if watcher.thread_error:
        return f"a thread of the script raised {watcher.thread_error}"
    if watcher.fork_used_gpu():
        return "a child process used the GPU, and only the script's own process is measured"
    if not report.used_gpu and watcher.had_children():
        return "the script used no GPU memory itself, but started other processes, which are not measured"
    return ""


def _notes_on_the_run(report: Report, watcher: Watcher) -> list[str]:
    notes = list(watcher.kept_files)
    if report.fits is not True and report.used_gpu:
        notes.append("The figures cover the run only as far as it got. The whole of it may need more.")
    held_bytes = report.allocated_at_refusal_bytes
    if (
        report.fits is False
        and held_bytes is not None
        and held_bytes < TIGHT_SHARE * report.peak_allocated_bytes
    ):
        notes.append(f"The peak came earlier. When memory ran out, {format_bytes(held_bytes)} was allocated.")
    if report.fits and report.requested_bytes:
        notes.append(
            f"The last request refused was for {format_bytes(report.requested_bytes)}. If the script gave up "
            "on that work, and did not retry it smaller, then that work does not fit."
        )
    if report.fits and report.total_bytes and report.peak_allocated_bytes > TIGHT_SHARE * report.total_bytes:
        notes.append("That is over 90% of the card: a longer batch or another process could tip it over.")
    if watcher.stopped:
        notes.append(
            "Stopped by --steps. What comes later, such as validation or a longer batch, was not seen."
        )
        if report.steps == 1:
            notes.append(
                "The second step usually needs more, since optimizer state exists by then: use --steps 2."
            )
    elif watcher.max_steps and report.fits:
        notes.append(
            f"The script ended by itself, after {counted(report.steps, 'optimizer step')} on the GPU."
        )
    if watcher.had_children():
        notes.append("The script started other processes. Any GPU memory that they took is not counted.")
    if others := _other_cards(watcher):
        notes.append(f"Only cuda:{watcher.device} is counted, but the script also used {', '.join(others)}.")
    if watcher.no_timeline_because:
        notes.append(f"There is no split, and steps were not counted: {watcher.no_timeline_because}.")
    if watcher.timeline and report.used_gpu:
        notes += watcher.timeline.caveats
        if watcher.timeline.peak_bytes != report.peak_allocated_bytes:
            split_bytes = format_bytes(watcher.timeline.peak_bytes)
            notes.append(f"The split and the lines are those of the highest moment recorded: {split_bytes}.")
    return notes


def _other_cards(watcher: Watcher) -> list[str]:
    if not watcher.seen:
        return []
    import torch

    used = [index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(index)]
    return [f"cuda:{index}" for index in used if index != watcher.device]


def _notes_on_the_virtual_gpu() -> list[str]:
    done, notes = device.activity(), []
    if done.convolutions:
        notes.append(CUDNN_SCRATCH)
    if done.recurrent_layers:
        notes.append(
            "Recurrent layers ran on PyTorch's own kernels. A real card uses cuDNN's, whose memory differs."
        )
    if done.library_calls:
        notes.append(
            "Solvers or FFTs ran, and the workspaces that they take on a real card are not included."
        )
    if done.skipped:
        notes.append(
            f"The arithmetic of {counted(done.skipped, 'operation')} was skipped, so losses and other values "
            "that the script printed or saved mean nothing. Memory is still counted in full."
        )
    if done.skipped_reads:
        notes.append(
            f"The script read skipped values {counted(done.skipped_reads, 'time')}. If it chose a branch "
            "or a shape by them, a real run may go another way and need other memory."
        )
    return notes
