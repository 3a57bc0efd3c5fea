"""The history of allocations, for torch's memory viewer. The worker's GPU records it."""

import inspect
from typing import Any

import torch

from ..patches.patch import around
from ..runtime.asking import tune
from .switches import ask_gpu

_RECORD = "torch.cuda.memory._record_memory_history"
_is_recording = False


@around
def record(original: Any, enabled: Any = "all", *args: Any, **kwargs: Any) -> None:
    """It goes by this name, as the arguments of the one in `torch._C` change with each version."""
    global _is_recording
    memory = torch.cuda.memory
    legacy = isinstance(enabled, bool)
    form = memory._record_memory_history_legacy if legacy else memory._record_memory_history_impl
    options = dict(inspect.signature(form).bind(enabled, *args, **kwargs).arguments)
    options.pop("device", None)  # Torch records every device anyway.
    tune(_RECORD, lasts_as=_RECORD, **options)
    _is_recording = bool(enabled)


def is_recording() -> bool:
    return _is_recording


def snapshot(selection: Any = None) -> Any:
    """Of the current device's worker."""
    empty: dict[str, Any] = {"segments": [], "device_traces": [[]], "allocator_settings": {}}
    return ask_gpu("torch._C._cuda_memorySnapshot", empty, selection)
