"""CPU tensors and arrays that share memory here, while a call gets copies of them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..protocol.tensors import extent, has_parts, meta_of
from ..tensors.storage import owner_of, tensor_over
from .pickling import Packer, location_of


def join_copies(packer: Packer) -> None:
    """Have the copies share memory as their originals do, in case the call writes to one."""
    by_storage = defaultdict(list)
    for index, tensor in packer.originals.items():
        if tensor.is_cpu and not has_parts(tensor) and tensor.numel():
            by_storage[tensor.untyped_storage().data_ptr(), packer.inputs[index].device].append(
                index
            )
    for indexes in by_storage.values():
        spans = sorted(_span(packer.originals[index]) for index in indexes)
        if any(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans)):
            _join(packer, indexes, spans[0][0] // 16 * 16, max(end for _, end in spans))


def _span(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + extent(meta_of(tensor))


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())


def _join(packer: Packer, indexes: list[int], start: int, end: int) -> None:
    joined = _bytes_of(packer.originals[indexes[0]])[start:end].to(packer.inputs[indexes[0]].device)
    for index in indexes:
        original, copy = packer.originals[index], packer.inputs[index]
        offset = (_span(original)[0] - start) // original.itemsize
        copy.data = tensor_over(
            owner_of(joined), joined.untyped_storage(), offset, meta_of(original)
        )
        kind, _, *details = packer.attachments[index]
        packer.attachments[index] = kind, location_of(copy), *details


def shares_memory(array: Any, others: Iterable[Any]) -> bool:
    """Whether a NumPy array overlaps another array or a CPU tensor."""
    import numpy

    for other in others:
        if isinstance(other, Tensor) and other.is_cpu and not has_parts(other):
            other = _bytes_of(other)[slice(*_span(other))].numpy()
        if (
            isinstance(other, numpy.ndarray)
            and other is not array
            and numpy.shares_memory(array, other)
        ):
            return True
    return False
