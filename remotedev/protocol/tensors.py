"""How a tensor is named and described on the wire."""

import ctypes
import math
import operator
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from ..wire.frames import Buffer
from . import internals

# An address is a storage's handle, in the high bits, plus an offset in bytes.
HANDLE_STEP = 1 << 40
HANDLE_MASK = ~(HANDLE_STEP - 1)
CHUNK_BYTES = 2 << 20
_ANY_SIZE = ctypes.c_char * HANDLE_STEP  # ctypes would make a new type for each length.

# dtype, shape, strides, and the lazy conjugate and negative bits.
TensorMeta = tuple[torch.dtype, tuple[int, ...], tuple[int, ...], bool, bool]

DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
TORCH_LAYOUTS = {str(v): v for v in vars(torch).values() if isinstance(v, torch.layout)}
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # By number of dimensions.


class GradRole(IntEnum):
    """The place in autograd of a tensor that goes into a call."""

    NONE = 0
    LEAF = 1
    INTERIOR = 2


def meta_of(tensor: torch.Tensor) -> TensorMeta:
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.is_conj(), tensor.is_neg()


def extent(meta: TensorMeta) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    dtype, shape, strides = meta[:3]
    if 0 in shape:
        return 0
    return (1 + sum(map(operator.mul, shape, strides)) - sum(strides)) * dtype.itemsize


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill their span, each in a place of its own."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps. `order` lists the dimensions from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions from outermost to innermost."""
    return sorted(range(len(strides)), key=lambda dim: (-strides[dim], shape[dim] == 1))


def packed(meta: TensorMeta) -> TensorMeta:
    """The layout of a fresh copy: no gaps, no overlap and no lazy bits."""
    dtype, shape, strides = meta[:3]
    if not is_dense(shape, strides):
        strides = dense_strides(shape, None if 0 in strides else memory_order(shape, strides))
    return dtype, shape, strides, False, False


def without_overlap(meta: TensorMeta) -> TensorMeta:
    """A layout that can be written to, with no lazy bits. It may have gaps."""
    dtype, shape, strides = meta[:3]
    span = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < span:
            return packed(meta)
        span += stride * (size - 1)
    return dtype, shape, strides, False, False


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> torch.Tensor:
    if conj:
        internals.set_conj(tensor, True)
    if neg:
        internals.set_neg(tensor, True)
    return tensor


def chunks(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    """Views of at most `limit` elements that cover `tensor` in row-major order."""
    if tensor.numel() <= limit:
        yield tensor
    elif (row := math.prod(tensor.shape[1:])) > limit:
        for index in range(len(tensor)):
            yield from chunks(tensor[index], limit)
    else:
        rows = limit // row
        for start in range(0, len(tensor), rows):
            yield tensor[start : start + rows]


def from_bytes(data: Buffer, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """A CPU tensor over `data`, which must be writable."""
    if not len(data):
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(tuple(shape))


def memory_of(tensor: torch.Tensor) -> memoryview | None:
    """If its values lie in order here. Torch's own copy would wake threads that then spin."""
    if type(tensor) is not torch.Tensor or not (tensor.is_cpu and tensor.is_contiguous()):
        return None
    if tensor.is_conj() or tensor.is_neg() or not tensor.data_ptr():
        return None
    start = ctypes.cast(tensor.data_ptr(), ctypes.POINTER(_ANY_SIZE)).contents
    return memoryview(start).cast("B")[: tensor.nbytes]


def to_bytes(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> bytearray:
    """A snapshot of the values in row-major order, from any device."""
    dtype = dtype or tensor.dtype
    if dtype is tensor.dtype and (memory := memory_of(tensor)) is not None:
        return bytearray(memory)
    data = bytearray(tensor.numel() * dtype.itemsize)
    from_bytes(data, dtype, tensor.shape).copy_(tensor.detach())
    return data


class SparseSpec(NamedTuple):
    """What makes dense parts into a sparse or nested tensor."""

    kind: str  # The name of a torch layout, or "nested".
    shape: tuple[int, ...]
    extra: Any  # COO: whether it is coalesced. Nested: its sizes, strides and offsets.


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that runs its own ops."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    return disassemble(tensor)[1] if has_parts(tensor) else [tensor]


def has_parts(tensor: torch.Tensor) -> bool:
    return tensor.layout is not torch.strided or tensor.is_nested


def disassemble(tensor: torch.Tensor) -> tuple[SparseSpec, list[torch.Tensor]]:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.is_nested and tensor.layout is torch.strided:
        tables = tuple(_frozen(table(tensor).tolist()) for table in internals.nested_tables)
        return SparseSpec("nested", (), tables), [tensor.values()]
    kind, shape = str(tensor.layout), tuple(tensor.shape)
    if tensor.layout is torch.sparse_coo:
        parts = [internals.coo_indices(tensor), internals.coo_values(tensor)]
        return SparseSpec(kind, shape, tensor.is_coalesced()), parts
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        raise NotImplementedError(
            f"remote devices do not support the {kind} layout. Convert the tensor to a dense one."
        )
    return SparseSpec(kind, shape, None), parts


def assemble(form: Sequence[Any], parts: list[torch.Tensor]) -> torch.Tensor:
    kind, shape, extra = form
    device = parts[-1].device
    if kind == "nested":
        tables = [torch.tensor(table, dtype=torch.int64, device="cpu") for table in extra]
        nested: torch.Tensor = internals.nested_from_buffer(parts[0], *tables)
        return nested
    if TORCH_LAYOUTS[kind] is torch.sparse_coo:
        return torch.sparse_coo_tensor(
            parts[0], parts[1], shape, device=device, check_invariants=False, is_coalesced=extra
        )
    starts, plain, values = parts
    return torch.sparse_compressed_tensor(
        starts,
        plain,
        values,
        shape,
        layout=TORCH_LAYOUTS[kind],
        device=device,
        check_invariants=False,
    )


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
