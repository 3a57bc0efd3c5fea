"""Predicts an op's outputs by running torch's own C++ shape code on placeholder tensors.

Most ops are "structured": one function checks the arguments and allocates the outputs for every
device, then calls the op's out= form. Here that last call does nothing. This gives the real
checks and strides, and is quicker than fake tensors.
"""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from ... import internals
from ...protocol.internals import native_callable
from ...protocol.tensors import HANDLE_STEP, meta_of, set_lazy_bits
from ...protocol.trees import map_tensors
from ...session import handles
from ...tensors import targets
from ...tensors.storage import factory_for
from ...tensors.targets import Target
from .. import tables
from ..operators import Operator

_ADDRESS = (1 << 57) - HANDLE_STEP  # Just below the real handles.
_ALLOCATING = ("aten::empty.memory_format", "aten::empty_strided")
_META = torch.device("meta")
_FILLING = ("copy_", "fill_", "zero_")


class NotStructured(Exception):
    """The op leads to a kernel that only a real device has."""


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.structured: list[str] = []  # The ops being predicted, innermost last.


_thread = _ThreadState()


class _MetaTarget(Target):
    def __init__(self, index: int = 0) -> None:
        self.index = index


_meta_target = cache(_MetaTarget)
_placeholder_owner = _MetaTarget()
handles.bind_handle(_placeholder_owner, _ADDRESS, _placeholder_owner, lambda _: None)


@cache
def _composite_key(name: str, base: str, is_pointwise: bool) -> Any:
    if internals.has_kernel(name, "CompositeExplicitAutogradNonFunctional"):
        return internals.Key.CompositeExplicitAutogradNonFunctional
    if is_pointwise or base in tables.SAME_ON_EVERY_DEVICE:
        if internals.has_kernel(name, "CompositeExplicitAutograd"):
            return internals.Key.CompositeExplicitAutograd
    return None


def _key_for(operator: Operator) -> Any:
    if not operator.base or operator.is_out_variant:
        return None
    return _composite_key(operator.name, operator.base, torch.Tag.pointwise in operator.op.tags)


def _placeholder(meta_target: Target, tensor: torch.Tensor) -> torch.Tensor:
    meta = meta_of(tensor)
    return set_lazy_bits(factory_for(meta_target, meta).at(_ADDRESS), *meta[3:])


def predict(operator: Operator, target: Target, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _key_for(operator) is None:
        raise NotStructured
    meta_target = _meta_target(target.index)

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_cpu else _placeholder(meta_target, tensor)

    args, kwargs = map_tensors(stand_in, (args, kwargs))
    try:
        targets.thread.meta_target = meta_target
        return step(operator, args, kwargs)
    finally:
        targets.thread.meta_target = None


def step(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What each op does while another is being predicted."""
    meta_target: _MetaTarget = targets.thread.meta_target
    if operator.name in _ALLOCATING:
        return _placeholder(
            meta_target, native_callable(operator.op)(*args, **kwargs | {"device": _META})
        )
    if operator.base in _FILLING:
        return args[0]
    if operator.is_out_variant and _thread.structured[-1:] == [operator.base]:
        outputs = tuple(kwargs[str(key)] for key in operator.written)
        return outputs if len(outputs) > 1 else outputs[0]
    key = _key_for(operator)
    if key is None:
        raise NotStructured
    is_structured = key == internals.Key.CompositeExplicitAutogradNonFunctional
    base = operator.base if operator.base.endswith("__") else operator.base.removesuffix("_")
    _thread.structured.append(base if is_structured else "")
    try:
        return internals.call_kernel(operator.op, key, *args, **kwargs)
    finally:
        _thread.structured.pop()
