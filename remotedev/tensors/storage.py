"""Makes remote tensors: true sizes and strides over an address that is never dereferenced."""

import functools
from typing import Any

import torch

from .. import internals
from ..errors import RemoteError
from ..native.choice import compiled, core
from ..protocol.internals import aten
from ..protocol.tensors import (
    HANDLE_MASK,
    HANDLE_STEP,
    TensorMeta,
    dense_parts,
    extent,
    is_wrapper,
    set_lazy_bits,
)
from ..session.handles import HandleRef, NativeHandleRef, live, next_handle
from ..session.session import Session
from .targets import Target


class TensorFactory:
    """Makes tensors of one layout on one device, each with a storage of its own."""

    __slots__ = ("at", "meta", "target")

    def __init__(self, target: Target, meta: TensorMeta) -> None:
        if extent(meta) >= HANDLE_STEP:
            raise torch.OutOfMemoryError(
                f"{target} is out of memory: tried to allocate {extent(meta):,} bytes, "
                "and a remote tensor must be under 1 TiB"
            )
        self.target, self.meta = target, meta
        self.at = core().maker(target.index, meta)

    def make(self, handles: list[Any]) -> torch.Tensor:
        """A tensor with a new handle, which is appended to `handles`."""
        handle, target = next_handle(), self.target
        tensor = self.at(handle)
        entry = HandleRef(tensor.untyped_storage(), target.release)
        entry.handle, entry.owner = handle, target
        live[handle] = entry
        handles.append(handle)
        return tensor


factory_for = functools.lru_cache(maxsize=1024)(TensorFactory)


def address_of(tensor: torch.Tensor) -> int:
    # data_ptr() is 0 for a tensor with no elements.
    return tensor.data_ptr() or (
        tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.itemsize
    )


def owner_of(tensor: torch.Tensor) -> Target:
    """The target of a dense remote tensor."""
    entry = live.get(address_of(tensor) & HANDLE_MASK)
    if entry is None:
        raise RemoteError(f"this tensor on {tensor.device} has no storage that a worker knows")
    target: Target = entry.owner
    return target


def session_of(tensor: torch.Tensor) -> Session | None:
    """The session that holds any kind of tensor. None for a local one, or a wrapper subclass."""
    if tensor.is_cpu or is_wrapper(tensor):
        return None
    entry = live.get(address_of(dense_parts(tensor)[0]) & HANDLE_MASK)
    return entry.owner.session if entry else None


def storage_at(handle: int, entry: HandleRef | NativeHandleRef) -> Any:
    """None once it has died."""
    if isinstance(entry, HandleRef):
        return entry()
    return (native := compiled()) and native.storage_at(handle)


def bytes_meta(nbytes: int) -> TensorMeta:
    return torch.uint8, (nbytes,), (1,), False, False


def new_storage(target: Target, nbytes: int, handles: list[int]) -> Any:
    return factory_for(target, bytes_meta(nbytes)).make(handles).untyped_storage()


def with_size(storage: Any, nbytes: int) -> Any:
    """Have a storage report at least this size, which the worker's has or is about to have."""
    if storage.nbytes() < nbytes:
        core().set_nbytes(storage, nbytes)
    return storage


def point_at(tensor: torch.Tensor, storage: Any, offset: int, meta: TensorMeta) -> torch.Tensor:
    """Change a tensor's storage and shape, and tell nobody."""
    op = aten.set_.source_Storage_storage_offset
    internals.call_kernel(op, internals.Key.CPU, tensor, storage, offset, *meta[1:3])
    return tensor


def tensor_over(target: Target, storage: Any, offset: int, meta: TensorMeta) -> torch.Tensor:
    """A tensor that shares `storage` without being a view in autograd's eyes."""
    blank = factory_for(target, (meta[0], (), (), False, False)).at(storage.data_ptr())
    return set_lazy_bits(point_at(blank, storage, offset, meta), *meta[3:])


def handles_of(tensor: torch.Tensor) -> list[int]:
    """The handles of any kind of tensor. A local one has none."""
    parts = dense_parts(tensor) if session_of(tensor) else ()
    return [address_of(part) & HANDLE_MASK for part in parts]
