"""Finds an indexed write whose values cannot fit, which meta kernels let through."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..operators import Operator

_MASKS = torch.bool, torch.uint8


def is_doubtful(operator: Operator, args: Sequence[Any]) -> bool:
    """If so, the worker is asked at once, so that its error is raised at this line."""
    match operator.base.removesuffix("_"):
        case "index_fill":
            return bool(args[2].dtype is not torch.int64 or args[2].dim() > 1)
        case "put":
            given = args[1].dtype, args[2].dtype, args[2].numel()
            return given != (torch.int64, args[0].dtype, args[1].numel())
        case "masked_scatter":
            sizes = zip(reversed(args[1].shape), reversed(args[0].shape), strict=False)
            return args[1].dim() > args[0].dim() or any(a not in (1, b) for a, b in sizes)
        case "index_put" | "_index_put_impl" | "_unsafe_index_put":
            return not _can_put(*args[:3])
    return False


def _can_put(tensor: Tensor, indices: list[Any], values: Tensor) -> bool:
    if values.dtype != tensor.dtype:
        return False
    # How many elements a mask picks depends on its values, so any count that fits will do.
    lengths = [n for index in indices if index is not None for n in index.shape[-1:]]
    return any(_fits(tensor, indices, values, n) for n in {1, *values.shape, *lengths})


def _fits(tensor: Tensor, indices: list[Any], values: Tensor, picked: int) -> bool:
    dim, indexed, shapes = 0, list[int](), list[Sequence[int]]()
    for index in indices:
        is_mask = index is not None and index.dtype in _MASKS
        covered = range(dim, dim := dim + (index.dim() if is_mask else 1))
        if is_mask and index.shape != tensor.shape[covered.start : dim]:
            return False
        if index is not None:
            if not is_mask and index.dtype not in (torch.int64, torch.int32):
                return False
            indexed += covered
            shapes.append((picked,) if is_mask else index.shape)
    if dim > tensor.dim():
        return False
    # The indices' shape takes the place of their dimensions, or comes first if these are apart.
    shape = [size for each, size in enumerate(tensor.shape) if each not in indexed]
    start = indexed[0] if indexed and indexed[-1] - indexed[0] < len(indexed) else 0
    with contextlib.suppress(ValueError):
        shape[start:start] = _broadcast(*shapes)
        return _broadcast(shape, values.shape) == shape
    return False


def _broadcast(*shapes: Sequence[int]) -> list[int]:
    """`torch.broadcast_shapes` imports sympy, which takes a second."""
    result = []
    for back in range(max(map(len, shapes), default=0), 0, -1):
        (size,) = {shape[-back] for shape in shapes if back <= len(shape)} - {1} or {1}
        result.append(size)
    return result
