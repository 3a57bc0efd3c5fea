"""What one object holds, without looking inside what it holds."""

import contextlib
import enum
import functools
import hashlib
import io
import logging
import operator
import pickle
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container
from typing import Any, NamedTuple

import torch

from ...protocol import generators

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype})
DEFINITIONS = (type, types.FunctionType, types.ModuleType)
_STATELESS = (
    *(torch.Tensor, torch.device, enum.Enum, logging.Logger, property, staticmethod, classmethod),
    *(types.CodeType, types.MethodType, types.BuiltinFunctionType, functools.partialmethod),
)
_TRANSPARENT = frozenset(
    {object, list, dict, set, tuple, frozenset, deque, OrderedDict, defaultdict, functools.partial}
    | {types.SimpleNamespace, types.CellType, *DEFINITIONS, *ATOMS}
)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


class Snapshot(NamedTuple):
    attributes: dict[str, Any]
    items: dict[Any, Any] | list[Any] | None
    native: Any  # Stands for the state that compiled code holds.
    pickled: bytes | None  # A digest of the state, if its class chooses what that is.


class _Layout(NamedTuple):
    slots: dict[str, Any]
    is_native: bool
    chooses_state: bool


@functools.lru_cache(maxsize=1024)
def _layout(kind: type) -> _Layout:
    slots = {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }
    is_native = any(
        base not in _TRANSPARENT
        # Each call sets a tokenizer's padding anew, so that is not state.
        and not str(base.__module__).startswith("tokenizers")
        and (
            base.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) != _HEAP_TYPE
            or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        )
        for base in kind.__mro__
    )
    # The client sends more of an optimizer than its class would.
    chooses_state = not issubclass(kind, torch.optim.Optimizer) and any(
        isinstance(getattr(kind, name, None), types.FunctionType)
        for name in ("__getstate__", "__reduce__", "__reduce_ex__")
    )
    return _Layout(slots, is_native, chooses_state)


def is_a_copy(value: Any) -> bool:
    """Whether it came by value and can change. What came by name is the worker's own."""
    if type(value) in (tuple, frozenset) or isinstance(value, _STATELESS):
        return False
    if str(type(value).__module__).startswith("triton."):  # A kernel changes only its caches.
        return False
    if isinstance(value, types.ModuleType):
        return sys.modules.get(value.__name__) is not value
    if isinstance(value, types.FunctionType):
        module = sys.modules.get(value.__globals__.get("__name__", ""))
        return getattr(module, "__dict__", None) is not value.__globals__
    if isinstance(value, type):
        found: Any = sys.modules.get(value.__module__)
        for name in value.__qualname__.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        return found is not value and not value.__flags__ & _IMMUTABLE_TYPE
    return type(value) in (list, dict) or not generators.stream_of(value)


def own_dict(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def take(value: Any, shared: Container[int]) -> Snapshot:
    """The objects whose ids are in `shared` have snapshots of their own."""
    kind: Any = type(value)
    if kind is dict or kind is list:
        return Snapshot({}, value.copy(), None, None)
    if isinstance(value, DEFINITIONS):
        return Snapshot(dict(vars(value)), None, None, None)
    layout = _layout(kind)
    attributes = dict(own_dict(value) or ())
    for name in ("cell_contents",) if kind is types.CellType else layout.slots:
        with contextlib.suppress(AttributeError, ValueError):  # It is empty.
            attributes[name] = object.__getattribute__(value, name)
    items: Any = None
    for base in OrderedDict, dict, list, set, deque:
        if isinstance(value, base):
            known: Any = base
            items = dict(known.items(value)) if hasattr(base, "items") else [*known.__iter__(value)]
            break
    if layout.is_native:
        native = _native(value, shared)
        return Snapshot(attributes, items, native, native[1] if native[0] == "opaque" else None)
    pickled = _digest(value, shared) if layout.chooses_state else None
    return Snapshot(attributes, items, None, pickled)


def _native(value: Any, shared: Container[int]) -> tuple[str, Any]:
    if (state := generators.state_of(value)) is not None:
        return "generator", pickle.dumps(state)
    if type(value).__module__ == "builtins" and hasattr(value, "__length_hint__"):
        return "iterator", operator.length_hint(value)
    if type(value) in (io.BytesIO, io.StringIO) and not value.closed:
        return "file", (value.getvalue(), value.tell())
    numpy = sys.modules.get("numpy")
    is_array = numpy and type(value) is numpy.ndarray and value.dtype.kind in "biufc"
    return "array" if is_array or type(value) is bytearray else "opaque", _digest(value, shared)


class _Digester(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO, root: Any, shared: Container[int]) -> None:
        super().__init__(buffer, 5)
        self._root, self._shared = root, shared

    def persistent_id(self, item: Any) -> Any:
        if type(item) in (str, bytes):  # By value, because pickle would compare identities.
            return hash(item)
        if item is self._root or type(item) in ATOMS:
            return None
        is_known = id(item) in self._shared or isinstance(item, (torch.Tensor, *DEFINITIONS))
        return id(item) if is_known else None


def _digest(value: Any, shared: Container[int]) -> bytes | None:
    buffer = io.BytesIO()
    try:
        _Digester(buffer, value, shared).dump(value)
    except Exception:  # What the call put in it cannot be pickled, which is a change too.
        return None
    return hashlib.sha1(buffer.getbuffer(), usedforsecurity=False).digest()
