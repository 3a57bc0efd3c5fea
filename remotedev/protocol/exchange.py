"""Copies between workers: tensors cross as pieces, outside the ordered command streams.

A sender runs ahead of its receiver by a bounded number of bytes. The client queues both halves
of every copy in one global order, so the earliest unfinished copy can always finish.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .frames import Buffer, Frame, Kind, from_json, to_json
from .tensors import CHUNK_BYTES, chunks, from_bytes, to_bytes

_AHEAD_BYTES = 32 << 20
_PIECE_OVERHEAD = 4096  # Bounds the count of tiny pieces too.


class CopyFailed(Exception):
    """The source had no good value, or the other worker is gone."""

    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(error["message"])
        self.error = error


class Exchange:
    """One end of all copies. `wait` must block until it has passed some frames to `accept`."""

    def __init__(
        self,
        route: int,
        send: Callable[[int, bytes, Buffer, int], None],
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

    def accept(self, frame: Frame) -> None:
        meta = from_json(frame.meta)
        if frame.kind == Kind.CREDIT:
            self._credited[meta[0]] += meta[1]
        elif frame.kind == Kind.PEER_LOST:
            self._lost[meta[0]] = meta[1]
        elif meta[2] is None:
            self._pieces[meta[0], meta[1]] = frame.blob
        else:
            self._refused[meta[0]] = meta[2]

    def send(self, copy: int, peer: int, tensor: torch.Tensor) -> None:
        for number, chunk in enumerate(chunks(tensor, CHUNK_BYTES // tensor.itemsize)):
            self.wait_for_credits(peer, _AHEAD_BYTES)
            if peer in self._lost:
                return
            data = to_bytes(chunk)
            self._sent[peer] += len(data) + _PIECE_OVERHEAD
            self._send(Kind.PIECE, to_json([copy, number, None]), data, peer)

    def wait_for_credits(self, peer: int, ahead: int = 0) -> None:
        while self._sent[peer] - self._credited[peer] > ahead and peer not in self._lost:
            self._wait()

    def refuse(self, copy: int, peer: int, error: dict[str, Any]) -> None:
        self._send(Kind.PIECE, to_json([copy, 0, error]), b"", peer)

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
            self._send(Kind.CREDIT, to_json([self._route, len(data) + _PIECE_OVERHEAD]), b"", peer)
