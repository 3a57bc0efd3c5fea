"""Kernels that only choose other ops or another kernel. The compiled core repeats their choices.

So a choice may depend only on the arguments' metadata, grad mode and torch's switches.
"""

import threading
import weakref
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch

from .. import internals
from ..native.choice import compiled
from ..protocol.internals import schema_of
from ..protocol.names import find_op
from ..protocol.trees import tensors_in

NATIVE_KERNEL = object()  # Leaves the call to the kernel that torch had.
_NOT_GIVEN = object()


class _Source(IntEnum):
    """As in `native/csrc/redirects.h`."""

    TENSOR, CONSTANT, DEFAULT = range(3)


class _Trace:
    """The ops that one choice has called."""

    def __init__(self, given: list[Any]) -> None:
        self.steps: list[tuple[str, str, tuple[Any, ...]]] = []
        self.is_whole = True  # False once an op has got a tensor from somewhere else.
        self._tensors = [weakref.ref(x) if torch.is_tensor(x) else None for x in given]

    def add(self, op: Any, arguments: list[Any], result: torch.Tensor) -> None:
        name, _, overload = op.name().partition(".")
        self.steps.append((name, overload, tuple(map(self._source_of, arguments))))
        self._tensors.append(weakref.ref(result))

    def _source_of(self, value: Any) -> tuple[int, Any]:
        if not tensors_in(value):
            return (_Source.DEFAULT, None) if value is _NOT_GIVEN else (_Source.CONSTANT, value)
        places = [place for place, ref in enumerate(self._tensors) if ref and ref() is value]
        self.is_whole &= bool(places)
        return _Source.TENSOR, max(places, default=0)

    def has_made(self, result: Any) -> bool:
        last = self._tensors[-1]
        return bool(self.is_whole and self.steps and last and last() is result)


class _ThreadState(threading.local):
    trace: _Trace | None = None


_thread = _ThreadState()


def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The first result of an op. A choice that calls all its ops this way can be repeated."""
    result = op(*args, **kwargs)
    result = result[0] if isinstance(result, tuple) else result
    if trace := _thread.trace:
        trace.add(op, _by_position(op, args, kwargs), result)
    return result


def kernel_for(name: str, key: str, choose: Callable[..., Any]) -> Callable[..., Any]:
    """`choose` returns the call's result, or `NATIVE_KERNEL`."""
    usual = torch.library.get_kernel(f"aten::{name}", key).call_boxed
    native, full_name = compiled(), f"aten::{name}".encode()

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, trace = _thread.trace, None
        if native and native.is_missing_redirect(full_name) and not internals.in_forward_ad():
            trace = _Trace(_by_position(find_op(name), args, kwargs))
        try:
            _thread.trace = trace
            result = choose(*args, **kwargs)
        finally:
            _thread.trace = outer
        if native and trace and (result is NATIVE_KERNEL or trace.has_made(result)):
            steps = () if result is NATIVE_KERNEL else tuple(trace.steps)
            native.cache_redirect(full_name, steps)
        return usual(keys, *args, **kwargs) if result is NATIVE_KERNEL else result

    return kernel


def _by_position(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    rest = schema_of(op).arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, _NOT_GIVEN) for argument in rest)]
