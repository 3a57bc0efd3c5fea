"""The names that only a CUDA build has in `torch._C`. Libraries call them, as does `torch.cuda`."""

import inspect
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ..runtime import capture
from ..runtime.asking import query, tune
from ..runtime.device_module import devices, memory, streams
from . import comm, history, module, refusals, runtime_api, switches


def _identity_of(stream: torch.Stream) -> tuple[int, int, int]:
    return stream.stream_id, stream.device_index, stream.device_type


def _set_stream(stream_id: int = 0, device_index: int = 0, device_type: int = 0) -> None:
    streams.set_stream(
        streams.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)
    )


def _or_current(index: int) -> int | None:
    return None if index < 0 else index


_SERVED: dict[str, Any] = {
    **comm.FUNCTIONS,
    **switches.FUNCTIONS,
    "_CUuuid": module.Uuid,
    "_CudaDeviceProperties": module.DeviceProperties,
    "_cuda_canDeviceAccessPeer": devices.can_device_access_peer,
    "_cuda_emptyCache": memory.empty_cache,
    "_cuda_exchangeDevice": devices.exchange_device,
    "_cuda_getAllocatorBackend": memory.get_allocator_backend,
    "_cuda_getArchFlags": lambda: " ".join(module.get_arch_list()) or None,
    "_cuda_getCurrentStream": lambda i: _identity_of(streams.current_stream(_or_current(i))),
    "_cuda_getDefaultStream": lambda i: _identity_of(streams.default_stream(_or_current(i))),
    "_cuda_getDevice": devices.current_device,
    "_cuda_getDeviceCount": devices.device_count,
    "_cuda_getMemoryFraction": memory.get_per_process_memory_fraction,
    "_cuda_hasPrimaryContext": module.has_context,
    "_cuda_hostMemoryStats": memory.host_memory_stats_as_nested_dict,
    "_cuda_isCurrentStreamCapturing": capture.is_current_stream_capturing,
    "_cuda_isHistoryEnabled": history.is_recording,
    "_cuda_isInBadFork": lambda: False,
    "_cuda_maybeExchangeDevice": devices.exchange_device,
    "_cuda_memorySnapshot": history.snapshot,
    "_cuda_memoryStats": memory.memory_stats_as_nested_dict,
    "_cuda_resetAccumulatedHostMemoryStats": memory.reset_accumulated_host_memory_stats,
    "_cuda_resetAccumulatedMemoryStats": memory.reset_accumulated_memory_stats,
    "_cuda_resetPeakHostMemoryStats": memory.reset_peak_host_memory_stats,
    "_cuda_resetPeakMemoryStats": memory.reset_peak_memory_stats,
    "_cuda_setDevice": devices.set_device,
    "_cuda_setMemoryFraction": memory.set_per_process_memory_fraction,
    "_cuda_setStream": _set_stream,
    "_cuda_synchronize": lambda: devices.synchronize(devices.current_device()),
    "_cudart": runtime_api.cudart,
    "_cudnn": SimpleNamespace(
        is_cuda=True,
        RNNMode=SimpleNamespace(rnn_relu=0, rnn_tanh=1, lstm=2, gru=3),
        getVersionInt=lambda: query("cudnn_version", None) or 0,
        getCompileVersion=partial(switches.ask_gpu, "torch._C._cudnn.getCompileVersion", (0, 0, 0)),
        getRuntimeVersion=partial(switches.ask_gpu, "torch._C._cudnn.getRuntimeVersion", (0, 0, 0)),
    ),
    "_rocm_is_backward_pass": lambda: False,
    "_cusparselt": SimpleNamespace(
        getVersionInt=lambda: switches.ask_gpu("torch.backends.cusparselt.version", None) or 0,
        mm_search=refusals.refusing("mm_search", refusals.KERNELS),
    ),
}

