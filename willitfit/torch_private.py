"""Every private PyTorch call that measuring and the tools make, each with its reason."""

import functools
import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# PyTorch's own two functions, which `intercept_counters` does not replace here. A CPU build has neither.
read_counters: Any = getattr(torch._C, "_cuda_memoryStats", None)
reset_peaks: Any = getattr(torch._C, "_cuda_resetPeakMemoryStats", None)


def intercept_counters(correct: Callable[[Any, int], Any], before_reset: Callable[[int], None]) -> None:
    """Pass each reading of a GPU's counters through `correct`, and announce each reset of its peaks.

    PyTorch has one set of peak counters for each GPU, no hook on it, and no way to set it. Every public
    way to read or reset it, in `torch.cuda` and `torch.accelerator`, ends in one of these functions.
    """

    def corrected(read: Callable[[int], Any]) -> Callable[[int], Any]:
        return functools.wraps(read)(lambda device: correct(read(device), device))

    def announced(reset: Callable[[int], None]) -> Callable[[int], None]:
        @functools.wraps(reset)
        def announce_and_reset(device: int) -> None:
            if torch.cuda.is_initialized():
                before_reset(device)
            reset(device)

        return announce_and_reset

    wrappers: dict[str, Any] = dict.fromkeys(("_cuda_memoryStats", "_accelerator_getDeviceStats"), corrected)
    wrappers |= dict.fromkeys(("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"), announced)
    for name, wrap in wrappers.items():
        if read_counters and hasattr(torch._C, name):
            setattr(torch._C, name, wrap(getattr(torch._C, name)))


def on_each_refusal(callback: Callable[[int, int], None]) -> None:
    """Pass `callback` the GPU's index and the size of each request that the allocator refuses from here on.

    In public that size is only in the error's text, rounded, and anyone can write such a text.
    """
    torch.cuda.init()
    native: Any = torch._C
    native._cuda_attach_out_of_memory_observer(lambda device, size_bytes, *_: callback(device, size_bytes))


def counter_modules() -> list[Any]:
    """The modules whose functions stand between the allocator's counters and a measurement."""
    return [torch.cuda, torch.cuda.memory, torch._C]


def history_is_on() -> bool:
    """Whether someone is recording the allocator's events. No public call tells."""
    return torch._C._cuda_isHistoryEnabled()


def restart_history(max_entries: int) -> None:
    """Record each allocation and release from now on. Nothing public sees the ones inside an operator."""
    torch.cuda.memory._record_memory_history(
        "all", context="alloc", stacks="python", max_entries=max_entries, clear_history=True
    )


def stop_history() -> None:
    torch.cuda.memory._record_memory_history(None)


def snapshot() -> dict[str, Any]:
    """The allocator's segments and recorded events. The public `memory_snapshot()` leaves out the events."""
    return torch.cuda.memory._snapshot()


class _Hook:
    """Contexts to enter round some call of PyTorch's, which is patched only while there are any.

    `patch` is given a function that wraps the call, and returns a function that removes the patch.
    """

    def __init__(self, patch: Callable[[Callable[..., Any]], Callable[[], None]]) -> None:
        self._patch = patch
        self._contexts: dict[object, Callable[[], Any]] = {}

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for context in reversed(list(self._contexts.values())):
                stack.enter_context(context())
            return function(*args, **kwargs)

    def __call__(self, context: Callable[[], Any]) -> Callable[[], None]:
        """Enter `context()` round each call, until the function returned is called."""
        if not self._contexts:
            self._unpatch = self._patch(self._call)
        key = object()
        self._contexts[key] = context

        def remove() -> None:
            del self._contexts[key]
            if not self._contexts:
                self._unpatch()

        return remove


@_Hook
def around_each_backward(call: Callable[..., Any]) -> Callable[[], None]:
    """Modules and optimizers have global hooks, but autograd has none, and a module's backward hook
    changes what is allocated. `backward()` and `grad()` both end in this one function.
    """
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward
    autograd._engine_run_backward = functools.partial(call, run)
    return lambda: setattr(autograd, "_engine_run_backward", run)


@_Hook
def around_each_convolution(call: Callable[..., Any]) -> Callable[[], None]:
    """Every convolution, forward or backward, ends in one of two operators, and a dispatch mode would slow
    all others too. They have no kernel of their own for BackendSelect, the last stop before the device's.
    """
    library: Any = torch.library.Library("aten", "IMPL")
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(operator: Any, keys: Any, *args: Any) -> Any:
        return call(operator.redispatch, keys & below, *args)

    for operator in (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default):
        library.impl(operator, functools.partial(kernel, operator), "BackendSelect", with_keyset=True)
    return library._destroy


