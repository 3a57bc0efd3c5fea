"""Chooses which class a pickle fills, when the client sends one of its classes again.

cloudpickle would refill the class that it made before, under the objects that still use it. So a
class that something here holds is refilled only if that changes nothing. Otherwise it gets a twin.
"""

import enum
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..results import placement
from .snapshots import ATOMS, is_a_copy

_latest: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_keys: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_held: weakref.WeakSet[type] = weakref.WeakSet()
_twinned: set[str] = set()
_NOTES = {"__slotnames__", "_abc_impl", "__dict__", "__weakref__", "__annotations__"}


class Classes:
    """Those of one call."""

    def __init__(self) -> None:
        self._made: dict[str, type] = {}
        self._unchanged: set[str] = set()

    def make(self, skeleton: Callable[..., type], *arguments: Any) -> type:
        *details, key, extra = arguments
        kind, earlier = skeleton(*details, None, extra), _latest.get(key)
        if earlier and earlier.__bases__ == kind.__bases__:
            if earlier not in _held or key in self._unchanged:
                kind = earlier
        self._made[key], _keys[kind] = kind, key
        _latest.setdefault(key, kind)
        return kind

    def load(self, unpickle: Callable[[], Any], *, beside_job: bool) -> Any:
        loaded = unpickle()
        for key, kind in self._made.items():
            earlier = _latest.get(key, kind)
            # A job may be about to change its class. These two are of no use but as themselves.
            may_share = not beside_job or issubclass(kind, (enum.Enum, BaseException))
            if earlier is not kind and may_share and _is_same(earlier, kind):
                self._unchanged.add(key)
        if self._unchanged:
            loaded = unpickle()
        _twinned.update(key for key, kind in self._made.items() if _latest.get(key, kind) != kind)
        _latest.update(self._made)
        return loaded

    def join_twins(self, loaded: Iterable[Any]) -> None:
        """To the client's code, an instance of a twin is an instance of the class."""
        if _twinned.isdisjoint(self._made):
            return
        for each in loaded:
            if type(each) is types.FunctionType and is_a_copy(each):
                if "isinstance" in _names(each.__code__):
                    each.__globals__.setdefault("isinstance", _isinstance)

    def hold(self) -> None:
        """Something that outlives the call may use them."""
        _held.update(self._made.values())


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, kinds):
        return True
    if parts := kinds if type(kinds) is tuple else getattr(kinds, "__args__", ()):
        return any(_isinstance(value, part) for part in parts)
    key = _keys.get(kinds) if isinstance(kinds, type) else None
    return key is not None and any(_keys.get(base) == key for base in type(value).__mro__)


def _names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _is_same(first: Any, second: Any) -> bool:
    pairs, seen = [(first, second)], {}
    try:
        while pairs:
            old, new = pair = pairs.pop()
            if old is new or (id(old), id(new)) in seen:
                continue
            seen[id(old), id(new)] = pair  # Alive, so that their ids are not reused.
            (old_facts, old_parts), (new_facts, new_parts) = _open(old), _open(new)
            if old_facts != new_facts:
                return False
            pairs += zip((type(old), *old_parts), (type(new), *new_parts), strict=True)
    except Exception:  # What cannot be compared may differ.
        return False
    return True


def _open(value: Any) -> tuple[Any, Iterable[Any]]:
    """What is compared by value, and what is compared in turn."""
    kind = type(value)
    if kind in ATOMS or kind in (types.CodeType, set, frozenset, bytearray):
        return value, ()
    if kind in (list, tuple):
        return None, value
    if kind in (dict, types.MappingProxyType):
        return None, [*value, *value.values()]
    if isinstance(value, torch.Tensor):
        return (placement(value), value.requires_grad), ()
    if isinstance(value, type):
        members = {name: each for name, each in sorted(vars(value).items()) if name not in _NOTES}
        return _keys[value], (value.__bases__, members)
    if kind is types.FunctionType:
        used = {name: value.__globals__.get(name) for name in _names(value.__code__)}
        used.pop("isinstance", None)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, (used, cells, value.__defaults__, value.__kwdefaults__, vars(value))
    if kind is types.ModuleType:
        return None, [{k: v for k, v in vars(value).items() if k != "__builtins__"}]
    if kind in (staticmethod, classmethod):
        return None, [value.__func__]
    if kind is property:
        return None, (value.fget, value.fset, value.fdel)
    if isinstance(value, enum.Enum):
        return value.name, [value.value]
    if hasattr(value, "cache_info"):
        return value.cache_parameters(), [value.__wrapped__]
    if isinstance(reduced := value.__reduce_ex__(4), str):
        return id(value), ()
    return None, (*reduced[:3], *(list(items or ()) for items in reduced[3:5]))
