"""Copies between workers: tensors cross as pieces, outside the ordered command streams.

A sender runs ahead of its receiver by a bounded number of bytes. The client queues both halves
of every copy in one global order, so the earliest unfinished copy can always finish.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ..wire.frames import Buffer
from ..wire.messages import Credit, Notice, PeerLost, Piece, Refusal
from .tensors import CHUNK_BYTES, chunks, from_bytes, to_bytes

_AHEAD_BYTES = 32 << 20
_PIECE_OVERHEAD = 4096  # Bounds the count of tiny pieces too.


class CopyFailed(Exception):
    """The source had no good value, or the other worker is gone."""

    def __init__(self, error: Any) -> None:
        super().__init__(error["message"])
        self.error = error


class Exchange:
    """One end of all copies. `wait` must block until it has passed some notices to `accept`."""

    def __init__(
        self,
        route: int,
        send: Callable[[Notice, Buffer, int], None],
        wait: Callable[[], None],
    ) -> None:
        self._route = route
        self._send = send
        self._wait = wait
        self._pieces: dict[tuple[int, int], Buffer] = {}
        self._refused: dict[int, dict[str, Any]] = {}
        self._lost: dict[int, dict[str, Any]] = {}
        self._sent: Counter[int] = Counter()
        self._credited: Counter[int] = Counter()

    def accept(self, notice: Notice, blob: Buffer) -> None:
        match notice:
            case Piece(copy, number):
                self._pieces[copy, number] = blob
            case Refusal(copy, error):
                self._refused[copy] = error
            case Credit(route, nbytes):
                self._credited[route] += nbytes
            case PeerLost(route, error):
                self._lost[route] = error

    def send(self, copy: int, peer: int, tensor: torch.Tensor) -> None:
        for number, chunk in enumerate(chunks(tensor, CHUNK_BYTES // tensor.itemsize)):
            self.wait_for_credits(peer, _AHEAD_BYTES)
            if peer in self._lost:
                return
            data = to_bytes(chunk)
            self._sent[peer] += len(data) + _PIECE_OVERHEAD
            self._send(Piece(copy, number), data, peer)

    def wait_for_credits(self, peer: int, ahead: int = 0) -> None:
        while self._sent[peer] - self._credited[peer] > ahead and peer not in self._lost:
            self._wait()

    def refuse(self, copy: int, peer: int, error: Any) -> None:
        self._send(Refusal(copy, error), b"", peer)

    def receive(
        self, copy: int, peer: int, like: torch.Tensor, write: Callable[[int, torch.Tensor], object]
    ) -> None:
        """Pass each piece of a tensor shaped like `like` to `write`, which must not raise."""
        for number, chunk in enumerate(chunks(like, CHUNK_BYTES // like.itemsize)):
            while (copy, number) not in self._pieces:
                if error := self._refused.pop(copy, None) or self._lost.get(peer):
                    raise CopyFailed(error)
                self._wait()
            data = self._pieces.pop((copy, number))
            write(number, from_bytes(data, like.dtype, chunk.shape))
            self._send(Credit(self._route, len(data) + _PIECE_OVERHEAD), b"", peer)
