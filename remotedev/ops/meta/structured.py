"""Predicts an op's outputs by running torch's own C++ shape code on tensors that go nowhere.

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
from ...protocol.tensors import HANDLE_STEP, layout_of, set_lazy_bits
from ...session import handles
from ...tensors import targets
from ...tensors.storage import blueprint_for
from ...tensors.targets import Target
from .. import tables
from ..operators import Operator

_ADDRESS = (1 << 57) - HANDLE_STEP  # Just below the real handles.
_ALLOCATING = ("aten::empty.memory_format", "aten::empty_strided")
_META = torch.device("meta")
_FILLING = ("copy_", "fill_", "zero_")


class Unrehearsable(Exception):
    """The op leads to a kernel that only a real device has."""


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.structured: list[str] = []  # The ops being rehearsed, innermost last.


_thread = _ThreadState()


class _Stage(Target):
    def __init__(self, index: int = 0) -> None:
        self.index = index


_stage_for = cache(_Stage)
_stage_owner = _Stage()
handles.lease(_stage_owner, _ADDRESS, _stage_owner, lambda _: None)


@cache
def _composite_key(name: str, base: str, is_pointwise: bool) -> Any:
    if internals.has_kernel(name, "CompositeExplicitAutogradNonFunctional"):
        return internals.Key.CompositeExplicitAutogradNonFunctional
    if is_pointwise or base in tables.REHEARSED:
        if internals.has_kernel(name, "CompositeExplicitAutograd"):
            return internals.Key.CompositeExplicitAutograd
    return None


def _key_for(operator: Operator) -> Any:
    if not operator.base or operator.is_out_variant:
        return None
    return _composite_key(operator.name, operator.base, torch.Tag.pointwise in operator.op.tags)


def _prop(stage: Target, tensor: torch.Tensor) -> torch.Tensor:
    layout = layout_of(tensor)
    return set_lazy_bits(blueprint_for(stage, layout).at(_ADDRESS), *layout[3:])


def rehearse(
    operator: Operator, target: Target, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if _key_for(operator) is None:
        raise Unrehearsable
    stage = _stage_for(target.index)

    def stand_in(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(stand_in, value))
        return _prop(stage, value) if torch.is_tensor(value) and not value.is_cpu else value

    args, kwargs = stand_in(list(args)), {name: stand_in(value) for name, value in kwargs.items()}
    try:
        targets.thread.rehearsal = stage
        return step(operator, args, kwargs)
    finally:
        targets.thread.rehearsal = None


def step(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What each op does during a rehearsal."""
    stage: _Stage = targets.thread.rehearsal
    if operator.name in _ALLOCATING:
        return _prop(stage, native_callable(operator.op)(*args, **kwargs | {"device": _META}))
    if operator.base in _FILLING:
        return args[0]
    if operator.is_out_variant and _thread.structured[-1:] == [operator.base]:
        outputs = tuple(kwargs[str(key)] for key in operator.written)
        return outputs if len(outputs) > 1 else outputs[0]
    key = _key_for(operator)
    if key is None:
        raise Unrehearsable
    is_structured = key == internals.Key.CompositeExplicitAutogradNonFunctional
    base = operator.base if operator.base.endswith("__") else operator.base.removesuffix("_")
    _thread.structured.append(base if is_structured else "")
    try:
        return internals.call_kernel(operator.op, key, *args, **kwargs)
    finally:
        _thread.structured.pop()
