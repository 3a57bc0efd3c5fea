"""CUDA's switches that only tune or record. Each worker's GPU gets them, and a CPU ignores them."""

from collections.abc import Callable
from typing import Any

from ..runtime.asking import query, tune
from ..tensors import targets

_TUNABLE = "_cuda_tunableop_"
# By its getter in `torch._C`: the setter, and the value on a device that is not CUDA's.
_SWITCHES: dict[str, tuple[str, Any]] = {
    "_cuda_cudaCachingAllocator_is_enabled": ("_cuda_cudaCachingAllocator_enable", True),
    "_cuda_getCublasLtWorkspaceSize": ("_cuda_setCublasLtWorkspaceSize", 0),
    "_cuda_getCublasWorkspaceSize": ("_cuda_setCublasWorkspaceSize", 0),
    "_cuda_getMemoryMetadata": ("_cuda_setMemoryMetadata", ""),
    "_cuda_get_conv_benchmark_empty_cache": ("_cudnn_set_conv_benchmark_empty_cache", True),
    "_cuda_get_cudnn_benchmark_limit": ("_cuda_set_cudnn_benchmark_limit", 10),
    "_cuda_record_untuned_is_enabled": ("_cuda_record_untuned_enable", False),
    f"{_TUNABLE}is_enabled": (f"{_TUNABLE}enable", False),
    f"{_TUNABLE}tuning_is_enabled": (f"{_TUNABLE}tuning_enable", True),
    **{
        f"{_TUNABLE}get_{name}": (f"{_TUNABLE}set_{name}", value)
        for name, value in {
            "cublaslt_requested_algo_count": 0,
            "filename": "",
            "max_tuning_duration": 30,
            "max_tuning_iterations": 100,
            "rotating_buffer_size": 0,
        }.items()
    },
}
# Each undoes a setter.
_RESETS = {
    "_cuda_resetCublasLtWorkspaceSize": "_cuda_getCublasLtWorkspaceSize",
    "_cuda_resetCublasWorkspaceSize": "_cuda_getCublasWorkspaceSize",
}
_values: dict[str, Any] = {}  # So that `cudnn.flags()`, which reads one, waits only once.


def ask_gpu(function: str, otherwise: Any, *arguments: Any) -> Any:
    """`function` is a full name. A device that is not CUDA's gives `otherwise`."""
    is_gpu = targets.resolve().device.type == "cuda"
    return query(function, None, *arguments) if is_gpu else otherwise


def _getter(name: str, otherwise: Any) -> Callable[[], Any]:
    def get() -> Any:
        if name not in _values:
            _values[name] = ask_gpu(f"torch._C.{name}", otherwise)
        return _values[name]

    return get


def _setter(name: str, getter: str) -> Callable[..., None]:
    def change(*arguments: Any) -> None:
        _values.pop(getter, None)
        if arguments:
            _values[getter] = arguments[0]
        tune(f"torch._C.{name}", *arguments, lasts_as=getter)

    return change


FUNCTIONS: dict[str, Any] = {
    # It stays here, since the worker's own copies would trip it.
    "_cuda_get_sync_debug_mode": lambda: _values.get("sync_debug_mode", 0),
    "_cuda_set_sync_debug_mode": lambda mode: _values.update(sync_debug_mode=mode),
    **{name: _getter(name, otherwise) for name, (_, otherwise) in _SWITCHES.items()},
    **{setter: _setter(setter, name) for name, (setter, _) in _SWITCHES.items()},
    **{reset: _setter(reset, name) for reset, name in _RESETS.items()},
}
