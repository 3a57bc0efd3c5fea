"""Compresses what the client sends, where the link is slow enough for that to save time."""

import os
import time
import zlib
from collections.abc import Callable

from ..wire.frames import Buffer

_FAST = 25e6  # Bytes a second, which zlib could hardly keep up with.
_SMALLEST, _SAMPLE = 1 << 10, 1 << 13
_BUFFERED = 6 << 20  # What pipes and ssh may take without having sent it.


class Compressor:
    def __init__(self) -> None:
        self.rate = float("inf")
        self.is_fast = True
        self.round_trip = 0.0
        self._burst_start = self._burst_end = 0.0
        self._burst_bytes = 0

    def measure(self, echo: Callable[[bytes], object]) -> None:
        def seconds(size: int) -> float:
            data, start = os.urandom(size), time.perf_counter()
            echo(data)
            return time.perf_counter() - start

        round_trip, rate = min(seconds(0), seconds(0)), 0.0
        for size in 1 << 16, 1 << 19, 1 << 19:  # A busy core or a new connection only slows one.
            extra = max(seconds(size) - round_trip, 1e-6)
            rate = max(rate, size / extra)
            if rate > _FAST or extra > 0.2:
                break
        self.rate, self.is_fast, self.round_trip = rate, rate > _FAST, round_trip

    def compressed(self, data: Buffer) -> bytes | None:
        if len(data) < _SMALLEST:
            return None
        first = max(0, len(data) - _SAMPLE) // 2
        sample, start = memoryview(data)[first : first + _SAMPLE], time.thread_time()
        small = zlib.compress(sample, 1)
        if (len(sample) - len(small)) / self.rate < time.thread_time() - start:
            return None
        return small if len(sample) == len(data) else zlib.compress(data, 1)

    def note_sent(self, nbytes: int) -> None:
        """A long transfer shows that the link is faster than its short test made it seem."""
        now = time.monotonic()
        if now - self._burst_end > 0.5:
            self._burst_start, self._burst_bytes = now, 0
        if self._burst_bytes > _BUFFERED:
            self.rate = max(self.rate, (self._burst_bytes - _BUFFERED) / (now - self._burst_start))
            self.is_fast = self.rate > _FAST
        self._burst_bytes += nbytes
        self._burst_end = now
