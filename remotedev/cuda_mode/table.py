"""Every attribute that CUDA mode replaces, beyond those of `patches/table.py`, and why."""

import datetime
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from ..kernels import attention
from ..patches.patch import Patch, around, constant
from ..runtime import capture, device_module
from ..runtime.asking import query
from ..runtime.device_module import devices, memory, random, refused, streams
from ..triton import presence
from ..triton.driver import Driver
from . import environment, foreign, history, module, refusals, tracebacks
from .bindings import BINDINGS

_THE_WORKERS = "the GPU is the worker's"
_FOR_CHILDREN = "a child with an environment of its own would silently have no device"
_REFUSED_MODULES = {
    "gds": refusals.FILES,
    "green_contexts": refusals.HANDLES,
    "jiterator": refusals.KERNELS,
    "nccl": refusals.COLLECTIVES,
}
# `torch.remote` lacks these, but torch's own code for them works over our bindings.
_KEPT = re.compile(
    r"\w+(Tensor|Storage|Error)|make_graphed_callables|check_error|cudaStatus|cudart"
    r"|get_gencode_flags|[gs]et_sync_debug_mode|caching_allocator_(enable|disabled)"
)


def _answered(owner: str, reason: str, values: dict[str, Any], **details: Any) -> Iterator[Patch]:
    for name, value in values.items():
        yield Patch(f"{owner}:{name}", reason, constant(value), **details)


def _refused(owner: str, name: str, reason: str) -> Patch:
    def replace(original: Any) -> Any:
        is_class = isinstance(original, type)
        refusal = refusals.refusing(f"{owner}.{name}", reason, as_class=is_class)
        return refusal if is_class else functools.wraps(original)(refusal)

    return Patch(f"{owner}:{name}", reason, replace)


def _of_torch_cuda() -> Iterator[Patch]:
    parts = capture, devices, memory, random, streams
    ours = {name: getattr(device_module, name) for part in parts for name in part.__all__}
    ours |= {
        "CUDAGraph": ours.pop("Graph"),
        "get_device_properties": module.get_device_properties,
        "get_device_capability": module.get_device_capability,
        "get_arch_list": module.get_arch_list,
        "default_generators": module.DefaultGenerators(),
        "_CudaDeviceProperties": module.DeviceProperties,
        "ipc_collect": module.nothing,
        "_lazy_init": lambda: None,
        "_lazy_call": lambda action, **_: action(),
        "_is_in_bad_fork": lambda: False,
        "_initialized": True,  # Without this, checkpointing would not restore random streams.
        "_exchange_device": devices.exchange_device,
        "_maybe_exchange_device": lambda index: devices.exchange_device(index),
    }
    known = vars(torch.cuda)  # Which names it has depends on the version of torch.
    yield from _answered("torch.cuda", _THE_WORKERS, {k: ours[k] for k in ours if k in known})
    for name, original in known.items():
        if callable(original) and not _KEPT.fullmatch(name) and name not in ours:
            if reason := refused.reason_against(name):
                yield _refused("torch.cuda", name, reason)


def _of_cudas_tools() -> Iterator[Patch]:
    for name, reason in _REFUSED_MODULES.items():
        owner = f"torch.cuda.{name}"
        for name, value in vars(sys.modules[owner]).items() if owner in sys.modules else ():
            is_public = getattr(value, "__module__", "") == owner and not name.startswith("_")
            if name == "is_available":
                yield from _answered(owner, reason, {name: lambda *_: False})
            elif is_public and name != "version":
                yield _refused(owner, name, reason)


def _of_bindings() -> Iterator[Patch]:
    yield from _answered("torch._C", _THE_WORKERS, BINDINGS, may_add=True)
    for owner, name in ("torch.cuda", "_cudart"), ("torch.cuda.nvtx", "_nvtx"):
        yield from _answered(owner, "it has imported it already", {name: BINDINGS[name]})
    limit = (BINDINGS[f"_cuda_{verb}_cudnn_benchmark_limit"] for verb in ("get", "set"))
    yield Patch(
        "torch.backends.cudnn:CudnnModule.benchmark_limit",
        _THE_WORKERS,
        constant(torch.backends.ContextProp(*limit)),
    )


