"""A CPU's nearest answers to the questions that `torch.cuda` can be asked."""

import os
import platform
import resource
import sys
from collections.abc import Callable, Iterator
from typing import Any

_COUNTED = "allocation segment active inactive_split inactive_split_bytes".split()
_IN_BYTES = "active_bytes allocated_bytes requested_bytes reserved_bytes".split()
_EVENTS = "num_alloc_retries num_device_alloc num_device_free num_ooms num_sync_all_streams".split()
# Programs that report on their GPU ask these, and should go on.
_CONSTANT: dict[str, Any] = {
    **dict.fromkeys("clock_rate memory_usage power_draw temperature utilization".split(), 0),
    "get_allocator_backend": "native",
    "get_arch_list": [],
    "get_per_process_memory_fraction": 1.0,
    "host_memory_stats": {},
    "host_memory_stats_as_nested_dict": {},
    "is_bf16_supported": True,
    "is_tf32_supported": False,
    "list_gpu_processes": "This worker's device is a CPU.",
    "memory_snapshot": [],
}


def answer(question: str, bytes_held: Callable[[], int]) -> Any:
    match question:
        case "memory_allocated" | "memory_reserved" | "device_memory_used":
            return bytes_held()
        case "max_memory_allocated" | "max_memory_reserved":
            return _peak()
        case "memory_stats_as_nested_dict":
            return _statistics(bytes_held())
        case "memory_stats":
            return dict(_flattened(_statistics(bytes_held())))
        case "memory_summary":
            return f"Tensors hold {bytes_held():,} bytes. The process has peaked at {_peak():,}."
        case "mem_get_info":
            free = _proc_field("meminfo", "MemAvailable")
            return int(free.split()[0]) * 1024 if free else _total(), _total()
        case "get_device_name":
            return _proc_field("cpuinfo", "model name") or platform.machine()
        case "get_device_properties":
            name, cores = answer("get_device_name", bytes_held), os.cpu_count()
            return {"name": name, "total_memory": _total(), "multi_processor_count": cores}
        case _ if question in _CONSTANT:
            return _CONSTANT[question]
        case _ if question.startswith(("reset_", "set_")):
            return None
    raise NotImplementedError(f"{question}() has no meaning for a CPU worker")


def _statistics(held: int) -> dict[str, Any]:
    """With the keys of CUDA's. What a CPU does not count is 0."""
    zeros = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
    pools = dict.fromkeys(("all", "small_pool", "large_pool"), zeros)
    in_bytes = pools | {"all": zeros | {"current": held, "peak": _peak()}}
    return {
        **dict.fromkeys(_COUNTED, pools),
        **dict.fromkeys(_IN_BYTES, in_bytes),
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), zeros),
        **dict.fromkeys(_EVENTS, 0),
        "max_split_size": -1,
    }


def _flattened(nested: dict[str, Any], start: str = "") -> Iterator[tuple[str, int]]:
    for key, value in nested.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{start}{key}.")
        else:
            yield start + key, value


def _peak() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _total() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _proc_field(file: str, field: str) -> str | None:
    if os.path.exists(f"/proc/{file}"):
        with open(f"/proc/{file}") as lines:
            for line in lines:
                if line.startswith(field):
                    return line.partition(":")[2].strip()
    return None
