"""Finds the GPU that "cuda:auto" means."""

import functools

import torch

from ..host import machine


@functools.cache  # A later client must find what was kept on the same one.
def freest_gpu() -> str:
    count = torch.cuda.device_count()
    if count < 2:
        return "cuda:0"
    rows = machine.ask_driver("gpu", "uuid,memory.free")
    free = {uuid.removeprefix("GPU-"): int(size) for uuid, size in rows if size.isdecimal()}
    # The driver's order is not CUDA's, and CUDA_VISIBLE_DEVICES may hide some.
    sizes = [free.get(str(torch.cuda.get_device_properties(n).uuid), -1) for n in range(count)]
    if max(sizes) < 0:
        raise RuntimeError(
            "cuda:auto needs nvidia-smi to report the free memory of the worker's GPUs, and it "
            "does not. Name a GPU, as in cuda:0."
        )
    return f"cuda:{sizes.index(max(sizes))}"
