"""Makes remote tensors: true sizes and strides over an address that is never dereferenced.

A DLPack capsule makes the tensor and its storage in one call into torch, on any device index.
"""

import ctypes
import functools
import struct
from typing import Any

import torch

from ..errors import RemoteError
from ..protocol.internals import aten
from ..protocol.tensors import (
    HANDLE_MASK,
    HANDLE_STEP,
    Layout,
    dense_parts,
    extent,
    is_wrapper,
    set_lazy_bits,
)
from ..session.leases import Lease, live, next_handle
from ..session.session import Session
from . import internals
from .internals import from_dlpack
from .targets import Target

_EXTENSION_DEVICE = 12
_CAPSULE_NAME = b"dltensor"
_HEADER_BYTES = 64  # A DLManagedTensor. Its last three fields, the deleter among them, stay zero.
_DESCRIPTION = struct.Struct("iii4sPP")  # device type and index, rank, dtype, shape, strides
_fill_header = struct.Struct(f"Q{_DESCRIPTION.size}s").pack_into

_python = ctypes.PyDLL(None)
_new_capsule, _calloc = _python.PyCapsule_New, _python.PyMem_RawCalloc
_new_capsule.restype = ctypes.py_object
_calloc.restype, _calloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t] * 2
_idle_headers: list[tuple[Any, Any]] = []


def _new_header() -> tuple[Any, Any]:
    # Never freed: torch reads the deleter when a tensor dies, even during interpreter exit.
    header = (ctypes.c_char * _HEADER_BYTES).from_address(_calloc(1, _HEADER_BYTES))
    return memoryview(header), ctypes.byref(header)


@functools.cache
def _dlpack_dtype(dtype: torch.dtype) -> bytes:
    pointer_in = _python.PyCapsule_GetPointer
    pointer_in.restype, pointer_in.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    try:
        with internals.plain_dispatch():
            capsule = internals.to_dlpack(torch.empty(0, dtype=dtype, device="cpu"))
    except (RuntimeError, BufferError):
        raise NotImplementedError(
            f"remote devices do not support {dtype}. View the tensor as torch.uint8 to move it."
        ) from None
    return ctypes.string_at(pointer_in(capsule, _CAPSULE_NAME) + 20, 4)


class Blueprint:
    """Makes tensors of one layout on one device, each with a storage of its own."""

    __slots__ = ("_description", "_numbers", "layout", "opaque", "target")

    def __init__(self, target: Target, layout: Layout, opaque: bool = False) -> None:
        dtype, shape, strides = layout[:3]
        if extent(layout) >= HANDLE_STEP:
            raise torch.OutOfMemoryError(
                f"{target} is out of memory: tried to allocate {extent(layout):,} bytes, "
                "and a remote tensor must be under 1 TiB"
            )
        self.target, self.layout, self.opaque = target, layout, opaque
        self._numbers = struct.pack(f"{2 * len(shape)}q", *shape, *strides)
        start = ctypes.cast(self._numbers, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
        self._description = _DESCRIPTION.pack(
            _EXTENSION_DEVICE,
            target.index,
            len(shape),
            _dlpack_dtype(dtype),
            start,
            start + 8 * len(shape),
        )

    def at(self, address: int) -> torch.Tensor:
        """A tensor at this address, whose storage frees nothing when it dies."""
        try:
            header = _idle_headers.pop()
        except IndexError:
            header = _new_header()
        _fill_header(header[0], 0, address, self._description)
        tensor: torch.Tensor = from_dlpack(_new_capsule(header[1], _CAPSULE_NAME, None))
        _idle_headers.append(header)
        return tensor

    def make(self, handles: list[Any]) -> torch.Tensor:
        """A tensor with a new handle, which is appended to `handles`."""
        handle, target = next_handle(), self.target
        tensor = self.at(handle)
        entry = Lease(tensor.untyped_storage(), target.release)
        entry.handle, entry.owner = handle, target
        live[handle] = entry
        handles.append(handle)
        return tensor


blueprint_for = functools.lru_cache(maxsize=1024)(Blueprint)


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


def new_storage(target: Target, nbytes: int, handles: list[int]) -> Any:
    layout = torch.uint8, (nbytes,), (1,), False, False
    return blueprint_for(target, layout).make(handles).untyped_storage()


def with_size(storage: Any, nbytes: int) -> Any:
    """A storage for the same memory that is at least this long. Torch cannot grow ours in place."""
    if storage.nbytes() >= nbytes:
        return storage
    grown = internals.storage_at(storage.data_ptr(), storage.device, nbytes)
    grown.origin = getattr(storage, "origin", storage)  # The one whose death frees the handle.
    return grown


def point_at(tensor: torch.Tensor, storage: Any, offset: int, layout: Layout) -> torch.Tensor:
    """Change a tensor's storage and shape, and tell nobody."""
    op = aten.set_.source_Storage_storage_offset
    internals.call_kernel(op, internals.Key.CPU, tensor, storage, offset, *layout[1:3])
    return tensor


def tensor_over(target: Target, storage: Any, offset: int, layout: Layout) -> torch.Tensor:
    """A tensor that shares `storage` without being a view in autograd's eyes."""
    blank = blueprint_for(target, (layout[0], (), (), False, False)).at(storage.data_ptr())
    return set_lazy_bits(point_at(blank, storage, offset, layout), *layout[3:])
