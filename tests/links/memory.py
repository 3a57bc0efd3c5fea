"""A link within one process, whose faults can be placed at any byte."""

import threading
from collections.abc import Callable
from typing import Literal, NamedTuple

from remotedev.links.base import Link
from remotedev.wire.frames import Buffer

Fault = Literal["cut", "stall", "flip", "drop"]


class _Planned(NamedTuple):
    fault: Fault
    position: int


class Wire:
    """One direction. A read gives at most `read_size` bytes."""

    def __init__(self, read_size: int = 1 << 20) -> None:
        self.written = 0
        self._read_size = read_size
        self._data = bytearray()
        self._changed = threading.Condition()
        self._planned: _Planned | None = None
        self._closed = self._stalled = False

    def inject(self, fault: Fault, after: int) -> None:
        """Let `after` more bytes through, then end, go silent, or change or lose the next."""
        self._planned = _Planned(fault, self.written + after)

    def write(self, buffers: list[Buffer]) -> int:
        data = bytearray().join(buffers)
        count = len(data)
        with self._changed:
            if self._closed:
                raise BrokenPipeError
            if self._stalled:
                data.clear()
            elif self._planned and self._planned.position < self.written + count:
                self._damage(data, self._planned.fault, self._planned.position - self.written)
                self._planned = None
            self.written += count
            self._data += data
            self._changed.notify_all()
        return count

    def _damage(self, data: bytearray, fault: Fault, at: int) -> None:
        if fault == "flip":
            data[at] ^= 1
        elif fault == "drop":
            del data[at]
        else:
            del data[at:]
            self._closed, self._stalled = fault == "cut", fault == "stall"

    def wait_readable(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._data) or self._closed, timeout)

    def read_into(self, buffer: memoryview) -> int:
        with self._changed:
            if self._closed and not self._data:
                raise EOFError
            count = min(len(buffer), len(self._data), self._read_size)
            buffer[:count] = self._data[:count]
            del self._data[:count]
            return count

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


class MemoryLink(Link):
    description = "in memory"

    def __init__(self, serve: Callable[[Wire, Wire], None], up: Wire, down: Wire) -> None:
        """`serve(up, down)` is the far end, and runs on a thread."""
        self._serve, self._up, self._down = serve, up, down
        self._thread = threading.Thread(target=self._run_far_end, daemon=True)

    def _run_far_end(self) -> None:
        try:
            self._serve(self._up, self._down)
        finally:
            self._down.close()

    def start(self, on_output: Callable[[bytes], None]) -> None:
        self._thread.start()

    def write(self, buffers: list[Buffer]) -> int:
        return self._up.write(buffers)

    def wait_readable(self, timeout: float, spin: float = 0) -> bool:
        return self._down.wait_readable(timeout)

    def read_into(self, buffer: memoryview) -> int:
        return self._down.read_into(buffer)

    def close(self, patience: float) -> None:
        self._up.close()
        self._thread.join(patience)
