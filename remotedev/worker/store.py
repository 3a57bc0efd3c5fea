"""Everything the client holds a handle to, and the views that its addresses stand for."""

import weakref
from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any

import torch

from ..protocol import internals
from ..protocol.tensors import HANDLE_MASK, TensorMeta, extent, set_lazy_bits

_OPAQUE = (
    "this tensor is workspace that only its op's backward pass can read. "
    "To see it, call the op inside dev.run()."
)


class Opaque(tuple[TensorMeta, Any]):
    """A result that only a backward op reads, whose real shape the client could not know."""


@lru_cache(maxsize=16384)
def interned(meta: TensorMeta) -> TensorMeta:
    """Equal metadata as one object, so that the hot path compares them by identity."""
    return meta


def alias(storage: Any, offset: int, meta: TensorMeta) -> torch.Tensor:
    dtype, shape, strides, conj, neg = meta
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return set_lazy_bits(tensor.set_(storage, offset, shape, strides), conj, neg)


def bytes_meta(nbytes: int) -> TensorMeta:
    return torch.uint8, (nbytes,), (1,), False, False


def conform(tensor: Any, meta: TensorMeta, opaque: bool) -> tuple[TensorMeta, Any]:
    dtype, shape, strides = meta[:3]
    if tensor is None or (tensor.dtype, tensor.shape) != (dtype, shape):
        if opaque:
            return Opaque((meta, tensor))
        got = None if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
        raise RuntimeError(mismatch(got, f"{dtype} {list(shape)}"))
    if all(n < 2 or a == b for n, a, b in zip(shape, strides, tensor.stride(), strict=True)):
        return meta, tensor.as_strided(shape, strides)
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device)
    return meta, copy.copy_(tensor)


def mismatch(got: object, expected: str) -> str:
    return (
        f"the op returned {got} where remotedev predicted {expected}. Use the same torch "
        "version at both ends, or call the op inside dev.run(), and please report this."
    )


class Store:
    def __init__(self) -> None:
        # A storage's entry is (meta, tensor): the tensor that made it, and how the client
        # sees that one, if it does.
        self.table: dict[Any, Any] = {}
        # Storages that the client has but no op has made: (meta, device).
        self.reserved: dict[int, tuple[TensorMeta, torch.device]] = {}
        # Storages that Python code on the worker has seen, and so may hand back.
        self._handles: dict[int, int] = {}
        self.exposed: dict[int, int] = {}
        self.parameters: weakref.WeakValueDictionary[Any, torch.Tensor]
        self.parameters = weakref.WeakValueDictionary()

    def view(self, address: int, meta: TensorMeta) -> torch.Tensor:
        """A new tensor object. It shares a version counter with the storage's other views."""
        handle = address & HANDLE_MASK
        entry = self.table.get(handle) or self._allocate(handle)
        base: torch.Tensor = entry[1]
        if type(entry) is Opaque:
            if address == handle and entry[0] == meta:
                return base
            raise NotImplementedError(_OPAQUE)
        dtype, shape, strides, conj, neg = meta
        offset = (address - handle) // dtype.itemsize
        if base.dtype is not dtype:
            return alias(base.untyped_storage(), offset, meta)
        view = base.as_strided(shape, strides, offset)
        return set_lazy_bits(view, conj, neg) if conj or neg else view

    def entry(self, handle: int) -> Any:
        return self.table.get(handle) or self._allocate(handle)

    def _allocate(self, handle: int) -> tuple[None, torch.Tensor]:
        if handle not in self.reserved:
            raise RuntimeError("a tensor was used that an interrupted call never finished making")
        meta, device = self.reserved[handle]
        zeros = torch.zeros(extent(meta), dtype=torch.uint8, device=device)
        entry = self.table[handle] = None, alias(zeros.untyped_storage(), 0, meta)
        del self.reserved[handle]
        return entry

    def values(self, address: int, meta: TensorMeta) -> torch.Tensor:
        """A view for what needs it to be just as the client thinks, as a copy does."""
        if type(self.table.get(address & HANDLE_MASK)) is Opaque:
            raise NotImplementedError(_OPAQUE)
        return self.view(address, meta)

    def storages(self) -> set[int]:
        made = {handle for handle, entry in self.table.items() if isinstance(entry, tuple)}
        return made | self.reserved.keys()

    def nbytes(self, handle: int, freed: Mapping[int, Any] = MappingProxyType({})) -> int:
        if handle in self.reserved:
            return extent(self.reserved[handle][0])
        entry = self.table.get(handle) or freed.get(handle)
        return int(entry[1].untyped_storage().nbytes()) if type(entry) is tuple else -1

    def resize(self, handle: int, old: int, new: int) -> None:
        """`old` is the size that the client knew."""
        if handle in self.reserved:
            self.reserved[handle] = bytes_meta(new), self.reserved[handle][1]
            return
        base = self.values(handle, (self.entry(handle)[1].dtype, (0,), (1,), False, False))
        storage = base.untyped_storage()
        if old <= new <= storage.nbytes():
            return
        if storage.resizable() and (storage.nbytes() == old or handle in self.exposed):
            storage.resize_(new)
        else:  # Other results of its op may lie in the same memory.
            kept = bytes_meta(min(new, storage.nbytes()))
            base = torch.empty(new, dtype=torch.uint8, device=base.device)
            base[: kept[1][0]] = alias(storage, 0, kept)
            self.forget(handle)
        self.table[handle] = None, base  # Each use now makes a view, which checks its bounds.

    def adopt(self, handle: int, tensor: torch.Tensor) -> None:
        """Give a handle to the storage of a tensor that other code made and may still use."""
        if tensor.is_inference() or tensor.is_conj() or tensor.is_neg():
            base = alias(tensor.untyped_storage(), 0, (tensor.dtype, (0,), (1,), False, False))
        else:
            base = tensor.detach()
        self.table[handle] = None, base

    def expose(self, handle: int) -> None:
        if handle not in self.exposed:
            identity = internals.memory_of(self.table[handle][1])
            self.exposed[handle] = identity
            self._handles[identity] = handle

    def handle_of(self, storage: Any) -> int | None:
        return self._handles.get(internals.storage_identity(storage))

    def forget(self, handle: int) -> None:
        """The rare half of a free. The executor does the common half itself."""
        self.reserved.pop(handle, None)
        identity = self.exposed.pop(handle, None)
        if identity is not None and self._handles.get(identity) == handle:
            del self._handles[identity]

    def bytes_held(self, device: torch.device) -> int:
        sizes = {}
        for entry in self.table.values():
            if isinstance(entry, tuple) and entry[1] is not None and entry[1].device == device:
                storage = entry[1].untyped_storage()
                sizes[internals.storage_identity(storage)] = storage.nbytes()
        return sum(sizes.values())