# Questions for the worker's GPU, with the answer of a device that is not CUDA's.
_ASKED = {
    "_cuda_getCompiledVersion": 0,
    "_cuda_getHipblasltVersion": 0,
    "_cuda_memoryMetadataSupported": False,
    "_cuda_tunableop_get_results": (),
    "_cuda_tunableop_get_validators": (),
    "_cuda_tunableop_read_file": False,
    "_nccl_version": 0,
    "_nccl_version_suffix": b"",
}

# Passed on to the workers' GPUs, with no wait.
_TOLD = """_cuda_clearCublasWorkspaces _cuda_record_memory_history
    _cuda_record_memory_history_legacy _cuda_tunableop_set_numerical_check_tolerances
    _cudnn_clear_dropout_state _host_emptyCache""".split()

# These only annotate or prepare what a local GPU would do.
_IGNORED = """_cuda_annotateMemory _cuda_attach_out_of_memory_observer _cuda_init _cuda_ipc_collect
    _cuda_sleep _set_cached_tensors_enabled""".split()
_MARKS = "deviceRangeEnd deviceRangeStart markA rangeEnd rangePop rangePushA rangeStartA".split()

_REFUSED = {
    refusals.POINTERS: """_CUDAPluggableAllocator _construct_CUDA_Tensor_From_Storage_And_Metadata
        _cuda_CUDAAllocator_AllocatorState _cuda_allocationTraceback
        _cuda_beginAllocateCurrentStreamToPool _cuda_beginAllocateCurrentThreadToPool
        _cuda_beginAllocateToPool _cuda_changeCurrentAllocator _cuda_checkPoolLiveAllocations
        _cuda_cudaCachingAllocator_raw_alloc _cuda_cudaCachingAllocator_raw_delete
        _cuda_cudaHostAllocator _cuda_customAllocator _cuda_endAllocateToPool _cuda_getAllocator
        _cuda_getCheckpointState _cuda_releasePool _cuda_setCheckpointPoolState
        _free_And_Remove_DeleterFn _has_Standard_Deleter _tensors_data_ptrs_at_indices_equal
        _clear_storage_data_ptr_access_error_msg _set_storage_access_error_msg
        _set_storage_data_ptr_access_error_msg""",
    refusals.HANDLES: """_cuda_getCurrentBlasHandle _cuda_getCurrentRawStream
        _cuda_getCurrentSolverHandle _cuda_getStreamFromExternal""",
    refusals.KERNELS: """_FastCudaLauncher _StaticCudaLauncher
        _cuda_jiterator_compile_and_launch_kernel""",
    refusals.COLLECTIVES: """_nccl_all_gather _nccl_all_reduce _nccl_broadcast _nccl_init_rank
        _nccl_reduce _nccl_reduce_scatter _nccl_unique_id""",
}


def _asking(name: str, otherwise: Any) -> Callable[..., Any]:
    return lambda *arguments: switches.ask_gpu(f"torch._C.{name}", otherwise, *arguments)


def _telling(name: str) -> Callable[..., None]:
    return lambda *arguments: tune(f"torch._C.{name}", *arguments)


def _is_class(name: str) -> bool:
    return name[1].isupper() or name.endswith("AllocatorState")


def _named(name: str, value: Any) -> Any:
    """Dynamo has a rule for each name, and refuses to load if two names are one function."""
    if not inspect.isfunction(value):
        return value

    def binding(*args: Any, **kwargs: Any) -> Any:
        return value(*args, **kwargs)

    binding.__name__ = binding.__qualname__ = name
    binding.__module__ = "torch._C"
    return binding


_ALL: dict[str, Any] = {
    **_SERVED,
    **{name: _asking(name, otherwise) for name, otherwise in _ASKED.items()},
    **{name: _telling(name) for name in _TOLD},
    **dict.fromkeys(_IGNORED, module.nothing),
    "_nvtx": SimpleNamespace(**dict.fromkeys(_MARKS, lambda *_: 0)),
    **{
        name: refusals.refusing(f"torch._C.{name}", reason, as_class=_is_class(name))
        for reason, names in _REFUSED.items()
        for name in names.split()
    },
}
BINDINGS = {name: _named(name, value) for name, value in _ALL.items()}
