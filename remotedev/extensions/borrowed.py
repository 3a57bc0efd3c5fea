"""`remotedev run --from-worker`: a copy of the worker's package, without its compiled files.

Each extension module in the copy is a line of Python that calls `fill`. Each other library holds
the schemas of the package's operators.
"""

import contextlib
import io
import json
import sys
import tempfile
import zipfile
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ..cuda_mode import foreign
from ..internals import breaks_graphs
from ..kernels import custom_ops
from ..launching import BORROWED_FOLDER
from ..patches.patch import Patch, apply, around
from ..protocol.listings import cache_folder
from ..proxies.objects import RemoteObject
from ..tensors import targets
from . import calling


def _root() -> Path:
    return cache_folder() / BORROWED_FOLDER


def fetch(package: str) -> str:
    """The folder to import it from."""
    if "." in package:
        raise ValueError(
            f"--from-worker takes a whole package, such as {package.partition('.')[0]}"
        )
    if package in sys.modules:
        raise ValueError(f"--from-worker cannot take {package}, which remotedev itself needs here")
    target = targets.resolve(0)
    folder = _root() / bytes(calling.on_worker(target, "package_stamp", package)).hex()
    if not folder.exists():
        archive = calling.on_worker(target, "package_archive", package)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            zipfile.ZipFile(io.BytesIO(archive)).extractall(unpacked := Path(scratch, "whole"))
            with contextlib.suppress(OSError):  # Another run was quicker.
                unpacked.rename(folder)
    return str(folder)


@around
def _load_library(original: Any, path: Any) -> None:
    if _root().resolve() not in Path(path).resolve().parents:
        return original(path)  # type: ignore[no-any-return]
    package = Path(path).resolve().relative_to(_root().resolve()).parts[1]
    _declare(package, json.loads(Path(path).read_text()))


def _declare(module: str, operators: list[tuple[str, bool]]) -> None:
    for schema, is_differentiable in operators:
        name = schema.partition("(")[0]
        custom_ops.modules_of.setdefault(name, []).append(module)
        foreign.declare(schema, is_differentiable, partial(_call_operator, name))


def _call_operator(name: str, /, *args: Any, **kwargs: Any) -> Any:
    custom_ops.require_on_worker(name, args)
    return calling.call("torch:ops." + name.replace("::", "."), args, kwargs)


def watch_libraries() -> None:
    apply([Patch("torch:ops.load_library", "the library is on the worker", _load_library)])


def fill(name: str, described: str) -> None:
    """Give an extension's stand-in its members."""
    members, operators = json.loads(described)
    if members is None:  # The worker could not import it. It says why, or now it can.
        members = calling.on_worker(targets.resolve(), "members", name)
    _declare(name, operators)
    _fill(sys.modules[name], members)


def _fill(module: ModuleType, members: dict[str, Any]) -> None:
    home, lazy = module.__name__, set()
    for name, (kind, detail) in members.items():
        if kind == "object":
            lazy.add(name)
        elif kind == "module":
            inner = sys.modules[f"{home}.{name}"] = vars(module)[name] = ModuleType(
                f"{home}.{name}"
            )
            _fill(inner, detail)
        elif kind == "value":
            vars(module)[name] = detail
        else:
            names = {"__module__": home, "__qualname__": name, "__doc__": detail}
            vars(module)[name] = _MAKERS[kind](name, names)

    def read(name: str) -> Any:
        if name not in lazy:
            raise AttributeError(f"module {home!r} has no attribute {name!r}")
        return _object(f"{home}:{name}")

    vars(module)["__getattr__"] = read


@cache
def _object(name: str) -> Any:
    """Once, since a member of an enum is compared by identity."""
    return calling.call("pkgutil:resolve_name", (name,), {})


def _function(name: str, names: dict[str, Any]) -> Any:
    def forwarded(*args: Any, **kwargs: Any) -> Any:
        return calling.call(f"{names['__module__']}:{name}", args, kwargs)

    for key, value in (names | {"__name__": name}).items():
        setattr(forwarded, key, value)
    return breaks_graphs(forwarded)


class _Class(type):
    """Its instances live on the worker."""

    def __new__(cls, name: str, bases: tuple[type, ...], names: dict[str, Any]) -> "_Class":
        if bases:
            raise TypeError(
                f"{name} cannot derive from {bases[0].__name__}, which is compiled on the worker. "
                "Define it inside dev.run(), or hold an instance as an attribute."
            )
        return super().__new__(cls, name, bases, names)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return calling.call(f"{cls.__module__}:{cls.__name__}", args, kwargs)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _object(f"{cls.__module__}:{cls.__name__}.{name}")

    def __instancecheck__(cls, value: Any) -> bool:
        is_remote = isinstance(value, RemoteObject)
        return is_remote and bool(calling.call("builtins:isinstance", (value, cls), {}))


_MAKERS: dict[str, Any] = {
    "function": _function,
    "class": lambda name, names: _Class(name, (), names),
    "error": lambda name, names: type(name, (Exception,), names),
}
