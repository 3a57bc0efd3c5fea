"""Copies bytes that have arrived onto a device, without waiting for the work queued on it."""

from collections import deque

import torch

from ...protocol.tensors import from_bytes, memory_of
from ...wire.frames import Buffer

# Pinned memory is free again once the GPU has copied it. These bound what can be waiting.
_BYTES_PER_EVENT = 32 << 20
_MOST_EVENTS = 8


class _Staging:
    def __init__(self) -> None:
        self._events: deque[torch.cuda.Event] = deque()
        self._unmarked = 0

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
        destination.copy_(staged, non_blocking=True)
        self._unmarked += staged.nbytes
        if self._unmarked >= _BYTES_PER_EVENT:
            self._unmarked = 0
            self._events.append(torch.cuda.current_stream(destination.device).record_event())
            if len(self._events) > _MOST_EVENTS and not (oldest := self._events.popleft()).query():
                oldest.synchronize()


copy_from_host = _Staging().copy


def upload(destination: torch.Tensor, dtype: torch.dtype, data: Buffer) -> None:
    copy_from_host(destination, from_bytes(data, dtype, destination.shape))
