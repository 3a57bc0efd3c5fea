"""Copies many tensors to another device as a few large ones, and their gradients back."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_BUCKET_BYTES = 64 << 20
_ALIGNMENT = 256  # Fast kernels want their operands aligned.


def buckets(tensors: Sequence[Tensor | None]) -> list[list[int]]:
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


def packed(tensors: Sequence[Tensor]) -> Tensor:
    padding = tensors[0].new_zeros(_ALIGNMENT // tensors[0].itemsize)
    parts: list[Tensor] = []
    for tensor in tensors:
        parts += tensor.reshape(-1), padding[: -tensor.numel() % len(padding)]
    return torch.cat(parts)


def unpacked(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    step = _ALIGNMENT // flat.itemsize
    sizes = [size for tensor in like for size in (tensor.numel(), -tensor.numel() % step)]
    pieces = flat.unsafe_split_with_sizes(sizes)[::2]
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]


def move_all(tensors: Sequence[Any], device: torch.device) -> list[Any]:
    """Each tensor on `device`. A None stays None."""
    moved = [t if t is None or t.layout is torch.strided else t.to(device) for t in tensors]
    for bucket in buckets(tensors):
        chosen = [tensors[index] for index in bucket]
        for index, copy in zip(bucket, unpacked(packed(chosen).to(device), chosen), strict=True):
            moved[index] = copy
    return moved


class Copying(NamedTuple):
    """Reaches one other device with plain copies. `direct.ReplicaGroup` is the other transport."""

    home: torch.device
    device: torch.device

    def copies(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """The tensors on each other device."""
        return [move_all(tensors, self.device)]

    def totals(self, gradients: list[Sequence[Any]]) -> list[Tensor | None]:
        """The sums at home of each other device's gradients."""
        return move_all(gradients[0], self.home)


def _in_rows(items: Sequence[Any], width: int) -> list[Sequence[Any]]:
    return [items[start : start + width] for start in range(0, len(items), width)]


class _Replicate(torch.autograd.Function):
    """Unlike `cat` and `split`, this leaves an unused parameter without a gradient."""

    @staticmethod
    def forward(ctx: Any, transport: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.transport, ctx.count = transport, len(tensors)
        ctx.set_materialize_grads(False)
        copies = [copy.detach() for replica in transport.copies(tensors) for copy in replica]
        pairs = zip(copies, itertools.cycle(tensors))
        ctx.mark_non_differentiable(*(copy for copy, tensor in pairs if not tensor.requires_grad))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.transport.totals(_in_rows(gradients, ctx.count))


def replicate(transport: Any, tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """The tensors on each device that `transport` reaches."""
    return _in_rows(_Replicate.apply(transport, *tensors), len(tensors))  # type: ignore[no-untyped-call]
