"""Frames over a link, for any number of threads. Nothing here blocks."""

import threading
import time
from collections import deque
from collections.abc import Callable

from ..errors import RemoteError
from ..links.base import Link
from ..wire.frames import Buffer, Frame, FrameReader, unwritten
from .interrupts import uninterrupted


class Exclusive:
    """A section for one thread at a time, which signal handlers wait for."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.occupied = False

    def run(self, action: Callable[..., None], *arguments: object) -> None:
        uninterrupted(self._run, action, arguments)

    def _run(self, action: Callable[..., None], arguments: tuple[object, ...]) -> None:
        with self.lock:
            if self.occupied:  # A plain lock would hang here.
                raise RemoteError(
                    "a signal handler or finalizer used a remote device in the middle of another "
                    "use. Set a flag in it, and do the work in your main loop."
                )
            self.occupied = True
            try:
                action(*arguments)
            finally:
                self.occupied = False


class Channel:
    def __init__(self, link: Link, on_frame: Callable[[Frame], None]) -> None:
        self.link = link
        self.reader = FrameReader(greeted=False)
        self.outbox: deque[list[Buffer]] = deque()
        self.writing = Exclusive()
        self.reading = Exclusive()
        self.messages = self.bytes_sent = self.bytes_received = 0
        self.last_heard = time.monotonic()
        self._on_frame = on_frame

    def write(self) -> None:
        """Write what the link will take of the outbox. Call it inside `writing`."""
        outbox = self.outbox
        try:
            while outbox:
                written = self.link.write(outbox[0])
                self.bytes_sent += written
                if rest := unwritten(outbox[0], written):
                    outbox[0] = rest
                    if written and self.link.daemon:  # It takes a segment at a time.
                        continue
                    return
                outbox.popleft()
                self.messages += 1
        except OSError:
            outbox.clear()  # The reading side finds out why.

    def read(self) -> None:
        """Handle what has arrived. Call it inside `reading`."""
        count = self.link.read_into(self.reader.space())
        if count:
            self.bytes_received += count
            self.last_heard = time.monotonic()
            for frame in self.reader.advance(count):
                self._on_frame(frame)
