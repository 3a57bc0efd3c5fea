"""Notices what the program does to a value after it has stored that in `dev.kept`."""

import types
from collections import deque
from typing import Any

from torch import Tensor, nn

from ..protocol.internals import (
    own_buffers,
    own_children,
    own_parameters,
    unsaved_buffers,
    version_of,
)
from .jobs import Job
from .mirror import place_of
from .modules import RemoteModule
from .objects import RemoteObject

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_OPAQUE = (type, types.ModuleType, types.FunctionType, RemoteModule, RemoteObject, Job)
_TABLES = frozenset(vars(nn.Module())) - {"training"}


class Outline:
    """All that a value reaches, in a form that can be compared."""

    def __init__(self, root: Any, others: Any = ()) -> None:
        """`others` has the ids of objects that are kept under names of their own."""
        self.facts: list[Any] = []
        self.reached: dict[int, Any] = {}  # Alive, so that their ids are not reused.
        self.is_on_worker = False  # In part, at least.
        queue = [root]
        while queue:
            value = queue.pop()
            if type(value) in _PLAIN:
                self.facts.append(repr(value))
                continue
            self.facts.append(id(value))
            if id(value) not in self.reached:
                self.reached[id(value)] = value
                if value is not root and id(value) in others:
                    self.is_on_worker = True
                else:
                    queue += self._parts(value)

    def _parts(self, value: Any) -> list[Any]:
        if issubclass(type(value), _OPAQUE):
            return []
        if isinstance(value, Tensor):
            place = place_of(value)
            self.is_on_worker |= bool(place)
            # A parameter that moves is followed by itself, whatever holds it.
            if not (place and isinstance(value, nn.Parameter)):
                self.facts.append(place or value.is_inference() or version_of(value))
            return []
        parts = [*value, *value.values()] if isinstance(value, dict) else []
        parts += value if isinstance(value, (list, tuple, set, deque)) else ()
        return [*parts, getattr(value, "__dict__", None)]


class ModuleEdits:
    """One by one, so that they undo nothing that a job or the proxy did meanwhile."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._before = self._read()

    def _read(self) -> dict[str, dict[str, tuple[Any, Outline | None]]]:
        found: dict[str, dict[str, tuple[Any, Outline | None]]] = {}
        nodes = set(map(id, self._module.modules()))
        for path, node in self._module.named_modules():
            own = {name: each for name, each in vars(node).items() if name not in _TABLES}
            own |= {**own_parameters(node), **own_buffers(node)}
            found[path] = {name: (each, Outline(each, nodes)) for name, each in own.items()}
            found[path] |= {name: (child, None) for name, child in own_children(node).items()}
        return found

    def pending(self) -> list[tuple[str, str]]:
        """The path of a node, and the name of its attribute."""
        edits: list[tuple[str, str]] = []
        replaced: tuple[str, ...] = ()
        for path, now in self._read().items():
            if f"{path}.".startswith(replaced) or path not in self._before:
                continue
            before = self._before[path]
            for name in before | now:
                if _facts(before.get(name)) != _facts(now.get(name)):
                    edits.append((path, name))
                    replaced += (f"{path}.{name}.".lstrip("."),)
        return edits

    def apply(self, edits: list[tuple[str, str]], proxy: nn.Module) -> None:
        for path, name in edits:
            ours, theirs = self._module.get_submodule(path), proxy.get_submodule(path)
            if not hasattr(ours, name):
                delattr(theirs, name)
            elif name in own_buffers(ours) and name not in own_buffers(theirs):
                is_saved = name not in unsaved_buffers(ours)
                theirs.register_buffer(name, getattr(ours, name), is_saved)
            else:
                setattr(theirs, name, getattr(ours, name))
        self._before = self._read()


def _facts(entry: tuple[Any, Outline | None] | None) -> Any:
    return entry and (entry[1].facts if entry[1] else id(entry[0]))
