"""A CPU's nearest answers to the questions that `torch.cuda` can be asked."""

import os
import platform
import resource
import sys
from collections.abc import Callable
from typing import Any


def answer(question: str, bytes_held: Callable[[], int]) -> Any:
    match question:
        case "memory_allocated" | "memory_reserved":
            return bytes_held()
        case "max_memory_allocated" | "max_memory_reserved":
            return _peak()
        case "memory_stats_as_nested_dict":
            amounts = {"all": {"current": bytes_held(), "peak": _peak()}}
            return {f"{kind}_bytes": amounts for kind in ("active", "allocated", "reserved")}
        case "memory_stats":
            nested = answer("memory_stats_as_nested_dict", bytes_held).items()
            return {f"{kind}.all.{k}": v for kind, pools in nested for k, v in pools["all"].items()}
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
        case "is_bf16_supported" | "is_tf32_supported":
            return question == "is_bf16_supported"
        case "empty_cache" | "reset_peak_memory_stats" | "reset_accumulated_memory_stats":
            return None
    raise NotImplementedError(f"{question}() has no meaning for a CPU worker")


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
