"""Makes the stand-in's modules from the worker's listings, which are data and are kept on disk."""

import builtins
import importlib
import importlib.metadata
import json
from collections.abc import Callable
from functools import cache, partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from urllib.parse import quote

from ...errors import RemoteError
from ...protocol.listings import cache_folder
from ...session.session import Session
from ...tensors import targets
from ...wire.messages import ListTriton
from . import autotuning, kernels, timing

_HOMES = {
    "triton": "cdiv next_power_of_2",
    "triton.backends.compiler": "GPUTarget",
    "triton.experimental.gluon._runtime": "GluonJITFunction",
    "triton.language.core": "constexpr dtype",
    "triton.runtime._allocation": "set_allocator",
    "triton.runtime.autotuner": "Autotuner Config Heuristics autotune heuristics",
    "triton.runtime.driver": "DriverConfig",
    "triton.runtime.jit": "ConstexprFunction JITCallable JITFunction KernelInterface jit",
    "triton.testing": "Benchmark do_bench perf_report",
    "triton.tools.tensor_descriptor": "TensorDescriptor",
}
_made: dict[str, Any] = {
    "triton.runtime.jit:constexpr_function": kernels.ConstexprFunction,
    "triton.experimental.gluon._runtime:jit": kernels.gluon_jit,
    "triton.runtime.driver:driver": kernels.DriverConfig(),
}
for _home, _names in _HOMES.items():
    for _name in _names.split():
        _own = _made[f"{_home}:{_name}"] = (vars(timing) | vars(autotuning) | vars(kernels))[_name]
        _own.__module__ = _home  # A pickle then names the worker's real one.


class _Argument:
    """One of Triton's objects, such as a layout. The worker makes it, when a kernel gets it."""

    def __init__(self, make: Any) -> None:
        self._make = make

    def __reduce__(self) -> Any:
        return self._make, ()


class _Named(type):
    """Something that only the worker can call. As a class, it can be pickled, or be a base."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if vars(cls).get("_is_listed") == "class" or cls.__name__ == "reinterpret":
            return _Argument(partial(cls, *args, **kwargs))
        raise RemoteError(
            f"this machine has no Triton, so {cls.__module__}.{cls.__qualname__} can be called "
            "only in a kernel or inside dev.run()."
        )

    def __getattr__(cls, name: str) -> Any:
        if "_is_listed" not in vars(cls) or name.startswith("_"):
            raise AttributeError(name)
        return _member(f"{cls.__module__}:{cls.__qualname__}", name)


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, _member(f"{self.__name__}:", name))

    def __setattr__(self, name: str, value: Any) -> None:
        """Importing `triton.runtime.driver` must not hide the object of that name."""
        listed = _listing(f"{self.__name__}:") if isinstance(value, _Module) else {}
        if listed.get(name, ["module"])[0] == "module":
            vars(self)[name] = value


def _member(owner: str, name: str) -> Any:
    match _listing(owner).get(name):
        case ["value", value]:
            return value
        case ["module", str(module)] if module.partition(".")[0] == "triton":
            return importlib.import_module(module)
        case [kind, str(home), *details] if home.startswith(("triton.", "triton:")):
            module, _, path = home.partition(":")
            place = importlib.import_module(module)
            if home not in _made:
                _made[home] = _make(kind, module, path, *details)
            return _made[home] if "." in path else vars(place).setdefault(path, _made[home])
    raise AttributeError(f"the worker's {owner.replace(':', '.').rstrip('.')} has no {name!r}")


def _make(kind: str, module: str, path: str, *details: Any) -> Any:
    if kind == "dtype":
        return kernels.dtype(details[0]["name"]).learn(*details)
    names = {"__module__": module, "__qualname__": path}
    if kind != "error":
        return _Named(path, (), names | {"_is_listed": kind})
    home, name = details[0].split(":")
    return type(
        path, (getattr(builtins, name) if home == "builtins" else _member(f"{home}:", name),), names
    )


@cache
def _listing(name: str) -> dict[str, Any]:
    """Empty for what the worker's Triton does not have."""
    version = Finder.version
    path = cache_folder() / "triton" / quote(f"{version} {name}.json", safe="")
    try:
        return dict(json.loads(path.read_text()))
    except (OSError, ValueError):
        having = (each for each in Finder.sessions() if each.facts.triton == version)
        listing = (next(having, None) or targets.resolve().session).ask(ListTriton(name))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(listing))
    return listing


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        files = {
            "METADATA": f"Name: triton\nVersion: {Finder.version}\n",
            "top_level.txt": "triton",
        }
        return files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return cache_folder() / "triton" / path


class Finder:
    version = ""
    sessions: Callable[[], list[Session]]

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name == "triton" or (name.startswith("triton.") and _listing(f"{name}:")):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def find_distributions(self, context: Any = None) -> list[_Distribution]:
        return [_Distribution()] if getattr(context, "name", None) in (None, "triton") else []

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "triton":
            importlib.import_module("triton.language")
