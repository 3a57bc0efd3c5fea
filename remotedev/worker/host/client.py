"""One client, as its daemon sees it: a stream of bytes that outlives each connection."""

import contextlib
import os
import threading
import time
from collections import deque
from typing import Any

from ... import pipes
from ...wire.frames import GREETING, BadFrame, Buffer, unwritten
from ...wire.sequencing import GOODBYE, Strainer, Stream

_READ_BYTES = 1 << 19
_MOST_UNCONFIRMED = 16 << 20
_MOST_ERROR_BYTES = 1 << 20


def read(descriptor: int) -> bytes | None:
    """Empty at the end of the stream, and None if nothing is there yet."""
    try:
        return os.read(descriptor, _READ_BYTES)
    except BlockingIOError:
        return None
    except OSError:
        return b""


class Client:
    def __init__(self, options: dict[str, Any], to_worker: int, start_mark: bytes) -> None:
        """What the worker writes up to `start_mark` was meant for an earlier client."""
        self.options = options["daemon"]
        self.stream = Stream()
        self.has_left = False
        self._beat_seconds, self._beat_at = options["beat_seconds"], 0.0
        self._to_worker, self._start_mark, self._skipped = to_worker, start_mark, b""
        self._inbound: deque[Buffer] = deque()  # The client's window bounds it.
        self._errors = b""
        self._connection: list[int] = []  # Its input, output and errors, and who handed them over.
        self._broken: set[int] = set()  # Descriptors that are no longer worth a look.
        self._lost_at = time.monotonic()  # While it is connected, this lies ahead.
        os.set_blocking(to_worker, False)
        pipes.widen(to_worker)

    @property
    def is_connected(self) -> bool:
        return time.monotonic() < self._lost_at

    @property
    def is_gone(self) -> bool:
        return self.has_left or time.monotonic() >= self._lost_at + self.options["seconds"]

    @property
    def has_room(self) -> bool:
        return self.stream.unconfirmed_bytes < _MOST_UNCONFIRMED

    def attach(self, connection: list[int]) -> None:
        self._detach()
        self._connection, self._tail = connection, b""
        self._beats = Strainer(self.options["beat"].encode())
        self._lost_at = time.monotonic() + self.options["silence"]
        for descriptor in connection[:3]:
            os.set_blocking(descriptor, False)
            pipes.widen(descriptor)
        self.stream.restart()
        self._write(connection[1], [GREETING])

    def _detach(self) -> None:
        self._broken -= set(self._connection)
        while self._connection:
            os.close(self._connection.pop())
        self._lost_at = min(self._lost_at, time.monotonic())

    def release_worker(self) -> None:
        """The worker still gets all that has arrived, and then the end of its stream."""

        def finish(descriptor: int, rest: bytes) -> None:
            os.set_blocking(descriptor, True)
            with contextlib.suppress(OSError), open(descriptor, "wb") as pipe:
                pipe.write(rest)

        if self._to_worker >= 0:
            rest = self._to_worker, b"".join(self._inbound)
            threading.Thread(target=finish, args=rest, daemon=True).start()
            self._to_worker = -1
            self._broken.add(-1)

    def close(self) -> None:
        self.release_worker()
        self._detach()

    def send(self, data: bytes) -> None:
        if self._start_mark:
            seen = self._skipped + data
            _, found, data = seen.partition(self._start_mark)
            self._skipped = seen[-len(self._start_mark) :]
            self._start_mark = b"" if found else self._start_mark
        if data:
            self.stream.send(data)

    def show(self, errors: bytes) -> None:
        self._errors = (self._errors + errors)[-_MOST_ERROR_BYTES:]
        if self._errors and self._connection:
            self._errors = self._errors[self._write(self._connection[2], [self._errors]) :]

    def _write(self, descriptor: int, buffers: list[Buffer]) -> int:
        try:
            return os.writev(descriptor, buffers)
        except BlockingIOError:
            return 0
        except OSError:  # A dead client's goodbye may still be on its way.
            self._broken.add(descriptor)
            return 0

    def pump(self) -> tuple[list[int], list[int]]:
        """Writes what it can. Returns the descriptors to watch, for reading and for writing."""
        stream, connection = self.stream, self._connection
        if time.monotonic() > self._beat_at:  # Even for a frozen worker: it is not the link.
            self._beat_at = time.monotonic() + self._beat_seconds
            stream.beat()
        self.show(b"")
        while connection and stream.outgoing():
            if not (count := self._write(connection[1], stream.outgoing())):
                break
            stream.wrote(count)
        while self._inbound and (count := self._write(self._to_worker, [self._inbound[0]])):
            self._inbound.extendleft(unwritten([self._inbound.popleft()], count))
        writers = connection[1:2] * bool(stream.outgoing()) + connection[2:3] * bool(self._errors)
        writers += [self._to_worker] * bool(self._inbound)
        return connection[:1], [each for each in writers if each not in self._broken]

    def listen(self, ready: list[int]) -> None:
        if not (self._connection and self._connection[0] in ready):
            return
        if (data := read(self._connection[0])) == b"":
            self.has_left = self._tail.endswith(GOODBYE)
            if not self.has_left:
                self._detach()
        elif data:
            self._lost_at = time.monotonic() + self.options["silence"]
            data = self._beats.strain(data)
            self._tail = (self._tail + data[-len(GOODBYE) :])[-len(GOODBYE) :]
            try:
                self._inbound += self.stream.feed(memoryview(data))
            except BadFrame:  # The goodbye is no segment, and nothing else should be here.
                self.has_left = True
