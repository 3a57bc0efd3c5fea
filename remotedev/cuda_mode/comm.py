"""What `nn.DataParallel` asks of torch's C++, which a CPU build lacks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _on(index: int | None) -> torch.device:
    return (
        torch.device("cpu")
        if index == -1
        else torch.device("cuda" if index is None else f"cuda:{index}")
    )


def _fill(out: Tensor, source: Tensor) -> Tensor:
    if out.shape != source.shape:  # `copy_` would repeat the source to fit.
        raise RuntimeError(f"an output has shape {list(out.shape)}, not {list(source.shape)}")
    return out.copy_(source)


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(_on(index)) for index in devices]


def _broadcast_out(tensor: Tensor, out: Sequence[Tensor]) -> list[Tensor]:
    return [_fill(each, tensor) for each in out]


def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[int], _: int) -> Any:
    return [[tensor.to(_on(index)) for tensor in tensors] for index in devices]


def _scatter(tensor: Tensor, devices: Sequence[int], sizes: Any, dim: int, _: Any) -> list[Tensor]:
    if sizes and len(sizes) != len(devices):
        raise RuntimeError(f"scatter got {len(sizes)} chunk sizes for {len(devices)} devices")
    parts = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return [part.to(_on(index)) for part, index in zip(parts, devices, strict=False)]


def _scatter_out(tensor: Tensor, out: Sequence[Tensor], dim: int, _: Any) -> list[Tensor]:
    parts = tensor.split([each.size(dim) for each in out], dim)
    return [_fill(each, part) for each, part in zip(out, parts, strict=True)]


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    return torch.cat([tensor.to(_on(destination)) for tensor in tensors], dim)


def _gather_out(tensors: Sequence[Tensor], out: Tensor, dim: int) -> Tensor:
    return _fill(out, torch.cat([tensor.to(out.device) for tensor in tensors], dim))


FUNCTIONS = {
    function.__name__: function
    for function in (
        _broadcast,
        _broadcast_out,
        _broadcast_coalesced,
        _scatter,
        _scatter_out,
        _gather,
        _gather_out,
    )
}
