"""Watches a call, to tell whether its signature alone decides the shapes of its results.

Any doubt counts as no, which only means that the client goes on waiting for such calls.
"""

import dis
import functools
import os
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

from ...protocol import internals

_TRUSTED = os.path.dirname(torch.__file__) + os.sep, f"<{__name__.partition('.')[0]}."
_LASTING = re.compile(r"(STORE|DELETE)_(GLOBAL|ATTR|DEREF|SUBSCR|SLICE)")
_HARMLESS = frozenset(
    "abs all any callable getattr hasattr isinstance iter len max min round sorted sum".split()
)
_READING = frozenset({"item", "tolist", "numpy", "data_ptr"})
_BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@functools.lru_cache(maxsize=4096)
def _may_leave_traces(code: CodeType) -> bool:
    return any(
        _LASTING.match(each.opname)
        and not ("DEREF" in each.opname and each.argval in code.co_cellvars)
        for each in dis.get_instructions(code)
    )


@functools.cache
def _depends_on_values(name: str) -> bool:
    namespace, _, packet = name.partition("::")
    if namespace != "aten":
        return bool(packet)  # Nothing says what another library's op does.
    op = getattr(torch.ops.aten, packet, None)
    return op is not None and any(
        _BY_VALUES & set(getattr(op, each).tags) for each in op.overloads()
    )


def _is_harmless(function: Any, caller: FrameType) -> bool:
    owner, module = function.__self__, function.__module__ or ""
    if isinstance(owner, (list, dict)):
        own = list(caller.f_locals.values())
        scopes = caller.f_globals, *(vars(x) for x in own if isinstance(x, torch.nn.Module))
        is_local = id(owner) in map(id, own) and not any(
            id(owner) in map(id, s.values()) for s in scopes
        )
        return function.__name__ in ("items", "keys", "values", "get") or is_local
    if module == "builtins":
        return function.__name__ in _HARMLESS
    return module.partition(".")[0] in ("torch", "math") or isinstance(
        owner, (torch.Tensor, tuple, str)
    )


def watched(action: Callable[[], Any]) -> tuple[Any, bool]:
    doubts = []

    def observe(frame: FrameType, event: str, function: Any) -> None:
        is_trusted = frame.f_code.co_filename.startswith(_TRUSTED)
        if event == "call" and not is_trusted and _may_leave_traces(frame.f_code):
            doubts.append(frame.f_code)
        elif event == "c_call" and (
            function.__name__ in _READING or not (is_trusted or _is_harmless(function, frame))
        ):
            doubts.append(function)

    if sys.getprofile() or internals.is_profiling():
        return action(), False
    with internals.noting_ops() as names:
        try:
            sys.setprofile(observe)
            value = action()
        finally:
            sys.setprofile(None)
    return value, not doubts and not any(map(_depends_on_values, names))
