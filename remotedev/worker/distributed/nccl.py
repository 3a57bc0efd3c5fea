"""A member's NCCL communicators. Each starts at its first use, as it does natively."""

import datetime
from collections.abc import Callable
from typing import Any

import torch

from ...protocol import internals

_dist: Any = torch.distributed
Pair = tuple[int, int]  # A sender and a receiver.


class Nccl:
    def __init__(
        self, store: Any, rank: int, size: int, device: torch.device, timeout: datetime.timedelta
    ) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._device, self._timeout = device, timeout
        self._engines: dict[Pair | None, tuple[Any, Any]] = {}
        self._latest: dict[Pair | None, Any] = {}

    def mark(self) -> Any:
        """An event after the GPU's work so far."""
        return torch.cuda.current_stream(self._device).record_event()

    def launch(self, start: Callable[[Any], Any], after: Any, pair: Pair | None = None) -> Any:
        """Give `start` an engine. Its work follows `after`, and nothing that was queued since.

        Returns the event of its end. Keep its tensors until that has passed or been followed.
        Each direction of a pair has its own engine, so that no order of sends can deadlock.
        It may block for good if a peer dies, so call it on a thread that can be left behind.
        """
        torch.cuda.set_device(self._device)
        if pair not in self._engines:
            place = (pair.index(self._rank), 2) if pair else (self._rank, self._size)
            store = _dist.PrefixStore(f"nccl {pair}", self._store)
            engine = internals.nccl_group(store, *place, self._timeout)
            self._engines[pair] = engine, torch.cuda.Stream(self._device)
        engine, stream = self._engines[pair]
        stream.wait_event(after)
        with torch.cuda.stream(stream):
            start(engine).wait()  # It is the stream that waits.
        self._latest[pair] = done = stream.record_event()
        return done

    def follow(self, event: Any) -> None:
        """Have the GPU's later work wait for it."""
        torch.cuda.current_stream(self._device).wait_event(event)

    def is_busy(self) -> bool:
        return not all(event.query() for event in list(self._latest.values()))

    def shut_down(self) -> None:
        """It waits for unfinished work, which dropping an engine would abort."""
        for pair in sorted(self._engines, key=str):  # In one order on every rank.
            self._engines.pop(pair)[0].shutdown()
