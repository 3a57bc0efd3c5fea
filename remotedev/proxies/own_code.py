"""Tells the user's own modules, which a worker will not have, from installed ones."""

import contextlib
import dis
import functools
import importlib.metadata
import importlib.util
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from pathlib import Path

_LIBRARY_FOLDERS = tuple(
    os.path.realpath(sysconfig.get_path(n)) + os.sep for n in ("stdlib", "purelib")
)


def _is_own_file(path: object) -> bool:
    if not isinstance(path, str) or not path.endswith(".py"):
        return False
    path = os.path.realpath(path)
    return not path.startswith(_LIBRARY_FOLDERS) and "-packages" + os.sep not in path


def is_own(module: types.ModuleType) -> bool:
    ours = module.__name__.partition(".")[0] == "remotedev"
    return not ours and _has_own_path(getattr(module, "__file__", None))


_has_own_path = functools.lru_cache(maxsize=4096)(_is_own_file)


@functools.lru_cache(maxsize=256)
def is_editable_install(package: str) -> bool:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError):
        return bool(importlib.metadata.distribution(package))
    return False


def _imports(code: types.CodeType, package: str) -> Iterator[str]:
    """The modules that import statements in `code` may load."""
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            loads = [i.argval for i in instructions[:index][-5:] if i.opname != "EXTENDED_ARG"]
            level, names = loads[-2:]
            with contextlib.suppress(ImportError, TypeError):
                name = importlib.util.resolve_name("." * level + instruction.argval, package)
                yield name
                yield from (f"{name}.{member}" for member in names or ())
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _imports(constant, package)


def _own_file_of(name: str) -> tuple[str, bool] | None:
    """Found by looking, because importing the parents could run code."""
    top, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(top) if top not in ("remotedev", "__main__") else None
    except (ImportError, ValueError):
        return None
    if spec is None or top in sys.stdlib_module_names:
        return None
    if not spec.submodule_search_locations:
        return (str(spec.origin), False) if not rest and _is_own_file(spec.origin) else None
    place = Path(next(iter(spec.submodule_search_locations)), *rest)
    if not _is_own_file(f"{place}.py"):
        return None
    if place.is_dir():
        return str(place / "__init__.py"), True
    return (f"{place}.py", False) if os.path.exists(f"{place}.py") else None


def sources_imported_by(
    code: types.CodeType, package: str, worker_has: Callable[[str], bool]
) -> dict[str, tuple[str, str, bool]]:
    """The user's modules that `code` imports when it runs: name to (path, text, is a package)."""
    sources: dict[str, tuple[str, str, bool]] = {}
    wanted = list(_imports(code, package))
    while wanted:
        name = wanted.pop()
        if name and name not in sources and (found := _own_file_of(name)):
            if worker_has(name):
                continue
            path, is_package = found
            text = Path(path).read_text(encoding="utf-8") if os.path.exists(path) else ""
            sources[name] = path, text, is_package
            parent = name.rpartition(".")[0]
            with contextlib.suppress(SyntaxError):  # The worker's import will report it.
                wanted += _imports(compile(text, path, "exec"), name if is_package else parent)
            wanted.append(parent)
    return sources
