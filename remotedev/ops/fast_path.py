"""Caches a plan in the compiled core, so that the next such call never reaches Python."""

from enum import IntEnum
from typing import Any

from .. import internals
from ..native.compiled import CompiledCore
from ..session.handles import NativeHandleRef
from ..tensors.storage import TensorFactory
from .plans import Argument, Plan

_HAS_GROUPS, _ALWAYS_AFTER, _AFTER_IF_NOTED = 1, 2, 4


class _Step(IntEnum):
    """As in `native/csrc/kernels.h`."""

    ARGUMENT, NEW, NOTHING, INTEGER, TENSORS, COUNT_WRITES, END = range(7)


class _OnlyInPython(Exception):
    """A result is of a kind that the core cannot make."""


def cache(core: CompiledCore, name: bytes, plan: Plan, values: list[Any]) -> None:
    operator, target = plan.operator, plan.target
    schema = internals.find_schema(*name.decode().partition(".")[::2])
    names = [argument.name for argument in schema.arguments]

    def position(key: int | str) -> int:
        return names.index(key) if isinstance(key, str) else key

    def steps_for(node: Any) -> list[int]:
        if type(node) is Argument:
            return [_Step.ARGUMENT, position(node.key)]
        if type(node) is TensorFactory:
            return [_Step.NEW, *core.description_of(target.index, node.meta)]
        if type(node) is int:
            return [_Step.INTEGER, node]
        if isinstance(node, (list, tuple)):
            return [_Step.TENSORS, len(node), *(n for item in node for n in steps_for(item))]
        if node is not None:
            raise _OnlyInPython
        return [_Step.NOTHING]

    count = len(schema.returns)
    try:
        steps = [
            n
            for node in (plan.results if count > 1 else [plan.results] * count)
            for n in steps_for(node)
        ]
    except _OnlyInPython:
        return
    for key in operator.written_lists:
        steps += _Step.COUNT_WRITES, position(key)
    flags = (
        _HAS_GROUPS * bool(operator.setting_groups)
        + _ALWAYS_AFTER * operator.is_factory
        + _AFTER_IF_NOTED * operator.mixes_into_self
    )
    objects = plan, plan.handle, plan.after, *plan.session.lane, NativeHandleRef(target), target
    core.cache_plan(name, tuple(values), objects, flags, [*steps, _Step.END])
