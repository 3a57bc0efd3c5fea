"""Kernels that torch has only for GPUs, for a CPU that stands in."""

from collections.abc import Callable
from typing import Any

import torch

from ...protocol.names import find_op


def _wide_product(packet: str, overload: str) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        *tensors, dtype = args
        if not tensors[0].is_cpu:
            return find_op(f"{packet}.{overload}")(*args, **kwargs)
        first, second = tensors[-2:]
        widens = dtype is torch.float32 and first.dtype in (torch.float16, torch.bfloat16)
        if first.dtype is not second.dtype or not (widens or dtype is first.dtype):
            raise RuntimeError(
                f"{packet} cannot give {dtype} from {first.dtype} and {second.dtype}. The inputs "
                "must have one dtype, and out_dtype must be that, or float32 for 16-bit inputs."
            )
        return getattr(torch, packet)(*(tensor.to(dtype) for tensor in tensors), **kwargs)

    return kernel


def _histogram(x: torch.Tensor, *args: Any) -> torch.Tensor:
    """Mixtures of experts count their tokens with it, as integers."""
    if x.is_cpu and not x.is_floating_point():
        return torch.histc(x.double(), *args).to(x.dtype)
    return torch.histc(x, *args)


KERNELS = {"aten::histc": _histogram} | {
    f"aten::{packet}.{overload}": _wide_product(packet, overload)
    for packet in ("mm", "addmm", "bmm", "baddbmm")
    for overload in ("dtype", "dtype_out")
}
