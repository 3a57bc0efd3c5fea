"""Makes Triton's jit functions again from their source."""

import __future__

import collections
import hashlib
import importlib
import io
import linecache
import pickle
import sys
import types
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from ...protocol import compiling
from ...protocol.triton import Source, Tag
from .triton_math import complete_interpreter

_named_tuple = cache(collections.namedtuple)


def import_triton() -> Any:
    try:
        return importlib.import_module("triton")
    except ModuleNotFoundError:
        raise RuntimeError(
            f"the worker has no Triton. Install it for {sys.executable}, or turn off the "
            "library's Triton kernels."
        ) from None


def _named(module: str, name: str) -> Any:
    found = importlib.import_module(module)
    return getattr(found, name) if name else found


def _module(name: str, members: dict[str, Any]) -> types.ModuleType:
    vars(module := types.ModuleType(name)).update(members)
    return module


class Reader(pickle.Unpickler):
    def __init__(self, data: bytes, makers: dict[str, Callable[..., Any]]) -> None:
        super().__init__(io.BytesIO(data))
        self._makers: dict[str, Callable[..., Any]] = {
            Tag.NAMED.value: _named,
            Tag.NAMED_TUPLE.value: _named_tuple,
            Tag.MODULE.value: _module,
            Tag.DEFINITION.value: load,
            **makers,
        }

    def persistent_load(self, identity: Any) -> Any:
        return self._makers[identity[0]](*identity[1:])


def _code_of(source: Source) -> types.CodeType:
    """Triton reads the source back from its file, and shows these lines in its errors."""
    text = "\n" * (source.line - 1) + source.text
    path = f"{source.file} #{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    module = compile(text, path, "exec", __future__.annotations.compiler_flag)
    codes = (each for each in module.co_consts if isinstance(each, types.CodeType))
    return next(code for code in codes if not code.co_name.startswith(("<", "__annotate__")))


@lru_cache(1024)
def load(data: bytes) -> Any:
    triton, sources = import_triton(), [Source(*each) for each in pickle.loads(data)]
    made: dict[int, Any] = {}
    if triton.knobs.runtime.interpret:
        complete_interpreter()

    def function(index: int) -> Any:
        if index not in made:
            source, makers = sources[index], {Tag.FUNCTION.value: function}
            # The interpreter looks for the language among a function's globals.
            scope = {"__name__": source.module, "__language__": triton.language}
            plain = types.FunctionType(_code_of(source), scope)
            plain.__qualname__ = source.qualified_name
            plain.__annotations__ = {k: v for k, v in source.annotations.items() if v}
            plain.__defaults__, plain.__kwdefaults__ = Reader(source.defaults, makers).load()
            # Only the decorator knows whether to interpret.
            wrap = triton.jit if source.kind[1] == "JITFunction" else _named(*source.kind)
            made[index] = wrap(plain, **source.options)
            scope.update(Reader(source.scope, makers).load())  # Last, since it may call itself.
        return made[index]

    return function(0)


def read_for_graph(kind: str, data: bytes) -> int:
    """Its number in the table where `torch.compile` keeps kernels and their constant arguments."""
    value, table = Reader(data, {}).load(), compiling.triton_table()
    if kind == "constants":
        return int(table.add_constant_args(value))
    kernel, tuning = value
    if tuning:
        kernel = import_triton().autotune(**tuning)(kernel)
    return int(table.add_kernel(kernel))
