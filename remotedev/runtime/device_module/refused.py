"""The names of `torch.cuda` that `torch.remote` lacks, and why."""

import re

_THERE = "Use torch.cuda inside dev.run()."
_REASONS = {
    r"\w+(Tensor|Storage)": "legacy tensor types are CUDA's. Pass dtype= and device=.",
    "amp": 'use torch.autocast("remote") and torch.amp.GradScaler("remote").',
    "CUDAGraph|graphs|make_graphed_callables": "capture with torch.remote.Graph and graph.",
    r"graph_annotations|export_\w+": f"it looks inside the worker's graphs. {_THERE}",
    r".*(Allocator|Pool|_pool)|(caching|change_current)_allocator.*|ipc_collect": (
        f"it deals in pointers to the worker's memory. {_THERE}"
    ),
    r"ExternalStream|get_stream_from_external|execute_on_streams|GreenContext|current_\w+_handle": (
        f"it deals in handles of the worker's driver. {_THERE}"
    ),
    r"CudaError|DeferredCudaCallError|check_error|cudaStatus|cudart|get_gencode_flags|has_magma"
    r"|jiterator|nccl|nvtx|profiler|sparse|tunable": f"it belongs to CUDA's own tools. {_THERE}",
    r"[gs]et_sync_debug_mode": "remotedev.waits() shows the lines that wait.",
}


def reason_against(name: str) -> str | None:
    return next((why for names, why in _REASONS.items() if re.fullmatch(names, name)), None)
