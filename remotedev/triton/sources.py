"""Writes a jit function as source, with all that it names, so any version of Python reads it."""

import ast
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ..errors import RemoteError
from ..protocol.triton import Source, Tag

_ON_EVERY_WORKER = {"torch", "triton", *sys.stdlib_module_names}
_OPTIONS = "debug", "do_not_specialize", "do_not_specialize_on_alignment", "noinline"
_REMEDY = "Launch it inside dev.run(), from a package that the worker has."


def is_jit(value: Any) -> bool:
    jit = sys.modules.get("triton.runtime.jit")
    return bool(jit) and isinstance(value, getattr(jit, "JITCallable", None) or jit.JITFunction)  # type: ignore[union-attr]


def _is_everywhere(module: str) -> bool:
    return module.partition(".")[0] in _ON_EVERY_WORKER


class Writer(pickle.Pickler):
    """Names what is Triton's own, since the worker's Triton may build it differently."""

    def __init__(self, identify: Callable[[Any], Any]) -> None:
        self._buffer, self._identify = io.BytesIO(), identify
        super().__init__(self._buffer, 5)

    def bytes_of(self, value: Any) -> bytes:
        self.dump(value)
        return self._buffer.getvalue()

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return Tag.NAMED.value, value.__name__, ""
        if type(value) is sys.modules["triton.language"].dtype:
            return Tag.NAMED.value, "triton.language", value.codegen_name()
        if is_jit(value) and _is_everywhere(value.__module__):
            return Tag.NAMED.value, value.__module__, value.__name__
        if isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields"):
            return Tag.NAMED_TUPLE.value, value.__name__, value._fields
        return self._identify(value)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is sys.modules["triton.language"].constexpr:
            return type(value), (value.value,)
        if type(value).__name__ == "TensorWrapper":  # It would name the device as the client does.
            return type(value), (value.base, value.dtype)
        if isinstance(value, (type, types.FunctionType)) and value.__module__ == "__main__":
            raise RemoteError(
                f"a Triton kernel uses the script's {value.__qualname__}, which the worker cannot "
                "import. Pass a plain value instead, or move it to a package that the worker has."
            )
        return NotImplemented


class _Module:
    """The part of a module that a kernel names, since the worker may not have the module."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.members: dict[str, Any] = {}


def _paths_in(function: ast.FunctionDef) -> Iterator[list[str]]:
    """Each dotted name that it reads from outside."""
    nodes = list(ast.walk(function))
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    in_signature = set(ast.walk(function.args))
    for node in nodes:
        path: list[str] = []
        while isinstance(node, ast.Attribute):
            path.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name) and (node.id not in own or node in in_signature):
            yield [node.id, *path]


class Definition:
    """A function and those that it calls, as `data`. It is out of date once a name is rebound."""

    def __init__(self, function: Any) -> None:
        self._functions = [function]
        self._seen: list[tuple[Callable[[], Any], Any]] = []
        # Writing one adds those that it calls to the list.
        self.data = pickle.dumps([tuple(self._source_of(each)) for each in self._functions])

    def is_current(self) -> bool:
        for read, value in self._seen:
            if read() is not value:
                return False
        return True

    def _watch(self, read: Callable[..., Any], *arguments: Any) -> Any:
        self._seen.append((partial(read, *arguments), value := read(*arguments)))
        return value

    def _identify(self, value: Any) -> Any:
        if is_jit(value):
            if not any(value is each for each in self._functions):  # Their hash is costly.
                self._functions.append(value)
            return Tag.FUNCTION.value, [value is each for each in self._functions].index(True)
        if isinstance(value, _Module):
            return Tag.MODULE.value, value.name, value.members
        if isinstance(value, torch.Tensor):
            raise RemoteError("a Triton kernel cannot read a global tensor. Make it an argument.")
        if type(value) is sys.modules["triton.language"].constexpr:
            self._watch(getattr, value, "value")
        return None

    def _source_of(self, function: Any) -> Source:
        plain, text = function.fn, self._watch(getattr, function, "src")
        tree: Any = ast.parse(text).body[0]
        paths = list(_paths_in(tree))
        if any(path[-1] in ("pointer_type", "pi32_t") for path in paths):
            raise RemoteError(
                f"the Triton kernel {plain.__name__} makes pointers from numbers, and the "
                f"data_ptr() of a remote tensor is not an address. {_REMEDY}"
            )
        decorators = next(
            count for count, line in enumerate(function.raw_src) if line.lstrip().startswith("def ")
        )
        return Source(
            kind=(type(function).__module__, type(function).__name__),
            module=plain.__module__,
            qualified_name=plain.__qualname__,
            file=plain.__code__.co_filename,
            line=function.starting_line_number + decorators,
            text=text,
            annotations={p.name: p.annotation for p in getattr(function, "params", ())},
            options={name: vars(function)[name] for name in _OPTIONS if name in vars(function)},
            defaults=Writer(self._identify).bytes_of((plain.__defaults__, plain.__kwdefaults__)),
            scope=Writer(self._identify).bytes_of(self._scope_of(plain, paths)),
        )

    def _scope_of(self, function: Any, paths: list[list[str]]) -> dict[str, Any]:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        scope: dict[str, Any] = {}
        for name, *attributes in dict.fromkeys(map(tuple, paths)):
            if name in scope and not isinstance(scope[name], _Module):
                continue
            if name in cells:
                value = self._watch(getattr, cells[name], "cell_contents")
            elif self._watch(function.__globals__.get, name, _Module) is not _Module:
                value = function.__globals__[name]
            else:
                continue
            members = scope
            while isinstance(value, types.ModuleType) and not _is_everywhere(value.__name__):
                members = members.setdefault(name, _Module(value.__name__)).members
                if not attributes or not hasattr(value, name := attributes.pop(0)):
                    break
                value = self._watch(getattr, value, name)
            else:
                members[name] = value
        return scope


def definition_of(function: Any) -> Definition:
    known: Definition | None = vars(function).get("_remote_definition")
    if not (known and known.is_current()):
        known = vars(function)["_remote_definition"] = Definition(function)
    return known


def by_definition(value: Any) -> Any:
    return (Tag.DEFINITION.value, definition_of(value).data) if is_jit(value) else None


def write_for_graph(value: Any) -> bytes:
    """A kernel, its autotuner, or a dict of constant arguments."""
    if is_jit(value):
        value = value, None
    elif not isinstance(value, dict):
        # Dynamo has already pruned its configs, and worked out its heuristics.
        tuning = {
            name: getattr(value, name) for name in ("configs", "reset_to_zero", "restore_value")
        }
        value = value.fn, tuning | {"key": value.keys}
    return Writer(by_definition).bytes_of(value)
