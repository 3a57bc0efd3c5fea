"""Corrects predictions by what the worker's own kernel did with a call of the same kind.

Fake tensors know neither cuDNN's strides nor another version of torch. So the first call of
each kind waits for the worker. A kind leaves sizes out, since they change with every token.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ...protocol.tensors import (
    TensorMeta,
    dense_strides,
    has_parts,
    is_dense,
    memory_order,
    meta_of,
)
from ...protocol.trees import leaves_of, map_leaves
from .prediction import Output

_SMALL = 8  # Larger numbers are sizes rather than dimensions or modes.


class _Fix(NamedTuple):
    dtype: torch.dtype | None  # None: the kernel returns nothing in this place.
    order: list[int]


Correction = list[_Fix | None]  # For each result. None leaves it as predicted.


def _form(meta: TensorMeta) -> Hashable:
    dtype, shape, strides = meta[:3]
    sizes = tuple(min(size, 2) for size in shape)
    return dtype, sizes, tuple(memory_order(shape, strides)), is_dense(shape, strides)


def kind_of(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return _form(meta_of(value)), value.is_cpu
    if isinstance(value, Output):
        return _form(value.meta)
    if isinstance(value, (list, tuple)):
        return tuple(map(kind_of, value))
    if type(value) is int:
        return max(-_SMALL, min(value, _SMALL))
    if isinstance(value, (float, complex)):
        return value == 0
    return None if isinstance(value, torch.Generator) else value


def learn(predicted: Any, actual: Any, opaque: Sequence[int]) -> Correction | None:
    """None if the two differ in a way that would not carry over to other sizes."""
    guesses, results = leaves_of(predicted), leaves_of(actual)
    if len(guesses) != len(results):
        return None
    fixes: Correction = []
    for position, (guess, result) in enumerate(zip(guesses, results, strict=True)):
        if position in opaque or not (isinstance(guess, Output) or torch.is_tensor(result)):
            fixes.append(None)
        elif result is None:
            fixes.append(_Fix(None, []))
        elif not isinstance(guess, Output) or has_parts(result) or guess.meta[1] != result.shape:
            return None
        elif guess.meta[:3] == meta_of(result)[:3]:
            fixes.append(None)
        else:
            order = memory_order(result.shape, result.stride())
            if result.numel() and not is_dense(result.shape, result.stride()):
                return None
            fixes.append(_Fix(result.dtype, order))
    return fixes


def apply(correction: Correction, predicted: Any) -> Any:
    fixes = iter(correction)

    def fixed(guess: Any) -> Any:
        if (fix := next(fixes)) is None:
            return guess
        shape = guess.meta[1]
        return fix.dtype and Output(
            (fix.dtype, shape, dense_strides(shape, fix.order), False, False)
        )

    return map_leaves(fixed, predicted)
