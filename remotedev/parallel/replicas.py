"""Copies many tensors to another device as a few large ones, and their gradients back."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_BUCKET_BYTES = 64 << 20
_ALIGNMENT = 256  # Fast kernels want their operands aligned.


def _buckets(tensors: Sequence[Tensor | None]) -> list[list[int]]:
    full: list[list[int]] = []
    filling: dict[Any, list[int]] = defaultdict(list)
    sizes: dict[Any, int] = defaultdict(int)
    for index, tensor in enumerate(tensors):
        if tensor is None or tensor.layout is not torch.strided:
            continue
        if filling[tensor.dtype] and sizes[tensor.dtype] + tensor.nbytes > _BUCKET_BYTES:
            full.append(filling.pop(tensor.dtype))
            sizes[tensor.dtype] = 0
        filling[tensor.dtype].append(index)
        sizes[tensor.dtype] += tensor.nbytes
    return full + list(filling.values())


def move_all(tensors: Sequence[Any], device: torch.device) -> list[Any]:
    """Each tensor on `device`. A None stays None."""
    moved = [t if t is None or t.layout is torch.strided else t.to(device) for t in tensors]
    for bucket in _buckets(tensors):
        first = tensors[bucket[0]]
        padding = first.new_zeros(_ALIGNMENT // first.itemsize)
        parts: list[Tensor] = []
        for index in bucket:
            parts += tensors[index].reshape(-1), padding[: -tensors[index].numel() % len(padding)]
        pieces = torch.cat(parts).to(device).unsafe_split_with_sizes([len(p) for p in parts])
        for index, piece in zip(bucket, pieces[::2], strict=True):
            moved[index] = piece.view(tensors[index].shape)
    return moved


class Replicate(torch.autograd.Function):
    """Unlike `cat` and `split`, this leaves an unused parameter without a gradient."""

    @staticmethod
    def forward(ctx: Any, device: torch.device, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.home = tensors[0].device
        ctx.set_materialize_grads(False)
        copies = [copy.detach() for copy in move_all(tensors, device)]
        pairs = zip(copies, tensors, strict=True)
        ctx.mark_non_differentiable(*(copy for copy, tensor in pairs if not tensor.requires_grad))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *move_all(gradients, ctx.home)
