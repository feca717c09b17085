"""Saving what the ranks hold between them. The other ranks' shards do not exist, so it cannot be done."""

import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...errors import SkippedValuesWarning, WillItFitError
from ...import_hook import after_import
from .. import state
from . import launch, torch_private

Function = Callable[..., Any]
_NOT_WRITTEN = "A distributed checkpoint was not written, because only rank 0 ran and it has one shard."


def watch_for_saving() -> None:
    after_import(torch_private.SAVER, lambda: torch_private.wrap_saver(_writing_nothing))
    after_import(torch_private.FSDP_STATES, lambda: torch_private.wrap_fsdp_gathering(_explained))
    after_import("torch.distributed.optim", _explain_zero)


def _is_alone() -> bool:
    return (launch.ranks or 1) > 1 and torch.distributed.is_initialized()


def _writing_nothing(save: Function) -> Function:
    """Saving takes no VRAM. One shard in N would be useless, and would replace a real checkpoint."""

    @functools.wraps(save)
    def save_state_dict(state_dict: Any, storage_writer: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("no_dist") or not _is_alone():
            return save(state_dict, storage_writer, *args, **kwargs)
        if isinstance(folder := getattr(storage_writer, "path", None), Path):
            folder.mkdir(parents=True, exist_ok=True)  # programs put files of their own beside the shards
        state.note(_NOT_WRITTEN)
        warnings.warn(_NOT_WRITTEN, SkippedValuesWarning, stacklevel=2)
        return torch.distributed.checkpoint.Metadata({})

    return save_state_dict


def _explain_zero() -> None:
    zero = sys.modules["torch.distributed.optim"].ZeroRedundancyOptimizer
    zero.consolidate_state_dict = _explained(zero.consolidate_state_dict)


def _explained(gather: Function) -> Function:
    """PyTorch finds the state incomplete, and says so in terms that suggest a fault in the program."""

    @functools.wraps(gather)
    def gather_state(*args: Any, **kwargs: Any) -> Any:
        try:
            return gather(*args, **kwargs)
        except (RuntimeError, EOFError, AssertionError) as error:
            if isinstance(error, torch.OutOfMemoryError) or not _is_alone():
                raise
            raise WillItFitError(
                "this program collects the optimizer's state from all ranks, and only rank 0 runs: "
                "stop before it saves, as `willitfit run --steps 2` does"
            ) from error

    return gather_state
