"""Predicts, by arithmetic alone, the ops whose shapes are new with each token that is generated."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...protocol.tensors import TensorMeta, dense_strides, meta_of

_MOST_REMEMBERED = 256
# Their results depend on the number of keys only in this place, if in any.
_ATTENTION = {
    "aten::_scaled_dot_product_flash_attention_for_cpu": None,
    "aten::_scaled_dot_product_efficient_attention": None,
    "aten::_scaled_dot_product_flash_attention": 5,
    "aten::_scaled_dot_product_cudnn_attention": 5,
}
_predicted: dict[Any, tuple[Any, bool]] = {}


def concatenated(tensors: list[torch.Tensor], dim: int = 0) -> TensorMeta | None:
    """The result of a `cat` that is plainly valid, and plainly contiguous."""
    if not tensors or not -len(shape := list(tensors[0].shape)) <= dim < len(shape):
        return None
    first, shape[dim] = tensors[0], 0
    # One input that cannot be taken for channels last decides the layout.
    if not first.is_contiguous() or (len(shape) > 3 and not (first.stride(1) > 1 < first.size(-1))):
        return None
    length = 0
    for tensor in tensors:
        sizes = list(tensor.shape)
        if len(sizes) != len(shape) or tensor.dtype is not first.dtype or 0 in sizes:
            return None
        length, sizes[dim] = length + sizes[dim], 0
        if sizes != shape:
            return None
    shape[dim] = length
    return first.dtype, tuple(shape), dense_strides(shape), False, False


def attention(
    name: str,
    place: object,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    predict: Callable[[], tuple[Any, bool]],
) -> tuple[Any, bool]:
    """What `predict` gives, from an earlier call on `place` that had another number of keys."""
    if name not in _ATTENTION or not (kind := _kind_of([*args, *kwargs.values()])):
        return predict()
    kind = name, place, kind, tuple(kwargs)
    if kind not in _predicted:
        if len(_predicted) >= _MOST_REMEMBERED:
            _predicted.clear()
        _predicted[kind] = predict()
    results, is_faked = _predicted[kind]
    if (position := _ATTENTION[name]) is not None:
        results = (*results[:position], args[1].size(2), *results[position + 1 :])
    return results, is_faked


def _kind_of(values: list[Any]) -> Any:
    """All but the number of keys. None if the arguments disagree on that, or have a flag on."""
    query, key, value, *rest = values
    if key.dim() != 4 or value.dim() != 4 or (keys := key.size(2)) != value.size(2) or keys < 2:
        return None
    kind: list[Any] = [meta_of(query)]
    for tensor in key, value:
        kind.append((tensor.dtype, tensor.shape[:2], tensor.size(3), tensor.stride(3)))
    for each in rest:
        if each is True:  # One of them asks for the whole matrix of weights.
            return None
        if isinstance(each, torch.Tensor):
            if each.shape[-1:] != (keys,):
                return None
            each = each.dtype, each.shape[:-1], each.stride(-1)
        kind.append(each)
    return tuple(kind)
