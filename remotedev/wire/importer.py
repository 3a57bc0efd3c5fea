"""Imports modules that arrived as text. It starts the worker, so it imports nothing of ours."""

import importlib.util
import linecache
import sys
import types
from typing import Any

Sources = dict[str, tuple[str, str, bool]]  # By module name: path, text, and if it is a package.
WORKER_CORE_FILES = [f"native/csrc/{name}" for name in ("checksum.h", "python_abi.h", "worker.cpp")]


class SourceImporter:
    def __init__(self) -> None:
        self._sources: Sources = {}

    def add(self, sources: Sources) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        for name, source in sources.items():
            if self._sources.get(name) != source:
                sys.modules.pop(name, None)
        self._sources.update(sources)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._sources:
            return None
        loader: Any = self
        return importlib.util.spec_from_loader(name, loader, is_package=self._sources[name][2])

    def get_data(self, path: str) -> bytes:
        """For `pkgutil.get_data`. A file that is no module goes by its path."""
        return self._sources[path][1].encode()

    def create_module(self, _: Any) -> None:
        """The default kind of module will do."""

    def exec_module(self, module: types.ModuleType) -> None:
        path, text, _ = self._sources[module.__name__]
        module.__file__ = path
        linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
        exec(compile(text, path, "exec"), vars(module))
