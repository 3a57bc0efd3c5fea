"""Keeps handles away from code on this machine that would take them for CUDA's pointers.

A library's ops go to the worker. Its compiled functions are refused.
"""

import functools
import inspect
import mmap
import os
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any

import torch

from .. import internals
from ..errors import RemoteError
from ..kernels import composites, custom_ops
from ..patches.patch import around
from ..protocol.internals import tree_map
from ..protocol.names import OpName, find_op

_KEYS = "CUDA", "SparseCUDA", "SparseCsrCUDA", "NestedTensorCUDA", "QuantizedCUDA"
_TORCH = os.path.dirname(torch.__file__) + os.sep
_REMEDY = "Call it inside dev.run() or a RemoteModule, where dev = RemoteDevice('cuda:0')."

Kernels = dict[tuple[str, str], tuple[Callable[..., Any], bool]]
_ours: Kernels = {}
_libraries: dict[str, torch.library.Library] = {}
_seen_ops: set[str] = set()


def guard(ours: Kernels) -> None:
    """`ours` holds the kernels that the backend has just registered."""
    _ours.update(ours)
    for key in _KEYS:
        for name in internals.ops_with_kernel(key):
            if (name, key) not in _ours:
                _claim(name, key)
    _claim_catch_alls()
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            if isinstance(getattr(vars(module).get("__spec__"), "loader", 0), ExtensionFileLoader):
                _guard_extension(module)


def _claim(name: str, key: str, kernel: Callable[..., Any] | None = None) -> None:
    """Register our kernel again, on top of whichever is there."""
    namespace = OpName.of(name).namespace
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    default = kernel or custom_ops.forwarding(name), False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        internals.install_kernel(_libraries[namespace], name, key, *_ours.get((name, key), default))


def _claim_catch_alls() -> None:
    """A library's C++ kernel that names no device would be given our tensors too."""
    new = set(internals.all_op_names()) - _seen_ops
    _seen_ops.update(new)
    for name in new:
        if name.startswith(("aten::", "prim", "remotedev::")):
            continue
        described = internals.describe_op(name)
        for line in described.splitlines():
            is_native = ".py:" not in line and "/dev/null" not in line and "pytorch/" not in line
            if line.startswith("Composite") and is_native and "Tensor" in described:
                _claim(name, "CUDA")
                if line.startswith("CompositeImplicit"):
                    _claim(name, "AutogradCUDA", functools.partial(_run_composite, name))


def _run_composite(name: str, /, *args: Any, **kwargs: Any) -> Any:
    custom_ops.require_on_worker(name, args)
    if composites.can_run_composite(name, args):
        return composites.run_composite(name, *args, **kwargs)
    return custom_ops.fallback(find_op(name), *args, **kwargs)


def _reclaim() -> None:
    """A native library has loaded, and may have registered kernels for any op of its own."""
    for key in _KEYS:
        for name in internals.ops_with_kernel(key):
            if not name.startswith(("aten::", "c10d::")):
                _claim(name, key)
    _claim_catch_alls()


@around
def watch_libraries(original: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    finally:
        _reclaim()


@around
def watch_kernels(original: Any, library: Any, op: Any, *args: Any, **kwargs: Any) -> None:
    original(library, op, *args, **kwargs)
    key = kwargs.get("dispatch_key", args[1] if len(args) > 1 else "") or library.dispatch_key
    if key in _KEYS:
        name = op if isinstance(op, str) else op.name()
        _claim(name if "::" in name else f"{library.ns}::{name}", key)


@around
def watch_extensions(original: Any, loader: Any, module: ModuleType) -> None:
    original(loader, module)
    if _guard_extension(module):
        _reclaim()


def _guard_extension(module: ModuleType) -> bool:
    path = vars(module).get("__file__") or _TORCH
    if path.startswith(_TORCH) or "lib-dynload" in path or not os.path.exists(path):
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
        if contents.find(b"libc10.") < 0 and contents.find(b"libtorch") < 0:
            return False
    _guard_members(module, module.__name__)
    return True


def _guard_members(owner: Any, path: str) -> None:
    for name, member in list(vars(owner).items()):
        is_method = type(member).__name__ == "instancemethod"
        if is_method or (inspect.isbuiltin(member) and isinstance(owner, ModuleType)):
            setattr(owner, name, _refusing_tensors(getattr(owner, name), f"{path}.{name}"))
        elif isinstance(member, type) and member.__module__ == path:
            _guard_members(member, f"{path}.{name}")
        elif isinstance(member, ModuleType) and member.__name__ == f"{path}.{name}":
            _guard_members(member, member.__name__)


def _refusing_tensors(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def check(value: Any) -> None:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            raise RemoteError(
                f"{name} is compiled code on this machine, and cannot read a tensor that is on a "
                f"remote GPU. {_REMEDY}"
            )

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        tree_map(check, (args, kwargs))
        return function(*args, **kwargs)

    return guarded


class _NoInterface(RemoteError, AttributeError):
    """`hasattr` says no, and a library that insists says why."""


def refuse_array_interface(original: Any) -> property:
    def interface(tensor: torch.Tensor) -> Any:
        if tensor.is_cuda:
            raise _NoInterface(
                "a tensor on a remote GPU has no __cuda_array_interface__ for CuPy, Numba or "
                f"another library to read. {_REMEDY}"
            )
        return original.fget(tensor)

    return property(interface)
