"""Registers our device type with torch, once, when the first device is made."""

import copyreg
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from . import internals
from .cuda_mode import foreign
from .cuda_mode import module as cuda_module
from .cuda_mode import table as cuda_table
from .errors import RemoteError
from .internals import has_kernel
from .kernels import attention, autocast, composites, copies, custom_ops, memory, solve
from .native.base import TYPE
from .native.choice import compiled, core, require_compiled_core
from .ops import dispatch, redirects, settings, tables
from .patches import patch, table
from .protocol.internals import all_op_names, torch_version_problem
from .protocol.names import OpName
from .recovery import partial_writes
from .runtime import device_module, services
from .runtime.generators import reduce_generator
from .session.interrupts import uninterrupted
from .tensors import sparse, targets

_lock = threading.Lock()
_libraries: dict[str, torch.library.Library] = {}
_ours: dict[tuple[str, str], tuple[Callable[..., Any], bool]] = {}  # By op and key.
_registered = False


def check_room(*, as_cuda: bool) -> None:
    """Raise unless this process can have the device type."""
    if problem := torch_version_problem():
        raise RemoteError(problem)
    if _registered and as_cuda and not TYPE.is_cuda:
        raise RemoteError(
            'a process has one device type, and a RemoteDevice has made this one\'s "remote". '
            "Call as_cuda() before the first RemoteDevice, in a fresh process or kernel."
        )
    if _registered:
        return
    if (taken := internals.backend_name()) != "privateuseone":
        raise RemoteError(
            f"torch has room for one extra device type, and {taken!r} has it. "
            "Use remotedev in a process that does not load that backend."
        )
    core()  # Ctrl-C may end its build, but not the registration.
    if as_cuda:
        require_compiled_core("running a script for CUDA")
        if torch.cuda.is_initialized():
            raise RemoteError(
                "this process has already used its own GPU, so remote devices cannot take the "
                'name "cuda". Call as_cuda() first, in a fresh process or kernel.'
            )


def register(*, as_cuda: bool = False) -> None:
    with _lock:
        check_room(as_cuda=as_cuda)
        if _registered:
            return
        if as_cuda:
            TYPE.become_cuda()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            uninterrupted(_register)


def _register() -> None:
    global _registered
    _registered = True
    if internals.was_seeded():
        targets.seeds[None] = torch.initial_seed()
    core().install(device_module, services)
    if native := compiled():
        native.connect_fast_path(settings.follow_for_core, partial_writes.sites)
    _register_dense()
    _register_composites()
    _register_containers()
    if TYPE.is_cuda:  # Torch's own autocast applies.
        cuda_module.prepare_torch()
        foreign.guard(_ours)
    else:
        _register_autocast()
    for definition in list(internals.custom_op_definitions.values()):
        custom_ops.route(definition)
    patch.apply([*(cuda_table.PATCHES if TYPE.is_cuda else ()), *table.PATCHES])
    copyreg.pickle(internals.NativeGenerator, reduce_generator)


def _library(namespace: str) -> torch.library.Library:
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    return _libraries[namespace]


def _install(
    name: str,
    key: str,
    kernel: Callable[..., Any],
    with_keyset: bool = False,
    *,
    is_planned: bool = False,
) -> None:
    _ours["aten::" + name.removeprefix("aten::"), key] = kernel, with_keyset
    if key == TYPE.key and is_planned and (native := compiled()):
        key = native.register_plan_fast_path(
            name, OpName.of(name).packet in tables.SHAPED_BY_NUMBERS
        )
    internals.install_kernel(_library(OpName.of(name).namespace), name, key, kernel, with_keyset)


def _install_choice(name: str, key: str, choose: Callable[..., Any]) -> None:
    kernel = redirects.kernel_for(name, key, choose)
    _ours[f"aten::{name}", key] = kernel, True
    if native := compiled():
        key = native.register_redirect_fast_path(name, for_autograd=key != TYPE.key)
    internals.install_kernel(_library("aten"), name, key, kernel, True)


def _borrow(name: str) -> None:
    kernel = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
    if native := compiled():
        _ours[f"aten::{name}", TYPE.key] = kernel, True
        native.borrow_from_cpu(name)
    else:
        _install(name, TYPE.key, kernel, True)


def _runs_on_client(name: str, implicit: set[str], on_cpu: set[str]) -> bool:
    """Whether torch's own kernel suits us: it is a view, or made of ops that reach the worker."""
    _, base, overload = OpName.of(name)
    if base in tables.LEFT_TO_TORCH or (name in implicit and name not in on_cpu):
        return True
    if name in on_cpu:
        return False
    if base in tables.METADATA_IN_PLACE:
        return True
    schema = internals.find_schema(f"aten::{base}", overload)
    if any(result.alias_info and not result.alias_info.is_write for result in schema.returns):
        return True
    # Ops like zeros_like can change device, and do not read their input's values.
    follows = base.endswith("_like") or base.startswith(("new_", "sparse_compressed_tensor"))
    return follows and "out" not in overload


