"""The usual calls of two norms, as CUDA's own fused ops. They need no graph on the worker.

Each gives None for a call that it does not cover.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..ops.redirects import call
from ..protocol.tensors import CHANNELS_LAST


def _batch_norm(x: Tensor, *rest: Any) -> Any:
    """The op chooses between cuDNN and torch's kernel as the composite does, also in backward."""
    *parameters, training, momentum, eps, may_use_cudnn = rest
    if not (training and may_use_cudnn and 2 < x.dim() < 6 and x.numel() > x.shape[1]):
        return None
    if not (
        x.is_contiguous()
        or x.is_contiguous(memory_format=CHANNELS_LAST.get(x.dim(), torch.contiguous_format))
    ):
        return None
    shape = x.shape[1:2]
    for part in parameters:
        if part is None or (part.shape, part.stride(), part.dtype) != (shape, (1,), torch.float32):
            return None
    return call(internals.training_batch_norm, x, *parameters, momentum, eps)


def _rms_norm(x: Tensor, shape: list[int], weight: Any = None, eps: Any = None) -> Any:
    if weight is None or weight.dtype != x.dtype or not (x.is_floating_point() and x.numel()):
        return None
    if not (x.is_contiguous() and list(weight.shape) == shape == list(x.shape[-len(shape) :])):
        return None
    return call(internals.fused_rms_norm, x, shape, weight, eps)


AS_ONE_OP: dict[str, Callable[..., Any]] = {"batch_norm": _batch_norm, "rms_norm": _rms_norm}
