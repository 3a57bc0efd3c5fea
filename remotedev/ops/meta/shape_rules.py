"""Output metadata for common ops that are not structured, and that fake tensors are slow at
or get wrong.

A rule covers only calls that are plainly valid, and returns None for the rest.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...protocol.tensors import dense_strides, is_dense, memory_order
from ...tensors import targets

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def blank(shape: Any, dtype: torch.dtype, strides: Any = None) -> Tensor:
    strides = dense_strides(shape) if strides is None else strides
    return torch.empty_strided(tuple(shape), strides, dtype=dtype, device="meta")


def like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    strides = tensor.stride()
    if not is_dense(tensor.shape, strides):
        strides = dense_strides(tensor.shape, memory_order(tensor.shape, strides))
    return blank(tensor.shape, dtype or tensor.dtype, strides)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.dtype in _FLOATS and is_dense(tensor.shape, tensor.stride())


def _relu(x: Tensor) -> Any:
    return like(x) if _is_plain(x) else None


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    is_plain = _is_plain(x) and x.is_contiguous() and dtype is None and -x.dim() <= dim < x.dim()
    return blank(x.shape, x.dtype) if is_plain else None


def _native_dropout(x: Tensor, *_: Any) -> Any:
    return (like(x), like(x, torch.bool)) if _is_plain(x) else None


def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Any:
    if weight.dim() != 2 or indices.dtype not in (torch.int64, torch.int32):
        return None
    return blank((*indices.shape, weight.shape[1]), weight.dtype)


def _native_layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, _: float) -> Any:
    given = [part for part in (weight, bias) if part is not None]
    if x.dtype not in _FLOATS[:2] or not shape or list(x.shape[-len(shape) :]) != shape:
        return None
    if any(list(part.shape) != shape or part.dtype != x.dtype for part in given):
        return None
    statistic = blank((*x.shape[: -len(shape)], *[1] * len(shape)), x.dtype)
    return blank(x.shape, x.dtype), statistic, statistic


def _batch_norm_with_update(x: Tensor, *rest: Any) -> Any:
    """Fake tensors would ask this machine's cuDNN for the size of its workspace."""
    given = [part for part in rest[:4] if part is not None]
    if not _is_plain(x) or x.dim() < 2 or any(part.shape != x.shape[1:2] for part in given):
        return None
    if x.dtype is torch.float64 or any(part.dtype is not torch.float32 for part in given):
        return None
    statistic = blank(x.shape[1:2], torch.float32)
    return like(x), statistic, statistic, blank((0,), torch.uint8)


def _native_batch_norm(x: Tensor, *rest: Any) -> Any:
    is_plain = (
        x.is_contiguous()
        and x.dtype is torch.float32
        and x.numel()
        and (rest[4] or rest[2] is not None)
    )
    found = (
        _batch_norm_with_update(x, *rest)
        if is_plain and (rest[2] is None) == (rest[3] is None)
        else None
    )
    if found and not rest[4] and targets.resolve(x.device).device.type == "cpu":
        return found[0], *[blank((0,), x.dtype)] * 2  # A GPU returns the running statistics.
    return found and found[:3]


def _native_batch_norm_backward(gradient: Tensor, x: Tensor, *rest: Any) -> Any:
    is_plain = gradient.is_contiguous() and x.is_contiguous() and gradient.dtype is x.dtype
    return _batch_norm_backward(gradient, x, *rest) if is_plain else None


def _native_layer_norm_backward(_: Tensor, x: Tensor, *rest: Any) -> Any:
    parameters = rest[3:5]
    if any(part is None or part.dtype is not x.dtype for part in parameters):
        return None
    return blank(x.shape, x.dtype), *(blank(part.shape, x.dtype) for part in parameters)


def _batch_norm_backward(_: Tensor, x: Tensor, weight: Any, *__: Any) -> Any:
    return (like(x), like(weight), like(weight)) if _is_plain(x) and weight is not None else None


def _fused_rms_norm(x: Tensor, shape: list[int], *_: Any) -> Any:
    wide = torch.promote_types(x.dtype, torch.float32)
    rstd = blank((*x.shape[: -len(shape)], *[1] * len(shape)), wide)
    return (like(x), rstd) if x.is_contiguous() else None


def _multilabel_margin_loss(x: Tensor, labels: Tensor, _: int) -> Any:
    """Fake tensors give an unbatched input's unreduced loss a batch dimension."""
    if x.dim() > 1 or labels.shape != x.shape or not x.numel():
        return None
    return blank((), x.dtype), blank(x.shape, x.dtype)


def _flash_attention_on_cpu(query: Tensor, *_: Any, **__: Any) -> Any:
    """Torch 2.10 says that the second result is always float32."""
    if query.dtype is not torch.float64 or query.dim() != 4:
        return None
    batch, heads, length, _width = query.shape
    return like(query), blank((batch, length, heads), query.dtype).transpose(1, 2)


def _in_place(x: Tensor, *_: Any, **__: Any) -> Any:
    return x if x.dtype in _FLOATS else None


RULES: dict[str, Callable[..., Any]] = {
    "aten::relu": _relu,
    "aten::_safe_softmax": _safe_softmax,
    "aten::native_dropout": _native_dropout,
    "aten::embedding": _embedding,
    "aten::native_layer_norm": _native_layer_norm,
    "aten::_batch_norm_with_update": _batch_norm_with_update,
    "aten::native_batch_norm": _native_batch_norm,
    "aten::native_batch_norm_backward": _native_batch_norm_backward,
    "aten::native_layer_norm_backward": _native_layer_norm_backward,
    "aten::batch_norm_backward": _batch_norm_backward,
    "aten::_fused_rms_norm": _fused_rms_norm,
    "aten::multilabel_margin_loss_forward": _multilabel_margin_loss,
    "aten::_scaled_dot_product_flash_attention_for_cpu": _flash_attention_on_cpu,
    "aten::zero_": lambda x: x,
    "aten::fill_.Scalar": lambda x, _: x,
    "aten::relu_": _in_place,
    "aten::bernoulli_.float": lambda x, p=0.5, **_: x if 0 <= p <= 1 else None,
}
