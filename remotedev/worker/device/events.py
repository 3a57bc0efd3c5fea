"""Moments in the worker's work, for events and for the profiler."""

import itertools
import time
from typing import Any

import torch

from ...wire.messages import ProfilerMark, QueryEvent, ReadMarks, RecordEvent
from ..store import Store


def _device_event(device: torch.device) -> Any:
    """None where the work is done by the time its op returns."""
    if device.type == "cpu":
        return None
    event = torch.Event(device, enable_timing=True)
    event.record(torch.accelerator.current_stream(device))
    return event


class Events:
    def __init__(self, store: Store) -> None:
        self.idle_seconds = 0.0  # Spent waiting for the client.
        self._table = store.table
        self._marks: list[tuple[float, list[Any]]] = []

    def record_event(self, request: RecordEvent) -> float:
        self._table[request.ticket] = _device_event(torch.device(request.device))
        return time.perf_counter()

    def query_event(self, request: QueryEvent) -> Any:
        others = [self._table[request.other]] if request.other else []
        return getattr(self._table[request.event], request.question)(*others)

    def mark(self, command: ProfilerMark) -> None:
        events = [_device_event(torch.device(name)) for name in command.devices if name != "cpu"]
        self._marks.append((time.perf_counter() - self.idle_seconds, events))

    def read_marks(self, _: ReadMarks) -> list[float]:
        marks, self._marks = self._marks, []
        seconds = [0.0]
        for (start, earlier), (end, later) in itertools.pairwise(marks):
            for event in later:
                event.synchronize()
            spans = [a.elapsed_time(b) / 1000 for a, b in zip(earlier, later, strict=False)]
            seconds.append(seconds[-1] + max(spans, default=end - start))
        return seconds
