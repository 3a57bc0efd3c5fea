"""Tells that a function would pickle as it did before, without pickling it."""

import functools
import sys
import types
from itertools import chain
from typing import Any

import torch

from . import own_code

_IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, torch.dtype, types.BuiltinFunctionType}
)
_ABSENT = object()


class _Mutable(Exception):
    """It reaches something that could change while staying the same object."""


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return tuple(dict.fromkeys(sum(inner, code.co_names)))


def _goes_by_name(value: Any) -> bool:
    is_module = isinstance(value, types.ModuleType)
    module = value if is_module else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__" or own_code.is_own(module):
        return False
    found = sys.modules.get(value.__name__) if is_module else vars(module).get(value.__qualname__)
    return found is value


def _collect(value: Any, parts: list[Any], seen: set[int]) -> None:
    parts.append(value)
    kind = type(value)
    if kind is types.BuiltinFunctionType and not isinstance(
        value.__self__, types.ModuleType | None
    ):
        raise _Mutable  # A method, such as a list's `append`.
    if kind in _IMMUTABLE or value is _ABSENT or id(value) in seen:
        return
    seen.add(id(value))
    if kind is tuple:
        held: Any = value
    elif isinstance(value, (type, types.ModuleType, types.FunctionType)) and _goes_by_name(value):
        held = ()
    elif kind is types.FunctionType and not vars(value):
        if parts[0] is value:  # A lambda is a new object each time that its line runs.
            parts[0] = value.__globals__
        parts.append(value.__code__)
        held = [value.__globals__.get(name, _ABSENT) for name in _names(value.__code__)]
        parts += value.__closure__ or ()  # An assignment comes back to the very cell.
        held += [cell.cell_contents for cell in value.__closure__ or ()]
        held += value.__defaults__, *chain.from_iterable((value.__kwdefaults__ or {}).items())
    else:
        raise _Mutable
    for each in held:
        _collect(each, parts, seen)


def parts_of(function: Any) -> list[Any] | None:
    """All that its pickle depends on, to be compared by identity. None if that is not enough."""
    parts: list[Any] = []
    try:
        _collect(function, parts, set())
    except (_Mutable, ValueError):  # The second is for an empty cell.
        return None
    return parts