def _of_backends() -> Iterator[Patch]:
    answers: dict[str, Any] = {
        "is_built": lambda: True,
        "is_flash_attention_available": lambda: True,
    }
    for kind in "flash", "efficient", "cudnn":
        backend = getattr(SDPBackend, f"{kind.upper()}_ATTENTION")
        answers[f"can_use_{kind}_attention"] = functools.partial(attention.can_use, backend)
    yield from _answered("torch.backends.cuda", _THE_WORKERS, answers)
    answers = {
        "version": lambda: query("cudnn_version", None),
        "is_available": lambda: query("cudnn_version", None) is not None,
    }
    yield from _answered("torch.backends.cudnn", _THE_WORKERS, answers)


PATCHES = [
    *_of_bindings(),
    *_of_torch_cuda(),
    *_of_cudas_tools(),
    *_of_backends(),
    _refused("torch.cuda", "_compile_kernel", refusals.KERNELS),
    Patch("torch.cuda.memory:_record_memory_history", _THE_WORKERS, history.record),
    Patch(
        "torch._C:_mps_get_default_generator",
        "a Mac's MPS has made way for CUDA, but seeding still asks for its generator",
        lambda _: lambda: torch.Generator("cpu"),
    ),
    Patch(
        "torch.profiler.profiler:supported_activities torch.profiler:supported_activities",
        "by default the profiler records the GPU too, as it does with a local one",
        lambda original: lambda: {*original(), torch.profiler.ProfilerActivity.CUDA},
    ),
    Patch("torch.version:__getattr__", _THE_WORKERS, module.version_attribute, may_add=True),
    Patch("subprocess:Popen.__init__", _FOR_CHILDREN, environment.adding_plan(11)),
    Patch("os:execve os:posix_spawn os:posix_spawnp", _FOR_CHILDREN, environment.adding_plan(2)),
    Patch("os:putenv", _FOR_CHILDREN, environment.putenv),
    Patch("os:unsetenv", _FOR_CHILDREN, environment.unsetenv),
    Patch(
        "sys:excepthook",
        "a script on a local GPU would show none of our frames",
        tracebacks.hide_our_frames,
        applies=lambda: not sys.flags.dev_mode,
    ),
    Patch(
        "torch.distributed.distributed_c10d:is_nccl_available",
        "it is the workers that need it",
        lambda _: lambda: True,
    ),
    Patch(
        "torch.distributed.distributed_c10d:default_pg_nccl_timeout",
        "a CPU build has none",
        lambda timeout: timeout or datetime.timedelta(minutes=10),
    ),
    Patch(
        "torch._subclasses.fake_tensor:init_gpu_context",
        "a prediction must not reach a worker",
        lambda _: lambda *_: None,
    ),
    Patch(
        "torch._functorch._aot_autograd.streams:sync_deallocations",
        "our streams never overlap, and it would ask this machine's driver for the GPU's speed",
        lambda _: lambda graph: None,
    ),
    Patch(
        "torch.utils._triton:has_triton",
        "compiling for this machine's CPU would look for its driver",
        lambda _: functools.cache(lambda *_, **__: False),
    ),
    Patch(
        "bitsandbytes.cuda_specs:get_cuda_specs",
        "it would load its CUDA library here, where only the one for the CPU is of use",
        lambda _: lambda: None,
    ),
    Patch(
        "importlib.util:find_spec",
        "libraries must not find Triton if the worker cannot run it",
        around(presence.find_spec),
    ),
    Patch(
        "triton.runtime.driver:_create_driver",
        _THE_WORKERS,
        constant(Driver),
    ),
    Patch(
        "torch:Tensor.__cuda_array_interface__",
        "another library would take a handle for a pointer",
        foreign.refuse_array_interface,
    ),
    Patch(
        "importlib.machinery:ExtensionFileLoader.exec_module",
        "an extension's CUDA kernels would take handles for pointers",
        foreign.watch_extensions,
    ),
    Patch(
        "torch:ops.load_library",
        "a library's CUDA kernels would take handles for pointers",
        foreign.watch_libraries,
    ),
    Patch(
        "torch.library:Library.impl",
        "a CUDA kernel written in Python belongs on the worker",
        foreign.watch_kernels,
    ),
]
