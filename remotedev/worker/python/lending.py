"""Lends a package's Python to the client, and runs its compiled functions."""

import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import io
import json
import mmap
import pickle
import pkgutil
import re
import sys
import types
import zipfile
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ...protocol import internals
from ...protocol.trees import tensors_among
from .unpickling import missing_package

_LARGEST_DATA_FILE = 1 << 20
_NEEDLESS = re.compile(r"\.(pyc|a|c|cc|cpp|cu|cuh|h|hpp|inl)$")
_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_STAND_IN = (
    "__import__('importlib').import_module('remotedev.extensions.borrowed').fill(__name__, {!r})\n"
)
_loaded: set[str] = set()  # Operators. One package may have imported another.
_TORCHS_OWN = frozenset(internals.all_op_names())


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except ModuleNotFoundError as error:
        raise missing_package(error) from None


def named(name: str, lent: list[bool], /, *args: Any, **kwargs: Any) -> Any:
    """`lent` says, for each tensor, whether it means something only during this call."""
    pairs = zip(tensors_among(args, kwargs), lent, strict=False)
    watched = [(x, internals.owners_of(x)) for x, on in pairs if on and x.layout is torch.strided]
    result = _find(name)(*args, **kwargs)
    outputs = tensors_among(result)
    if watched and not any(x.grad_fn for x in outputs):  # A graph holds its inputs too.
        returned = {internals.memory_of(x) for x in outputs if x.layout is torch.strided}
        if any(
            internals.owners_of(x) > n and internals.memory_of(x) not in returned
            for x, n in watched
        ):
            raise RuntimeError(
                f"{name.replace(':', '.')} kept a tensor that is on the CPU or needs a gradient, "
                "and the worker has only a copy of such a tensor. Pass a detached tensor on the "
                "GPU, or do all of this work inside one dev.run()."
            )
    return result


def repeat(module: str, history: list[tuple[str, bytes]]) -> None:
    _find(f"{module}:")
    for name, data in history:
        args, kwargs = pickle.loads(data)
        named(name, [True] * len(tensors_among(args, kwargs)), *args, **kwargs)


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


@cache
def _owners() -> dict[str, set[str]]:
    """The distributions of each name. Python 3.10 knows only those with a `top_level.txt`."""
    owners = defaultdict(set)
    for each in importlib.metadata.distributions():
        name, record = each.name, each.read_text("RECORD") or each.read_text("top_level.txt") or ""
        for top in set(re.findall(r"^(\w+)(?:/|\.py,|[^/\n]*\.so,|$)", record, re.MULTILINE)):
            owners[top].add(name)
    return owners


@cache
def _contents(package: str) -> tuple[list[str], dict[str, Path]]:
    """Its names for `import`, and its files. `package` may be its name for pip."""
    owners = _owners()
    names = [top for top, each in owners.items() if _normal(package) in map(_normal, each)]
    names = [name for name in names if name != "__pycache__"]
    names = [name for name in (package, _normal(package)) if _is_here(name)][:1] or names
    if not (names := list(filter(_is_here, names))):
        raise missing_package(ModuleNotFoundError(name=package))
    files: dict[str, Path] = {}
    for spec in filter(None, map(importlib.util.find_spec, names)):
        for folder in map(Path, spec.submodule_search_locations or ()):
            files |= {f"{spec.name}/{path.relative_to(folder)}": path for path in folder.rglob("*")}
        if spec.origin and not spec.submodule_search_locations:
            files[Path(spec.origin).name] = Path(spec.origin)
    for distribution in {each for name in names for each in owners.get(name, ())}:
        for path in importlib.metadata.files(distribution) or ():
            # Such as flash_attn_2_cuda, which lies beside flash_attn.
            is_beside = len(path.parts) == 1 and _LIBRARY.search(path.name)
            if is_beside or path.parts[0].endswith((".dist-info", ".egg-info")):
                files[str(path)] = Path(path.locate())
    return names, {n: p for n, p in files.items() if p.is_file() and not _NEEDLESS.search(n)}


def _is_here(name: str) -> bool:
    return name.isidentifier() and importlib.util.find_spec(name) is not None


def stamp(package: str) -> bytes:
    found = [(n, (s := p.stat()).st_size, s.st_mtime_ns) for n, p in _contents(package)[1].items()]
    return hashlib.sha256(repr((_STAND_IN, sorted(found))).encode()).digest()[:12]


def _module_name(name: str, path: Path) -> str | None:
    """For a library that Python can import."""
    stem = path.name.partition(".")[0]
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
        is_module = contents.find(f"PyInit_{stem}\0".encode()) >= 0
    return ".".join([*name.split("/")[:-1], stem]) if is_module else None


def members(name: str) -> dict[str, Any]:
    return _members_of(importlib.import_module(name))


def _members_of(module: types.ModuleType) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in vars(module).items():
        if name.startswith("__") and name != "__version__":
            continue
        if type(value) in (type(None), bool, int, float, str):
            found[name] = "value", value
        elif getattr(value, "__name__", "") == f"{module.__name__}.{name}":
            found[name] = "module", _members_of(value)
        elif isinstance(value, type):
            found[name] = "error" if issubclass(value, Exception) else "class", value.__doc__
        else:
            found[name] = ("function", value.__doc__) if inspect.isroutine(value) else ("object", 0)
    return found


def _try_members(name: str) -> dict[str, Any] | None:
    try:
        return members(name)
    except Exception:  # The client's import asks again, and raises it.
        return None


def _native_operator(name: str) -> tuple[str, bool] | None:
    """Its schema, and whether its derivative is compiled too. None if Python defined it."""
    described = internals.describe_op(name)
    schema = re.search(r"^schema: (.*)\ndebug: .*\.(cc|cpp|cxx|cu|h|hip):", described, re.MULTILINE)
    derivative = re.search(r"^(Autograd|CompositeImplicit).*(?<!\.py):\d", described, re.MULTILINE)
    return schema and (schema[1], bool(derivative))


def archive(package: str) -> bytes:
    names, files = _contents(package)
    libraries = {n: _module_name(n, p) for n, p in files.items() if _LIBRARY.search(n)}
    # An earlier client of a kept worker may have imported it, and so defined its operators.
    earlier = _TORCHS_OWN if package in sys.modules else set(internals.all_op_names())
    for name in names if libraries else ():
        _try_members(name)  # It loads its libraries, which define their operators.
    modules = {name: _try_members(name) for name in filter(None, libraries.values())}
    _loaded.update(set(internals.all_op_names()) - earlier)
    operators = list(filter(None, map(_native_operator, sorted(_loaded))))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as packed:
        for name, path in files.items():
            if module := libraries.get(name):
                text = _STAND_IN.format(json.dumps([modules[module], operators]))
                packed.writestr(module.replace(".", "/") + ".py", text)
            elif name in libraries:
                packed.writestr(name, json.dumps(operators))
            elif name.removesuffix(".py").replace("/", ".") not in modules:
                if path.suffix == ".py" or path.stat().st_size <= _LARGEST_DATA_FILE:
                    packed.writestr(name, path.read_bytes())
    return buffer.getvalue()
