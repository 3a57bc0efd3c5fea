"""Keeps bitsandbytes from this machine's CUDA runtime, whose errors end the process."""

from typing import Any

import torch

from ...native.base import TYPE
from ..patch import around


@around
def state_buffer(original: Any, optimizer: Any, p: Any, dtype: Any = torch.float32) -> Any:
    """A paged optimizer then computes the same, but its state cannot leave the GPU."""
    is_remote = p.device.type == TYPE.name
    return torch.zeros_like(p, dtype=dtype) if is_remote else original(optimizer, p, dtype)
