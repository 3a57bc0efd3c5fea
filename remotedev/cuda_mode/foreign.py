"""Keeps handles away from code on this machine that would take them for CUDA's pointers.

A library's ops go to the worker. So do its compiled functions, through `extensions`.
"""

import functools
import mmap
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .. import internals
from ..errors import RemoteError
from ..kernels import composites, custom_ops
from ..patches.patch import around
from ..protocol.internals import all_op_names, describe_op
from ..protocol.names import OpName, find_op

_KEYS = "CUDA", "SparseCUDA", "SparseCsrCUDA", "NestedTensorCUDA", "QuantizedCUDA"
_TORCH = os.path.dirname(torch.__file__) + os.sep
_REMEDY = "Call it inside dev.run() or a RemoteModule, where dev = RemoteDevice('cuda:0')."

Kernels = dict[tuple[str, str], tuple[Callable[..., Any], bool]]
_ours: Kernels = {}
_libraries: dict[str, torch.library.Library] = {}
_declared: list[torch.library.Library] = []
_seen_ops: set[str] = set()


def guard(ours: Kernels) -> None:
    """`ours` holds the kernels that the backend has just registered."""
    _ours.update(ours)
    for key in _KEYS:
        for name in internals.ops_with_kernel(key):
            if (name, key) not in _ours:
                _claim(name, key)
    _claim_catch_alls()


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
    new = set(all_op_names()) - _seen_ops
    _seen_ops.update(new)
    for name in new:
        if name.startswith(("aten::", "prim", "remotedev::", "_c10d_functional", "_dtensor::")):
            continue
        described = describe_op(name)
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
    if uses_torch(vars(module).get("__file__")):
        _reclaim()


@functools.cache
def uses_torch(path: str | None) -> bool:
    """Whether an extension's file is linked to torch, without being a part of it."""
    if not path or path.startswith(_TORCH) or "lib-dynload" in path or not os.path.exists(path):
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
        return contents.find(b"libc10.") >= 0 or contents.find(b"libtorch") >= 0


def declare(schema: str, is_differentiable: bool, on_cpu: Callable[..., Any]) -> None:
    """Define an op whose library is only on the worker."""
    name = schema.partition("(")[0]
    if not describe_op(name).count("schema: " + name):
        _declared.append(library := torch.library.Library(OpName.of(name).namespace, "FRAGMENT"))
        library.define(schema.partition("::")[2])
        _claim(name, "CUDA")
        takes_tensors = "Tensor" in schema.rpartition("->")[0]
        _claim(name, "CPU" if takes_tensors else "CompositeExplicitAutograd", on_cpu)
        if is_differentiable:
            _claim(name, "AutogradCPU", on_cpu)
            _claim(name, "AutogradCUDA", functools.partial(_run_composite, name))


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
