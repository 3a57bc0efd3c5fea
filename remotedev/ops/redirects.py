"""Kernels that only choose another op or kernel. The compiled core repeats their choices.

So a choice may depend only on the arguments' metadata, grad mode and torch's switches.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from .. import internals
from ..native.choice import compiled
from ..protocol.names import find_op


class Redirect(NamedTuple):
    """Has the first result of another op stand for the call's."""

    op: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}  # noqa: RUF012 - It is never changed.


NATIVE_KERNEL = Redirect(None)  # Leaves the call to the kernel that torch had.


class _ArgumentKind(IntEnum):
    """As in `native/csrc/redirects.h`."""

    GIVEN, DEFAULT, NONE, BOOL, REAL = range(5)


def taken(choice: Any) -> Any:
    """The result, for a choice other than `NATIVE_KERNEL`."""
    return choice.op(*choice.args, **choice.kwargs)[0] if type(choice) is Redirect else choice


def kernel_for(name: str, key: str, choose: Callable[..., Any]) -> Callable[..., Any]:
    """`choose` returns a `Redirect`, or else the call's result."""
    usual = torch.library.get_kernel(f"aten::{name}", key).call_boxed
    native, full_name = compiled(), f"aten::{name}".encode()

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        choice = choose(*args, **kwargs)
        if type(choice) is not Redirect:
            return choice
        if native and native.is_missing_redirect(full_name) and not internals.in_forward_ad():
            if choice is NATIVE_KERNEL:
                native.cache_redirect(full_name, "", [])
            elif words := _words(choice, _by_position(find_op(name), args, kwargs)):
                native.cache_redirect(full_name, choice.op.name(), words)
        return usual(keys, *args, **kwargs) if choice is NATIVE_KERNEL else taken(choice)

    return kernel


def _by_position(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    rest = internals.schema_of(op).arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, _ArgumentKind.DEFAULT) for argument in rest)]


def _words(redirect: Redirect, given: list[Any]) -> list[float] | None:
    """None if an argument was computed, or could have come from either of two places."""
    words: list[float] = []
    for value in _by_position(*redirect):
        if value is _ArgumentKind.DEFAULT or value is None:
            words += _ArgumentKind.NONE if value is None else _ArgumentKind.DEFAULT, 0
        elif type(value) in (bool, float):
            words += _ArgumentKind.BOOL if type(value) is bool else _ArgumentKind.REAL, value
        elif len(places := [n for n, each in enumerate(given) if each is value]) == 1:
            words += _ArgumentKind.GIVEN, places[0]
        else:
            return None
    return words
