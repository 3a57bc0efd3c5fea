"""An extension that is installed at both ends. It moves to a worker with its first remote tensor.

It may keep state, so the worker repeats the calls made so far, and then gets all later ones.
"""

import functools
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any

from ..cuda_mode import foreign
from ..errors import RemoteError
from ..internals import breaks_graphs
from ..patches.patch import Patch, apply, around
from ..session.session import Session
from ..tensors.targets import Target
from . import calling

_HISTORY_BYTES = 16 << 20


class _Extension:
    def __init__(self, name: str) -> None:
        self._name, self._homes = name, dict[Session, Target]()
        self._history: list[tuple[str, bytes]] | None = []  # None once it cannot be repeated.
        self._room, self._process = _HISTORY_BYTES, 0
        self.remedy = f"Start the script with remotedev run --from-worker {name.partition('.')[0]}."

    def call(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        tensors = calling.tensors_among(args, kwargs)
        if target := calling.target_among(tensors):
            self._move_to(target)
            return calling.call(name, args, kwargs)
        earlier = self._written_down(
            name, args, kwargs, sum(x.numel() * x.itemsize for x in tensors)
        )
        homes = list(self._homes.values()) if self._process == os.getpid() else []
        for other in () if tensors else homes[1:]:
            calling.call(name, args, kwargs, other)
        result = calling.call(name, args, kwargs, homes[0]) if homes else function(*args, **kwargs)
        if earlier and self._history is not None:
            self._history.append((name, earlier))
        return result

    def _written_down(self, name: str, args: Any, kwargs: Any, nbytes: int) -> bytes | None:
        try:
            if self._history is not None and nbytes < self._room:
                data = pickle.dumps((args, kwargs))
                self._room -= len(data) + len(name)
                return data
        except (TypeError, AttributeError, RuntimeError, pickle.PicklingError):
            pass
        self._history = None
        return None

    def _move_to(self, target: Target) -> None:
        if target.session in self._homes:
            return
        if self._history is None:
            raise RemoteError(
                f"{self._name} has done work on this machine that is too large to repeat on the "
                f"worker, so it cannot be given a remote tensor. {self.remedy}"
            )
        calling.on_worker(target, "repeat", self._name, self._history)
        self._homes[target.session], self._process = target, os.getpid()


def _forwarding(extension: _Extension, owner: ModuleType, name: str, function: Any) -> Any:
    @functools.wraps(function)
    def forwarded(*args: Any, **kwargs: Any) -> Any:
        return extension.call(function, f"{owner.__name__}:{name}", args, kwargs)

    forwarded.__module__, forwarded.__qualname__ = owner.__name__, name
    return breaks_graphs(forwarded)


def _refusing_tensors(extension: _Extension, name: str, method: Any) -> Any:
    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if calling.target_among(calling.tensors_among(args, kwargs)):
            raise RemoteError(
                f"{name} is a method of a compiled object on this machine, and cannot read a "
                f"tensor that is on a remote GPU. {extension.remedy}"
            )
        return method(*args, **kwargs)

    return guarded


def _guard_members(extension: _Extension, owner: Any, path: str) -> None:
    for name, member in list(vars(owner).items()):
        if type(member).__name__ == "instancemethod":
            setattr(
                owner, name, _refusing_tensors(extension, f"{path}.{name}", getattr(owner, name))
            )
        elif inspect.isbuiltin(member) and isinstance(owner, ModuleType):
            setattr(owner, name, _forwarding(extension, owner, name, member))
        elif isinstance(member, type) and member.__module__ == path:
            _guard_members(extension, member, f"{path}.{name}")
        elif isinstance(member, ModuleType) and member.__name__ == f"{path}.{name}":
            _guard_members(extension, member, member.__name__)


def _guard(module: ModuleType) -> None:
    if foreign.uses_torch(vars(module).get("__file__")):
        _guard_members(_Extension(module.__name__), module, module.__name__)


@around
def _load(original: Any, loader: Any, module: ModuleType) -> None:
    original(loader, module)
    _guard(module)


@functools.cache
def guard() -> None:
    reason = "a compiled function would take handles for pointers"
    apply([Patch("importlib.machinery:ExtensionFileLoader.exec_module", reason, _load)])
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            if isinstance(getattr(vars(module).get("__spec__"), "loader", 0), ExtensionFileLoader):
                _guard(module)
