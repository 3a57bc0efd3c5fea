"""`torch.cuda.cudart()`: the few functions of CUDA's runtime that torch shows."""

import enum
from types import SimpleNamespace

from ..native.choice import require_compiled_core
from ..runtime.asking import query, tune
from .refusals import HANDLES, refusing


class Status(enum.IntEnum):
    success = 0
    invalid_argument = 1
    out_of_memory = 2
    host_memory_already_registered = 712
    host_memory_not_registered = 713
    unknown_error = 999

    @classmethod
    def _missing_(cls, value: object) -> "Status":
        return cls.unknown_error


def _register(address: int, nbytes: int, flags: int = 0) -> Status:
    if not (address and nbytes):
        return Status.invalid_argument
    is_new = require_compiled_core("pinning").pin(address, nbytes)
    return Status.success if is_new else Status.host_memory_already_registered


def _unregister(address: int) -> Status:
    was_pinned = require_compiled_core("pinning").unpin(address)
    return Status.success if was_pinned else Status.host_memory_not_registered


def _switch_profiler(action: str) -> Status:
    tune(f"torch.cuda.profiler.{action}")
    return Status.success


cudart = SimpleNamespace(
    cudaError=Status,
    cudaGetErrorString=lambda status: Status(status).name.replace("_", " "),
    cudaHostRegister=_register,
    cudaHostUnregister=_unregister,
    cudaMemGetInfo=lambda device: query("mem_get_info", device),
    cudaProfilerStart=lambda: _switch_profiler("start"),
    cudaProfilerStop=lambda: _switch_profiler("stop"),
    cudaStreamCreate=refusing("cudaStreamCreate", HANDLES),
    cudaStreamDestroy=refusing("cudaStreamDestroy", HANDLES),
)
