"""What the figures in an out-of-memory message show, and no more than that.

`judge` asks its questions in a fixed order. Was the one request too large by itself? Would it have failed
even with no cache and no other program? Was there a cap? Is much of the GPU held by something else, or by
PyTorch's own cache? The thresholds are the constants here, and the sentences are in `oom_texts`.
"""

import re
from dataclasses import dataclass, field

from ...units import GiB, MiB
from . import book_sections as book
from .oom_messages import Message
from .oom_texts import MONITORS, say

NOTABLE_SHARE = 0.1
TIPPING_SHARE = 0.02  # if the request or the cache is smaller, curing fragmentation only delays the error
FULL_SHARE = 0.005  # a driver may refuse to hand out the last of a GPU's memory, though it reports it as free
ALIKE_SHARE = 0.35  # ranks that run the same code differ by no more than this
LARGEST_CONTEXT_BYTES = int(1.5 * GiB)  # contexts reached 1.3 GiB before CUDA loaded kernels lazily
SEGMENT_SLACK_BYTES = 20 * MiB  # a request can need a new segment this much larger than itself
LARGE_GPU_BYTES = 80 * GiB  # an A100 or an H100
IMPOSSIBLE_BYTES = 2**50
DESKTOP_BYTES = 3 * GiB  # about the most that a context, a desktop and a browser take
DRIVER_BYTES = 750 * MiB  # about the most that the driver keeps for itself, outside every process
ARC_LIMIT_BYTES = 4 * GiB
# Machines with 128 GB for the CPU and the GPU together. No card with memory of its own has a size in between.
LEAST_UNIFIED_BYTES, MOST_UNIFIED_BYTES = 105 * GiB, 129 * GiB


@dataclass
class Finding:
    cause: str
    summary: str
    advice: list[str] = field(default_factory=list)
    section: book.Section = book.MESSAGE
    fragmented: bool = False
    #: What the figures call for wherever the traceback ends: to go before that place's advice, and after it.
    first: list[str] = field(default_factory=list)
    then: list[str] = field(default_factory=list)
    settled: bool = False  #: whether the traceback can add nothing


def is_fragmented(requested_bytes: int, allocated_bytes: int, reserved_bytes: int, limit_bytes: int) -> bool:
    """The course's one rule: whether a request was refused because of fragmentation.

    `limit_bytes` is the most that PyTorch can reserve: what it has plus what is free, or its cap.
    The request has to fit in the free and the unallocated memory together. And the unallocated part has
    to be over a tenth of the limit: a full GPU always has some, and removing it would only delay the error.
    """
    unallocated_bytes = reserved_bytes - allocated_bytes
    return (
        allocated_bytes + requested_bytes <= limit_bytes and unallocated_bytes > NOTABLE_SHARE * limit_bytes
    )


def _free_bytes(message: Message) -> int | None:
    """Some drivers report more free than the GPU has."""
    free = message.free_bytes
    return free if free is not None and free <= (message.total_bytes or 0) else None


def outside_bytes(message: Message) -> int:
    """What is in use on the GPU, and is neither allocated nor known to be cached by this process."""
    free = _free_bytes(message)
    if free is None or message.allocated_bytes is None:
        return message.driver_bytes or 0
    return max(0, (message.total_bytes or 0) - free - message.allocated_bytes - (message.cached_bytes or 0))


def _is_cut_off(message: Message, words: str) -> bool:
    """Whether the last figure of its wording is missing. That of MPS is the request."""
    last = message.free_bytes if "devicelimit" in words else message.cached_bytes
    return last is None and message.backend != "mps"


def _all(*names: str) -> list[str]:
    return [say(name) for name in names]


def _look(message: Message) -> str:
    return say("look", monitor=MONITORS[message.backend])


def _against_fragmentation(message: Message, words: str) -> list[str]:
    named = re.search(r"pytorch_(?:cuda_|hip_)?alloc_conf", words)
    variable = named[0].upper() if named else "PYTORCH_CUDA_ALLOC_CONF"
    if message.backend not in ("cuda", "hip"):
        return _all("same_shapes")
    is_old = "totalcapacity;" in words  # the wording before PyTorch 2.1, which brought expandable segments
    return [say("upgrade_for_expandable" if is_old else "expandable", variable=variable), say("same_shapes")]


def _one_request(requested: int, total: int | None) -> Finding:
    if requested >= IMPOSSIBLE_BYTES:
        return Finding(
            "too big", say("impossible_size"), _all("find_the_size", "suspect_a_bug"), settled=True
        )
    summary = say("over_the_gpu" if total else "over_any_gpu", requested=requested, total=total or 0)
    return Finding("too big", summary, _all("read_last_line"), then=_all("print_shapes"))