def on_autograd_thread(work: Callable[[], object], device: int | None = None) -> None:
    """Run `work` on the thread that does a GPU's backward passes, in a pass that no hook of ours sees."""
    with torch.inference_mode(False), torch.enable_grad():
        nothing = torch.empty(0, device="cuda" if device is None else f"cuda:{device}", requires_grad=True)

        def hook(_gradient: torch.Tensor) -> None:
            work()

        nothing.register_hook(hook)
        torch.autograd.graph._engine_run_backward(
            (nothing,), (nothing.detach(),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )


def wait_for_autograd(device: int | None = None) -> None:
    """Return once autograd's thread has let go of its last pass.

    That thread wakes the caller first and drops its task after. So for a moment the result of
    `grad()`, or a failed pass's whole graph and model, stays allocated. An empty pass queues behind it.
    """
    on_autograd_thread(lambda: None, device)


def cublas_workspace_sizes(device: int) -> set[int]:
    """The bytes that PyTorch asks for on behalf of cuBLAS and cuBLASLt, once for each thread and stream.

    Recent versions tell. For the others this follows `parseChosenWorkspaceSize` in ATen.
    """
    backend: Any = torch.backends.cuda
    if hasattr(backend, "cublas_workspace_size"):
        with torch.cuda.device(device):
            return {backend.cublas_workspace_size(), backend.cublaslt_workspace_size()}
    sizes_kib = {4096 * 2 + 16 * 8, int(os.environ.get("CUBLASLT_WORKSPACE_SIZE") or 1024)}
    if torch.cuda.get_device_capability(device)[0] >= 9:
        sizes_kib.add(4096 * 8)
    if chosen := re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
        sizes_kib.add(sum(int(size) * int(count) for size, count in chosen))
    return {size * 1024 for size in sizes_kib}


def allocator_settings() -> str:
    """The allocator's settings, in the form of PYTORCH_ALLOC_CONF. No public call tells them."""
    settings = snapshot()["allocator_settings"]
    # This option alone outlives a later change that does not name it, so it has to be spelt out.
    expandable = f"expandable_segments:{settings['expandable_segments']}"
    options = settings["PYTORCH_CUDA_ALLOC_CONF"].split(",")
    return ",".join([*(each for each in options if each and "expandable_segments" not in each), expandable])


def set_allocator_settings(settings: str) -> None:
    """In public, the allocator reads its settings from the environment, once."""
    torch._C._accelerator_setAllocatorSettings(settings)


def after_cuda_starts(callback: Callable[[], None]) -> None:
    """Call `callback` once, when the program starts CUDA and before its first allocation.

    PyTorch's own queue for this, `_lazy_call`, runs while CUDA still counts as not started, and the
    counters then read as empty. Whatever makes a CUDA tensor calls `_lazy_init` by that name first.
    """
    cuda: Any = torch.cuda
    start = cuda._lazy_init

    def start_then_call() -> None:
        start()
        if torch.cuda.is_initialized() and cuda._lazy_init is start_then_call:
            cuda._lazy_init = start
            callback()

    cuda._lazy_init = start_then_call


def saved_by(value: Any) -> list[Any] | None:
    """What a node of an autograd graph, or a tensor that it saved, refers to. None for anything else.

    Reading a node's `_saved_*` attributes would unpack them, and so make a checkpoint run again.
    """
    if type(value) is torch._C._autograd.SavedTensor:
        return [value.data, value.unpack_hook]  # type: ignore[attr-defined]
    if not hasattr(type(value), "next_functions"):
        return None
    found = [node for node, _ in value.next_functions]
    for name in dir(type(value)):
        if name.startswith("_raw_saved_"):
            with suppress(RuntimeError):  # a backward pass has released it
                found.append(getattr(value, name))
    return found


class AfterEachOperator(TorchDispatchMode):
    """While this is entered, `callback` gets each operator's result. The base class is not public."""

    def __init__(self, callback: Callable[[Any], None]) -> None:
        super().__init__()
        self._callback = callback

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self._callback(result)
        return result


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether this is one of the tensors that `torch.compile` traces with: on "cuda", but with no memory."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A sparse tensor's indices and values. The public calls refuse one that is not coalesced."""
    return [tensor._indices(), tensor._values()]