def _register_dense() -> None:
    names = [name[6:] for name in all_op_names() if name.startswith("aten::")]
    special: dict[str, Callable[..., Any]] = {
        "copy_": copies.copy_,
        "_to_copy": copies.to_copy,
        "_foreach_copy_": copies.foreach_copy_,
        "resize_": memory.resize_,
        "set_": memory.set_empty,
        "set_.source_Storage_storage_offset": memory.set_storage,
        "_efficientzerotensor": dispatch.generic("aten::zeros"),
        "scalar_tensor": memory.scalar_tensor,
        "convolution": composites.convolution,
        **dict.fromkeys(filter(tables.BACKEND_QUERIES.match, names), lambda *_: False),
        "record_stream": lambda *_: None,  # Each worker has one stream.
        **{name: memory.indexing(name) for name in tables.INDEXING},
    }
    for name, formula in composites.ONLY_ON_CUDA.items():
        special[name] = composites.unless_on_cuda(dispatch.generic(f"aten::{name}"), formula)
    for name, kernel in special.items():
        _install(name, TYPE.key, kernel, is_planned=True)
    for name in tables.BORROWED_FROM_CPU:
        _borrow(name)
    done = {*special, *tables.BORROWED_FROM_CPU}
    implicit = set(internals.ops_with_kernel("CompositeImplicitAutograd"))
    on_cpu = set(internals.ops_with_kernel("CPU"))
    for name in (f"aten::{name}" for name in names if name not in done):
        if not _runs_on_client(name, implicit, on_cpu):
            has_plans = OpName.of(name).packet not in tables.ALWAYS_WAIT
            _install(name, TYPE.key, dispatch.kernel_for(name), is_planned=has_plans)

    internals.hide_from_dynamo(custom_ops.fallback)
    for start in ("", *sparse.KEYS):
        _library("_").fallback(custom_ops.fallback, start + TYPE.key)
    _library("_").fallback(memory.unsupported("quantized tensors"), f"Quantized{TYPE.key}")


def _register_composites() -> None:
    autograd = f"Autograd{TYPE.key}"
    whole: dict[str, Callable[..., Any]] = {
        "_has_compatible_shallow_copy_type": memory.can_swap_data,
        **{name: composites.recurrent(name) for name in composites.RECURRENT},
    }
    for name in filter(
        tables.READING_POINTERS.match, internals.ops_with_kernel("CompositeImplicitAutograd")
    ):
        whole[name] = memory.unsupported(f"ops that read memory directly, such as {name}")
    for name, kernel in whole.items():
        _install(name, autograd, kernel)
        _install(name, TYPE.key, kernel)  # Inference mode skips the autograd key.
    choices: dict[str, Callable[..., Any]] = {
        attention.NAME: attention.attention,
        "dropout": composites.dropout,
        **{name: composites.widening_softmax(name) for name in ("softmax.int", "log_softmax.int")},
        **{name: composites.device_specific(name) for name in composites.DEVICE_SPECIFIC},
    }
    for name, choose in choices.items():
        _install_choice(name, autograd, choose)
        if has_kernel(f"aten::{name}", "CompositeImplicitAutograd"):
            _install_choice(name, TYPE.key, choose)
    for name, formula in composites.ONLY_ON_CUDA.items():
        _install_choice(
            name, autograd, composites.unless_on_cuda(lambda *_: redirects.NATIVE_KERNEL, formula)
        )
    _install(solve.NAME, autograd, solve.kernel_for(autograd), True)


def _register_containers() -> None:
    for start, (twin, borrowed) in sparse.KEYS.items():
        key = start + TYPE.key
        for name in borrowed:
            if has_kernel(f"aten::{name}", twin):
                _install(name, key, sparse.borrowed(name, twin), True)
        special: dict[str, Callable[..., Any]] = {"copy_": copies.copy_, "_to_copy": copies.to_copy}
        for name, kernel in special.items():
            _install(name, key, kernel)
        for name in internals.ops_with_kernel(twin):
            if name.startswith("aten::") and name[6:] not in (*borrowed, *special):
                _install(name, key, dispatch.kernel_for(name))


def _register_autocast() -> None:
    internals.fall_through(_library("_"), "AutocastPrivateUse1")
    autocast.cover_new_libraries()
