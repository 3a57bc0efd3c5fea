"""Replaces a module's attributes, also where other modules have imported them by name."""

import sys
from types import ModuleType
from typing import Any

from .. import internals


def rebind(module: ModuleType, changes: dict[str, Any]) -> None:
    replaced = {}
    for name, value in changes.items():
        if callable(original := vars(module).get(name)):
            replaced[name, id(original)] = original, value
        vars(module)[name] = value
    wanted = {name for name, _ in replaced}
    for other in list(sys.modules.values()) if wanted else ():
        if issubclass(type(other), ModuleType) and other not in internals.HOLDING_ORIGINALS:
            names = object.__getattribute__(other, "__dict__")  # A lazy one must not load.
            for name in names.keys() & wanted:
                if (name, id(names[name])) in replaced:
                    names[name] = replaced[name, id(names[name])][1]
