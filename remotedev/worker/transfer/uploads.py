"""Copies bytes that have arrived onto a device, without waiting for the work queued on it."""

import contextlib
import ctypes
from collections import deque
from typing import Any

import torch

from ...protocol.tensors import CHUNK_BYTES, from_bytes, memory_of
from ...wire.frames import Buffer

# Pinned memory is free again once the GPU has copied it. These bound what can be waiting.
_BYTES_PER_EVENT = 32 << 20
_MOST_EVENTS = 8
_MOST_SPARES = 8
_SMALLEST_STAGED = CHUNK_BYTES // 8


class _PinnedChunk(ctypes.c_char * CHUNK_BYTES):  # type: ignore[misc]
    """A buffer whose views keep its tensor alive."""

    tensor: torch.Tensor


class _Staging:
    def __init__(self) -> None:
        self._events: deque[torch.cuda.Event] = deque()
        self._unmarked = 0
        # Pinned ahead, since the thread that reads must not call CUDA: a capture may be on.
        self._spares: deque[_PinnedChunk] = deque()

    def allocate(self, nbytes: int) -> Any:
        """Memory for a blob that is about to be read from the link."""
        if _SMALLEST_STAGED <= nbytes <= CHUNK_BYTES:
            with contextlib.suppress(IndexError):
                return memoryview(self._spares.pop()).cast("B")[:nbytes]
        return bytearray(nbytes)

    def upload(self, destination: torch.Tensor, dtype: torch.dtype, data: Buffer) -> None:
        chunk = data.obj if isinstance(data, memoryview) else None
        if isinstance(chunk, _PinnedChunk) and destination.is_cuda and destination.dtype is dtype:
            # Through its own tensor, by which torch keeps the memory until the GPU has read it.
            staged = chunk.tensor[: len(data)].view(dtype).view(destination.shape)
            self._start_copy(destination, staged, CHUNK_BYTES)
        else:
            self.copy(destination, from_bytes(data, dtype, destination.shape))
        if destination.is_cuda and len(data) >= _SMALLEST_STAGED:
            while len(self._spares) < _MOST_SPARES:
                tensor = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
                spare = _PinnedChunk.from_address(tensor.data_ptr())
                spare.tensor = tensor
                self._spares.append(spare)

    def copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        if not destination.is_cuda:
            destination.copy_(source)
            return
        # From ordinary memory, a copy would wait for the GPU to finish all that it has.
        staged = torch.empty(source.shape, dtype=destination.dtype, device="cpu", pin_memory=True)
        into, data = memory_of(staged), memory_of(source)
        if into and data and staged.dtype is source.dtype:
            into[:] = data
        else:
            staged.copy_(source)
        self._start_copy(destination, staged, staged.nbytes)

    def _start_copy(self, destination: torch.Tensor, staged: torch.Tensor, pinned: int) -> None:
        destination.copy_(staged, non_blocking=True)
        self._unmarked += pinned
        if self._unmarked >= _BYTES_PER_EVENT:
            self._unmarked = 0
            self._events.append(torch.cuda.current_stream(destination.device).record_event())
            if len(self._events) > _MOST_EVENTS and not (oldest := self._events.popleft()).query():
                oldest.synchronize()


staging = _Staging()
copy_from_host, upload = staging.copy, staging.upload
