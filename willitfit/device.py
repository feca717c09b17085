"""Chooses the GPU: the real one if there is one, and otherwise a virtual one."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from . import machine
from .errors import WillItFitError
from .units import format_bytes
from .virtual import attachment, self_check, side_torch, state
from .virtual.cards import Card, choose_card
from .virtual.children import environment
from .virtual.runtime import library

if TYPE_CHECKING:
    from torch import Tensor

_real_name: str | None = None


def setup(
    gpu: str | Card | None = None,
    memory: int | str | None = None,
    *,
    quiet: bool = False,
    install_cuda_torch: bool = False,
) -> None:
    """Make `torch.cuda` work, and print one line that says on what. Call it before `import torch`.

    With no arguments this takes the real GPU if there is one, and otherwise a virtual T4. Calling
    it again changes nothing, though one virtual card can be swapped for another until it is first
    used. It does not start CUDA, so the process may still fork.

    Args:
        gpu: "t4", "l4", "a100" or "h100", for that virtual card even where there is a real one.
            The environment variable `WILLITFIT_GPU` gives the default.
        memory: The virtual card's size, if not its usual one, in bytes or as text such as "80GiB".
        quiet: Print nothing.
        install_cuda_torch: If the installed torch is CPU-only, download its CUDA build, which the
            virtual GPU needs, to a folder of its own.
    """
    card = library.attached_card()
    if card is None and _real_name is None:
        _choose(gpu, memory, install_cuda_torch)
    elif gpu is not None or memory is not None:
        _change(card, choose_card(gpu or card or "t4", memory))
    if not quiet:
        print(f"Using a {_description()} with torch {machine.find_torch().version}.")


def _choose(gpu: str | Card | None, memory: int | str | None, install_cuda_torch: bool) -> None:
    global _real_name
    machine.require_final_python()
    if gpu is None:
        gpu = environment.inherited_card() or os.environ.get("WILLITFIT_GPU") or None
    if gpu is None and memory is None and (real := machine.real_gpu()):
        machine.require_torch_for(real)
        _real_name = real.name
        return
    card = choose_card("t4" if gpu is None else gpu, memory)
    machine.require_linux()
    torch = side_torch.cuda_torch(may_install=install_cuda_torch)
    attachment.require_fresh_process()
    self_check.require_working(torch)
    attachment.attach(card, torch)


def _change(card: Card | None, wanted: Card) -> None:
    if wanted == card:
        return
    if card is None or library.loaded().has_been_used():
        raise WillItFitError(
            f"this process already uses a {_description()}, and cannot change cards: restart Python "
            "(in a notebook, the kernel) and ask for the other card in the first call to setup()"
        )
    library.loaded().become(wanted)
    environment.bequeath(library.loaded())


def _description() -> str:
    card = library.attached_card()
    return device_label() + (f" ({format_bytes(card.total_bytes)})" if card else "")


def is_virtual() -> bool:
    """Whether `torch.cuda` is the virtual GPU."""
    return library.attached_card() is not None


def device_label() -> str:
    """The label for a figure or a grade: "virtual Tesla T4" or "real Tesla T4"."""
    if card := library.attached_card():
        return f"virtual {card.name}"
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        # The card in use need not be the first. And without setup(), asking the driver starts a process.
        return f"real {torch.cuda.get_device_name()}"
    name = _real_name or machine.real_gpu_name()
    if name is None:
        raise WillItFitError(
            "there is no GPU: call willitfit.setup() before `import torch` for a virtual one"
        )
    return f"real {name}"


@contextlib.contextmanager
def sizes_only() -> Iterator[None]:
    """Within this block, the virtual GPU allocates as usual but skips the arithmetic.

    Memory figures are the same, and come much sooner. Results read as zeros, except for masks,
    indices and scalars, which programs branch on. On a real card this does nothing.
    """
    state.sizes_only_blocks.append(None)
    try:
        yield
    finally:
        state.sizes_only_blocks.pop()


def values_skipped(*tensors: "Tensor") -> bool:
    """Whether any of these CUDA tensors holds, or was computed from, a result that was skipped."""
    if not is_virtual():
        return False
    from .virtual.dispatch.host_views import is_skipped

    return any(tensor.is_cuda and is_skipped(tensor) for tensor in tensors)


def activity() -> state.Activity:
    """A reading of what the virtual GPU has skipped or left out so far. All zeros on a real card."""
    return dataclasses.replace(state.activity)