def _too_big(message: Message, requested: int, total: int, words: str) -> Finding:
    allocated, cached = message.allocated_bytes or 0, message.cached_bytes or 0
    sentences = [say("too_big", allocated=allocated, total=total, requested=requested)]
    finding = Finding("too big", "", _all("smaller_batch", "save_memory", "look_for_leak"), book.WHEN)
    would_fit = requested <= cached + (_free_bytes(message) or 0) and allocated + requested <= total
    if would_fit and min(requested, cached) >= TIPPING_SHARE * total:
        sentences.append(say("tipped_over", cached=cached))
        finding.first += _against_fragmentation(message, words)[:1]
    elif requested < NOTABLE_SHARE * total:
        sentences.append(say("only_the_first"))
    if allocated > total:
        sentences.append(say("spilled"))
    if (outside := outside_bytes(message)) > total / 4 and not _is_cut_off(message, words):
        sentences.append(say("context_too", outside=outside))
    if requested > max(allocated, total / 2):
        finding.advice, finding.then = _all("read_last_line"), _all("print_shapes")
    if message.pool_bytes and message.pool_bytes > allocated / 2:
        finding.first.insert(0, say("fewer_graphs", pools=message.pool_bytes))
    finding.summary = " ".join(sentences)
    return finding


def _too_few_figures(message: Message, words: str) -> Finding:
    if message.requested_bytes:
        sentences = [say("refused", requested=message.requested_bytes), say("cut_off")]
        if (free := _free_bytes(message)) is not None:
            sentences.insert(1, say("had_free", free=free))
        if (message.process_bytes or 0) > (1 - NOTABLE_SHARE) * (message.total_bytes or 0) - (free or 0) > 0:
            sentences.append(say("own_process"))
            return Finding("unknown", " ".join(sentences), _all("smaller_batch", "save_memory"))
        summary = " ".join(sentences)
    elif "allocationondevice" in words:
        advice = [say("smaller_batch"), _look(message), say("native_allocator")]
        return Finding("unknown", say("async_no_figures"), advice)
    else:
        summary = say("cut_off_early" if message.total_bytes else "no_figures")
    return Finding("unknown", summary, [_look(message), say("smaller_batch")])


def _capped(message: Message, requested: int, allowed: int, ballast: int, words: str) -> Finding:
    allocated, cached, free = message.allocated_bytes or 0, message.cached_bytes or 0, _free_bytes(message)
    summary = say("capped", allowed=allowed, requested=requested)
    if free is not None:
        summary += f" {say('free_beyond_cap', free=free)}"
    finding = Finding("cap", summary, _all("smaller_batch", "save_memory"), first=_all("raise_cap"))
    if is_fragmented(requested, allocated, allocated + cached, allowed - ballast):
        finding.summary += f" {say('fragmented_too', cached=cached)}"
        finding.first += _against_fragmentation(message, words)[:1]
        finding.section, finding.fragmented = book.FRAGMENTATION, True
    return finding


