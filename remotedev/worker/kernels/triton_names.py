"""Describes this machine's Triton to a client that has none."""

import contextlib
import importlib.metadata
import importlib.util
import os
import pkgutil
import sys
import types
from operator import attrgetter
from typing import Any

from .triton_sources import import_triton

_PLAIN = type(None), bool, int, float, str


def usable_version(devices: list[str]) -> str:
    """Empty if Triton cannot run here. Importing it would slow every start."""
    is_interpreting = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes")
    if (devices == ["cpu"] and not is_interpreting) or not importlib.util.find_spec("triton"):
        return ""
    for name in "triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return str(import_triton().__version__)


def _home_of(value: Any, found_at: str) -> str:
    """Where it is defined, so that all of its names give one object."""
    module, path = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    for each in path, found_at.rpartition(":")[2]:
        with contextlib.suppress(AttributeError, KeyError, TypeError):
            if attrgetter(each)(sys.modules[module]) is value and module.startswith("triton"):
                return f"{module}:{each}"
    return found_at


def _entry(value: Any, found_at: str) -> list[Any]:
    if type(value) in _PLAIN:
        return ["value", value]
    if isinstance(value, types.ModuleType):
        return ["module", value.__name__]
    if type(value) is import_triton().language.dtype:
        asked = [name for name in dir(value) if name.startswith(("is_", "get_int", "codegen_name"))]
        answers = {}
        for name in asked:
            with contextlib.suppress(TypeError, RuntimeError, AssertionError):
                answers[name] = getattr(value, name)()
        facts = {name: each for name, each in vars(value).items() if type(each) in _PLAIN}
        return ["dtype", f"triton.language.core:{value.codegen_name()}", facts, answers]
    if isinstance(value, type) and issubclass(value, Exception):
        base = value.__base__ or Exception
        return ["error", _home_of(value, found_at), f"{base.__module__}:{base.__qualname__}"]
    return ["class" if isinstance(value, type) else "object", _home_of(value, found_at)]


def listing(name: str) -> dict[str, Any]:
    """The members of "module:" or "module:object"."""
    try:
        owner = pkgutil.resolve_name(name)
    except ImportError:
        return {}
    found: dict[str, Any] = {"__name__": ["value", name]}  # Unlike a missing one, it has this.
    for member in dir(owner):
        if not member.startswith("__") or member in ("__version__", "__all__"):
            path = name + member if name.endswith(":") else f"{name}.{member}"
            with contextlib.suppress(Exception):  # Some are properties that need a GPU.
                value = getattr(owner, member)
                found[member] = (
                    ["value", list(value)] if member == "__all__" else _entry(value, path)
                )
    return found
