"""An extension that is installed at both ends. It moves to a worker with its first remote tensor.

It may keep state, so the worker repeats the calls made so far, and then gets all later ones.
"""

import contextlib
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
from ..protocol.trees import tensors_among
from ..session.session import Session
from ..tensors.targets import Target
from . import calling

_HISTORY_BYTES = 16 << 20


class _Extension:
    def __init__(self, name: str) -> None:
        self._name, self._homes = name, dict[Session, Target]()
        self._history: list[tuple[str, bytes]] = []
        self._done_here = 0  # How much of it this process's own copy has run.
        self._unrepeatable = ""  # Why the history is not whole, if it is not.
        self._room, self._process = _HISTORY_BYTES, 0
        self.functions: dict[str, Callable[..., Any]] = {}

    def _refusal(self, reason: str) -> RemoteError:
        return RemoteError(
            f"{self._name} is compiled code that would have to run both here and on the worker, "
            f"because {reason}. To keep all of it on the worker, start the script with "
            f"remotedev run --from-worker {self._name.partition('.')[0]}."
        )

    def call(self, name: str, args: Any, kwargs: Any) -> Any:
        tensors = tensors_among(args, kwargs)
        if target := calling.target_among(tensors):
            self._move_to(target)
            return calling.call(name, args, kwargs)
        if self._homes and self._process != os.getpid():
            self._move_back()
        given = self._written_down(args, kwargs, sum(x.numel() * x.itemsize for x in tensors))
        homes = list(self._homes.values())
        for other in () if tensors else homes[1:]:
            calling.call(name, args, kwargs, other)
        if homes:
            result = calling.call(name, args, kwargs, homes[0])
        else:
            result = self.functions[name](*args, **kwargs)
        if given:
            self._history.append((name, given))
            self._done_here += not homes
        return result

    def call_method(self, name: str, method: Any, args: Any, kwargs: Any) -> Any:
        self._unrepeatable = f"{name} works on a compiled object of this machine"
        if self._homes or calling.target_among(tensors_among(args, kwargs)):
            raise self._refusal(self._unrepeatable)
        return method(*args, **kwargs)

    def _written_down(self, args: Any, kwargs: Any, nbytes: int) -> bytes | None:
        with contextlib.suppress(TypeError, AttributeError, RuntimeError, pickle.PicklingError):
            if not self._unrepeatable and nbytes < self._room:
                data = pickle.dumps((args, kwargs))
                self._room -= len(data)
                return data
        self._unrepeatable = self._unrepeatable or "its calls so far are too large to repeat"
        return None

    def _move_to(self, target: Target) -> None:
        if target.session not in self._homes:
            if self._unrepeatable:
                raise self._refusal(self._unrepeatable)
            calling.on_worker(target, "repeat", self._name, self._history)
            self._homes[target.session], self._process = target, os.getpid()

    def _move_back(self) -> None:
        """In a forked child, such as a DataLoader's, which has no worker."""
        if self._unrepeatable:
            raise self._refusal(self._unrepeatable)
        self._homes.clear()
        for name, given in self._history[self._done_here :]:
            args, kwargs = pickle.loads(given)
            self.functions[name](*args, **kwargs)
        self._done_here = len(self._history)


def _forwarding(extension: _Extension, module: str, name: str, function: Any) -> Any:
    extension.functions[path := f"{module}:{name}"] = function

    @functools.wraps(function)
    def forwarded(*args: Any, **kwargs: Any) -> Any:
        return extension.call(path, args, kwargs)

    forwarded.__module__, forwarded.__qualname__ = module, name
    return breaks_graphs(forwarded)


def _watching(extension: _Extension, name: str, method: Any) -> Any:
    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return extension.call_method(name, method, args, kwargs)

    return watched


def _guard_members(extension: _Extension, owner: Any, module: str, prefix: str = "") -> None:
    for name, member in list(vars(owner).items()):
        if type(member).__name__ == "instancemethod":
            setattr(owner, name, _watching(extension, prefix + name, getattr(owner, name)))
        elif isinstance(member, staticmethod) and not name.startswith("_"):
            function = _forwarding(extension, module, prefix + name, getattr(owner, name))
            setattr(owner, name, staticmethod(function))
        elif inspect.isbuiltin(member) and not prefix:
            setattr(owner, name, _forwarding(extension, module, name, member))
        elif isinstance(member, type) and member.__module__ == module:
            if not hasattr(member, "__members__"):  # An enum is plain data.
                _guard_members(extension, member, module, f"{prefix}{name}.")
        elif isinstance(member, ModuleType) and member.__name__ == f"{module}.{name}":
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