def _ranks_on_one_gpu(message: Message, outside: int, summary: str) -> Finding | None:
    """Whether the processes that the message lists look like copies of this one, or like their contexts."""
    own = (message.allocated_bytes or 0) + (message.cached_bytes or 0)
    others = sorted(message.other_processes_bytes, key=lambda size: abs(size - own))
    if message.process_bytes is None:
        others = others[1:]  # in a container, PyTorch cannot tell its own process from the rest
    if others and not any(others):  # some drivers give every process as 0 bytes
        others = [outside // len(others)] * len(others)
    alike = [size for size in others if abs(size - own) <= ALIKE_SHARE * own + LARGEST_CONTEXT_BYTES / 2]
    contexts = [size for size in others if size <= LARGEST_CONTEXT_BYTES]
    if sum(alike) > outside / 2:
        summary += f" {say('ranks', count=str(len(alike) + 1))}"
    elif len(contexts) >= 3 and sum(contexts) > outside / 2:
        summary += f" {say('rank_contexts', count=str(len(contexts)))}"
    else:
        return None
    advice = _all("own_gpu", "load_on_own_gpu", "count_the_ranks")
    return Finding("another process", summary, advice, book.THREE_NUMBERS)


def _held_elsewhere(message: Message, requested: int, total: int, ballast: int, words: str) -> Finding | None:
    """If enough is in use outside PyTorch's allocator, beyond what a CUDA context explains."""
    free, outside = _free_bytes(message) or 0, outside_bytes(message) - ballast
    notable, allocated = NOTABLE_SHARE * total, message.allocated_bytes or 0
    own = message.process_bytes if message.process_bytes and message.process_bytes <= total else None
    others = total - free - own if own else 0
    if message.driver_bytes and message.driver_bytes > allocated / 2:
        summary = say("held_by_metal", allocated=allocated, total=total, outside=outside)
        return Finding("outside PyTorch", summary, _all("restart_metal", "upgrade_metal"), book.THREE_NUMBERS)
    if _is_cut_off(message, words) or message.backend == "mps":
        outside = others  # the rest may be PyTorch's own cache
    large = others > max(notable, DRIVER_BYTES) or outside > max(
        notable, min(LARGEST_CONTEXT_BYTES, total / 2)
    )
    # It is no explanation if the request would fail without it, or if more than that was left over.
    if not large or outside <= abs(requested - free):
        return None
    summary = say("held_outside", outside=outside)
    if own and others < outside / 2:
        if outside - others <= LARGEST_CONTEXT_BYTES:
            return None  # on a small GPU, a context is a large share
        return Finding("outside PyTorch", summary, _all("other_frameworks"), book.THREE_NUMBERS)
    if ranks := _ranks_on_one_gpu(message, outside, summary):
        return ranks
    advice = [_look(message), *_all("idle_gpu", "smaller_batch")]
    if LEAST_UNIFIED_BYTES <= total <= MOST_UNIFIED_BYTES and message.backend in ("cuda", "hip"):
        summary += f" {say('unified')}"
        advice = [say("free_host_ram"), _look(message), say("smaller_batch")]
    elif "devicelimit" in words:
        summary += f" {say('maybe_async_pool')}"
        if outside > DESKTOP_BYTES:
            advice = [_look(message), *_all("native_allocator", "smaller_batch")]
            return Finding("unknown", summary, advice, book.THREE_NUMBERS)
    elif not own:
        summary += f" {say('more_than_context')}"
    return Finding("another process", summary, advice, book.THREE_NUMBERS)


def judge(message: Message, words: str, ballast: int = 0) -> Finding:
    """`words` is the message as `squeeze` leaves it. `ballast` is in none of its figures for PyTorch."""
    requested, total, free = message.requested_bytes, message.total_bytes, _free_bytes(message)
    if message.backend == "host":
        return Finding("host", say("host"), _all("less_ram", "more_ram"))
    if requested and requested > (total or LARGE_GPU_BYTES):
        return _one_request(requested, total)
    is_full = (free or 0) <= FULL_SHARE * (total or 0)
    refused_though_free = bool(requested and not is_full and (free or 0) >= requested + SEGMENT_SLACK_BYTES)
    far_from_full = requested and ARC_LIMIT_BYTES <= requested < (1 - NOTABLE_SHARE) * (free or 0)
    if "largerthan4gb" in words or (message.backend == "xpu" and far_from_full and not message.allowed_bytes):
        return Finding("allocation limit", say("arc_limit"), _all("under_4_gib"))
    if "preemptivelyrejected" in words:
        summary = say("rejected", requested=requested or "The request")
        return Finding("cap", summary, _all("smaller_batch", "save_memory"), first=_all("raise_fraction"))
    if not requested or not total:
        return _too_few_figures(message, words)

    allocated, cached, allowed = (
        message.allocated_bytes or 0,
        message.cached_bytes or 0,
        message.allowed_bytes,
    )
    if allocated + requested > total:
        return _too_big(message, requested, total, words)
    reserved = allocated + cached + ballast
    # With enough free on the GPU, a cap is the only reason to refuse, even if the rest is cut off.
    at_cap = allowed and (
        reserved + requested + SEGMENT_SLACK_BYTES > allowed or message.cached_bytes is None
    )
    if allowed and at_cap and requested <= (free or 0) + cached:
        return _capped(message, requested, allowed, ballast, words)
    elsewhere = _held_elsewhere(message, requested, total, ballast, words)
    limit = total if free is None else allocated + cached + free
    if (
        is_fragmented(requested, allocated, allocated + cached, limit)
        and not refused_though_free
        and not (elsewhere and outside_bytes(message) - ballast >= cached)
    ):
        best, *rest = _against_fragmentation(message, words)
        summary = say("fragmented", cached=cached, requested=requested)
        return Finding("fragmented", summary, rest, book.FRAGMENTATION, fragmented=True, first=[best])
    odd = say("refused_though_free", requested=requested, free=free or 0)
    if elsewhere:
        elsewhere.summary += f" {odd}" if refused_though_free else ""
        return elsewhere
    if refused_though_free:
        return Finding("unknown", odd, [_look(message), say("page_file")])
    if _is_cut_off(message, words) and allocated + requested < total - GiB:  # more than a context is missing
        return _too_few_figures(message, words)
    return _too_big(message, requested, total, words)
