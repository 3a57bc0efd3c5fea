"""Triton's `driver.active` in CUDA mode. Libraries ask it which GPU they have."""

from types import SimpleNamespace
from typing import Any

import torch

from ..tensors import targets
from ..wire.messages import DescribeTriton


def _facts(index: int | None = None) -> Any:
    target = targets.resolve(index)
    if ("triton", ()) not in target.answers:
        target.answers["triton", ()] = target.session.ask(DescribeTriton(str(target.device)))
    return target.answers["triton", ()]


class Driver:
    utils = SimpleNamespace(get_device_properties=lambda index: dict(_facts(index)["properties"]))

    def __init__(self) -> None:
        _facts()  # It raises if the worker cannot run Triton, and libraries take their plain path.

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget(*_facts()["target"])

    def get_current_device(self) -> int:
        return torch.cuda.current_device()

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")

    def clear_cache(self, cache: torch.Tensor) -> None:
        cache.zero_()
