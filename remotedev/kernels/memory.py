"""Kernels that change a tensor's storage, and the other few that cannot take the generic path."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..native.choice import core
from ..ops.dispatch import generic, kernel_for
from ..ops.operators import Operator
from ..protocol.tensors import extent, is_wrapper, meta_of
from ..session.handles import live
from ..tensors import storage
from ..wire.messages import ResizeStorage

_grow = kernel_for(Operator("grow", written=(0,), predictor=lambda *_: ()))


allocate = generic("aten::empty.memory_format")


def resize_storage(source: Any, nbytes: int) -> None:
    """Its tensors keep their places in it, so they work again once it has grown back."""
    target = live[source.data_ptr()].owner
    if target.session.thread().is_capturing:  # A graph's memory stays where it is.
        _grow_storage(source, nbytes)
    elif nbytes != source.nbytes():
        storage.TensorFactory(target, storage.bytes_meta(nbytes))  # Refuses what no address spans.
        target.session.submit(ResizeStorage(source.data_ptr(), source.nbytes(), nbytes))
    core().set_nbytes(source, nbytes)


def _grow_storage(source: Any, nbytes: int) -> None:
    if nbytes > source.nbytes():
        target = live[source.data_ptr()].owner
        storage.TensorFactory(target, storage.bytes_meta(nbytes))
        _grow(storage.tensor_over(target, source, 0, storage.bytes_meta(0)), nbytes)
        core().set_nbytes(source, nbytes)


def _point_and_grow(tensor: Tensor, source: Any, offset: int, size: Any, stride: Any) -> Tensor:
    meta = tensor.dtype, tuple(size), tuple(stride), False, False
    needed = extent(meta) and offset * tensor.itemsize + extent(meta)
    _grow_storage(source, needed)
    return storage.point_at(tensor, source, offset, meta)


def resize_(tensor: Tensor, size: list[int], *, memory_format: Any = None) -> Tensor:
    if list(tensor.shape) == size and memory_format is None:
        return tensor
    stride = torch.empty(size, device="meta", memory_format=memory_format).stride()
    offset = int(tensor.storage_offset())
    return _point_and_grow(tensor, tensor.untyped_storage(), offset, size, stride)


def set_storage(tensor: Tensor, source: Any, offset: int, size: Any, stride: Any = ()) -> Tensor:
    if source.device != tensor.device:
        raise RuntimeError(
            f'Attempted to set the storage of a tensor on device "{tensor.device}" to a storage '
            f'on different device "{source.device}". The devices must match.'
        )
    stride = stride or torch.empty(size, device="meta").stride()
    return _point_and_grow(tensor, source, offset, size, stride)


def set_empty(tensor: Tensor) -> Tensor:
    empty = tensor.new_empty(0)
    return storage.point_at(tensor, empty.untyped_storage(), 0, meta_of(empty))


def can_swap_data(tensor: Tensor, other: Tensor) -> bool:
    """Lets `Module.to` keep each Parameter, so that ties and optimizers survive the move."""
    with internals.NoTorchFunction():  # A lazy parameter refuses most questions.
        special = any(t.is_meta or t.is_quantized or is_wrapper(t) for t in (tensor, other))
        return tensor.layout == other.layout and tensor.is_nested == other.is_nested and not special


def indexing(name: str) -> Callable[..., Any]:
    """As with CUDA, indices and a scalar value may be on the CPU."""
    kernel = generic(f"aten::{name}")

    def index(tensor: Tensor, indices: list[Any], *args: Any, **kwargs: Any) -> Any:
        if tensor.is_cpu:
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor "
                "(cpu), and so should values. Move them with .cpu(), or the tensor with .to()."
            )
        if name.startswith("index.") and len(indices) <= tensor.dim():
            indices = _without_host_masks(tensor, indices)
        moved = [i.to(tensor.device) if i is not None and i.is_cpu else i for i in indices]
        return kernel(tensor, moved, *args, **kwargs)

    return index


def _without_host_masks(tensor: Tensor, indices: list[Any]) -> list[Any]:
    """A mask that is already here becomes positions, which spares a wait for the result's shape."""
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or not mask.is_cpu or mask.dtype != torch.bool or not mask.dim():
        return indices
    return list(mask.nonzero().unbind(1)) if mask.shape == tensor.shape[: mask.dim()] else indices


def scalar_tensor(value: Any, **options: Any) -> Any:
    """For `x[index] = 0`, torch leaves the number on the CPU only if `x` is on CUDA.

    There it needs no kernel, and an assignment through a mask need not count the mask.
    """
    is_assigned = "pin_memory" not in options and internals.is_excluded(
        internals.Key.ADInplaceOrView
    )
    if is_assigned and "layout" in options:
        return torch.scalar_tensor(value, dtype=options.get("dtype"), device="cpu")
    return generic("aten::scalar_tensor")(value, **options)


def unsupported(feature: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> None:
        raise NotImplementedError(
            f"remote devices do not support {feature}. Use them inside dev.run(), or on the CPU."
        )

    return refuse
