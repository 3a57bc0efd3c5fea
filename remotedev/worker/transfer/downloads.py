"""Downloads that spare the link bytes that the client has, or spare the GPU a stall."""

import hashlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from ...protocol.tensors import to_bytes
from ...protocol.values import describe_error
from ..port import Port

_MOST_PINNED_BYTES = 256 << 20


def download_if_changed(source: torch.Tensor, key: str) -> bytearray | bool:
    """False if its bytes have this hash."""
    data = to_bytes(source)
    return hashlib.sha256(data).hexdigest() != key and data


class Copying(NamedTuple):
    """A copy to the host that the GPU has yet to make."""

    staged: torch.Tensor
    done: torch.cuda.Event


def download_later(source: torch.Tensor) -> bytearray | Copying:
    if not source.is_cuda:
        return to_bytes(source)
    staged = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
    staged.copy_(source.detach(), non_blocking=True)
    done = torch.cuda.Event(blocking=True)
    done.record(torch.cuda.current_stream(source.device))
    return Copying(staged, done)


class LateReplies:
    """A thread waits for each copy and replies, while the executor goes on feeding the GPU."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self._thread = ThreadPoolExecutor(1, "remotedev-replies")
        self._due: deque[tuple[Future[None], int]] = deque()
        self._pinned_bytes = 0

    def add(self, ticket: int, copying: Copying) -> None:
        nbytes = copying.staged.nbytes
        self._due.append((self._thread.submit(self._reply, ticket, copying), nbytes))
        self._pinned_bytes += nbytes
        while self._due and (self._due[0][0].done() or self._pinned_bytes > _MOST_PINNED_BYTES):
            self._finish_oldest()

    def finish(self) -> None:
        while self._due:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        future, nbytes = self._due.popleft()
        self._pinned_bytes -= nbytes
        future.result()

    def _reply(self, ticket: int, copying: Copying) -> None:
        try:
            copying.done.synchronize()
            data = to_bytes(copying.staged)
        except Exception as error:
            return self._port.reply_error(ticket, describe_error(error))
        self._port.reply(ticket, None, data)
