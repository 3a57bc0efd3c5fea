"""Every attribute that CUDA mode replaces, beyond those of `patches/table.py`, and why."""

import datetime
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from ..errors import RemoteError
from ..kernels import attention
from ..patches.patch import Patch, constant
from ..runtime import capture, device_module
from ..runtime.device_module import devices, memory, random, refused, streams
from ..runtime.device_module.asking import query
from . import comm, foreign, module, tracebacks

_THE_WORKERS = "the GPU is the worker's"
_LOCAL_ONLY = "it only annotates or tunes the work of a local GPU"
_OWN_TOOLS = "it belongs to CUDA's own tools. Use torch.cuda inside dev.run()."
_REFUSED_MODULES = "gds", "green_contexts", "jiterator", "nccl", "tunable"


def _answered(owner: str, reason: str, values: dict[str, Any], **details: Any) -> Iterator[Patch]:
    for name, value in values.items():
        yield Patch(f"{owner}:{name}", reason, constant(value), **details)


def _refused(owner: str, name: str, reason: str) -> Patch:
    def refuse(*_: Any, **__: Any) -> None:
        raise RemoteError(f"{owner}.{name} does not work on a remote GPU: {reason}")

    def replace(original: Any) -> Any:
        if isinstance(original, type):
            return type(name, (), {"__init__": refuse})
        return functools.wraps(original)(refuse)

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
        "ipc_collect": module.nothing,
        "_lazy_init": lambda: None,
        "_lazy_call": lambda action, **_: action(),
        "_is_in_bad_fork": lambda: False,
        "_initialized": True,  # Without this, checkpointing would not restore random streams.
        "_exchange_device": devices.exchange_device,
        "_maybe_exchange_device": lambda index: devices.exchange_device(index),
        "_sleep": module.nothing,
    }
    known = vars(torch.cuda)  # Which names it has depends on the version of torch.
    yield from _answered("torch.cuda", _THE_WORKERS, {k: ours[k] for k in ours if k in known})
    for name, original in known.items():
        is_kept = name.endswith(("Tensor", "Storage", "Error", "make_graphed_callables"))
        if callable(original) and not is_kept and name not in ours:
            if reason := refused.reason_against(name):
                yield _refused("torch.cuda", name, reason)


def _of_cudas_tools() -> Iterator[Patch]:
    for owner in filter(sys.modules.get, (f"torch.cuda.{name}" for name in _REFUSED_MODULES)):
        for name, value in vars(sys.modules[owner]).items():
            is_public = getattr(value, "__module__", "") == owner and not name.startswith("_")
            if (owner, name) == ("torch.cuda.nccl", "is_available"):
                yield from _answered(owner, _OWN_TOOLS, {name: lambda _: False})
            elif is_public:
                yield _refused(owner, name, _OWN_TOOLS)
    for name in "_record_memory_history", "_snapshot", "_dump_snapshot":
        yield _refused("torch.cuda.memory", name, _OWN_TOOLS)
    marks = dict.fromkeys(
        ("range_push", "range_pop", "range_start", "range_end", "mark"), module.nothing
    )
    yield from _answered("torch.cuda.nvtx", _LOCAL_ONLY, marks | {"range": module.unmarked})
    switches = dict.fromkeys(("start", "stop"), module.nothing)
    yield from _answered("torch.cuda.profiler", _LOCAL_ONLY, switches)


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
    *_of_torch_cuda(),
    *_of_cudas_tools(),
    *_of_backends(),
    *_answered("torch._C", "nn.DataParallel calls it", comm.FUNCTIONS, may_add=True),
    *_answered(
        "torch._C",
        "torch.compiler.reset() imports it, and a CPU build has none",
        {
            "_cuda_CUDAAllocator_AllocatorState": object,
            "_set_cached_tensors_enabled": module.nothing,
        },
        may_add=True,
    ),
    Patch(
        "torch.profiler.profiler:supported_activities torch.profiler:supported_activities",
        "by default the profiler records the GPU too, as it does with a local one",
        lambda original: lambda: {*original(), torch.profiler.ProfilerActivity.CUDA},
    ),
    Patch("torch.version:__getattr__", _THE_WORKERS, module.version_attribute, may_add=True),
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
        "torch.utils._triton:has_triton",
        "compiling for this machine's CPU would look for its driver",
        lambda _: functools.cache(lambda *_, **__: False),
    ),
    Patch(
        "triton.runtime.jit:JITFunction.run triton.runtime.autotuner:Autotuner.run",
        "a kernel launched here would take handles for pointers",
        foreign.refuse_triton,
    ),
    Patch(
        "torch:Tensor.__cuda_array_interface__",
        "another library would take a handle for a pointer",
        foreign.refuse_array_interface,
    ),
    Patch(
        "importlib.machinery:ExtensionFileLoader.exec_module",
        "a compiled extension would take handles for pointers",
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
