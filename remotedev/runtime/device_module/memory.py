"""The worker's memory. A CPU worker counts the tensors that the client has handles to."""

from typing import Any

from ...tensors import targets
from ..asking import asking, query, tune

__all__ = """device_memory_used empty_cache get_allocator_backend get_per_process_memory_fraction
    host_memory_stats host_memory_stats_as_nested_dict list_gpu_processes max_memory_allocated
    max_memory_cached max_memory_reserved mem_get_info memory_allocated memory_cached
    memory_reserved memory_snapshot memory_stats memory_stats_as_nested_dict memory_summary
    memory_usage reset_accumulated_host_memory_stats reset_accumulated_memory_stats
    reset_max_memory_allocated reset_max_memory_cached reset_peak_host_memory_stats
    reset_peak_memory_stats set_per_process_memory_fraction""".split()

device_memory_used = asking("device_memory_used")
get_allocator_backend = asking("get_allocator_backend")
get_per_process_memory_fraction = asking("get_per_process_memory_fraction")
host_memory_stats = asking("host_memory_stats")
host_memory_stats_as_nested_dict = asking("host_memory_stats_as_nested_dict")
list_gpu_processes = asking("list_gpu_processes")
max_memory_allocated = asking("max_memory_allocated")
max_memory_reserved = max_memory_cached = asking("max_memory_reserved")
mem_get_info = asking("mem_get_info")
memory_allocated = asking("memory_allocated")
memory_reserved = memory_cached = asking("memory_reserved")
memory_stats = asking("memory_stats")
memory_stats_as_nested_dict = asking("memory_stats_as_nested_dict")
memory_usage = asking("memory_usage")
reset_accumulated_host_memory_stats = asking("reset_accumulated_host_memory_stats")
reset_accumulated_memory_stats = asking("reset_accumulated_memory_stats")
reset_peak_host_memory_stats = asking("reset_peak_host_memory_stats")
reset_peak_memory_stats = asking("reset_peak_memory_stats")
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def empty_cache() -> None:
    tune("empty_cache")
    for session in targets.open_sessions():
        session.flush()  # The program may be making room for another one.


def memory_snapshot(mempool_id: Any = None, include_traces: bool = True) -> Any:
    return query("memory_snapshot", None, mempool_id, *[] if include_traces else [False])


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return str(query("memory_summary", device, targets.resolve(device).device, abbreviated))


def set_per_process_memory_fraction(fraction: float, device: Any = None) -> None:
    query("set_per_process_memory_fraction", device, fraction)
