"""Predicts a pointwise op on contiguous tensors from an earlier call with other sizes."""

from collections.abc import Sequence
from typing import Any

import torch

from ...protocol.tensors import TensorMeta, dense_strides
from ..operators import Operator

_dtypes: dict[Any, torch.dtype] = {}


def _kind_and_shape(operator: Operator, args: Sequence[Any]) -> tuple[Any, Any]:
    """All that the result's dtype depends on, and its shape. None if the call is not that plain."""
    kind: list[Any] = [operator, torch.get_default_dtype()]
    shape: tuple[int, ...] = ()
    for position, arg in enumerate(args):
        if isinstance(arg, torch.Tensor):
            sizes = tuple(arg.shape)
            if arg.stride() != dense_strides(sizes) or 0 in sizes:
                return None, None
            kind.append((arg.dtype, not sizes))
            if sizes != shape:
                rank = max(len(sizes), len(shape))
                pairs = list(
                    zip(*((1,) * (rank - len(s)) + s for s in (sizes, shape)), strict=True)
                )
                if any(a != b and min(a, b) != 1 for a, b in pairs):
                    return None, None
                shape = tuple(map(max, pairs))
        elif type(arg) is float or (type(arg) is int and position in operator.data_arguments):
            kind.append(type(arg))
        elif arg is None or type(arg) is str:
            kind.append(arg)
        else:
            return None, None
    return tuple(kind), shape


def recall(operator: Operator, args: Sequence[Any]) -> TensorMeta | None:
    kind, shape = _kind_and_shape(operator, args)
    dtype = _dtypes.get(kind)
    return None if dtype is None else (dtype, shape, dense_strides(shape), False, False)


def remember(operator: Operator, args: Sequence[Any], meta: TensorMeta) -> None:
    kind, shape = _kind_and_shape(operator, args)
    if kind and meta[1:] == (shape, dense_strides(shape), False, False):
        _dtypes[kind] = meta[0]
