"""The worker's end of the link: batches in, replies out, and Ctrl-C from the client."""

import contextlib
import math
import os
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from ..protocol.exchange import Exchange
from ..protocol.frames import (
    BadFrame,
    Buffer,
    Frame,
    FrameReader,
    Kind,
    becomes_ready,
    from_json,
    to_json,
)
from .supervisor import Output

T = TypeVar("T")


class LinkEnded(BaseException):
    """The client is gone. Not an Exception, so that no op's handler takes it for its own."""


class Port:
    def __init__(self, source: int, output: Output, route: int, spin_seconds: float) -> None:
        self._spin_seconds = spin_seconds
        self.exchange = Exchange(route, self.send, self._read)
        self._source = source
        self._poller = select.poll()
        self._poller.register(source, select.POLLIN)
        self._output = output
        self._reader = FrameReader(greeted=True)
        self._reading = threading.Lock()
        self._batches: deque[Frame] = deque()
        self._running_ticket: int | None = None
        self._cancelled: deque[int] = deque(maxlen=64)
        self._senders: set[int] = set()
        self._main = threading.get_ident()
        signal.signal(signal.SIGINT, self._on_interrupt)
        threading.Thread(target=self._watch, daemon=True).start()

    def next_batch(self) -> Frame:
        while not self._batches:
            becomes_ready(self._poller, self._spin_seconds)
            self._read()
        return self._batches.popleft()

    def send(self, kind: int, meta: bytes, blob: Buffer = b"", route: int = 0) -> None:
        thread = threading.get_ident()
        if thread in self._senders:  # A finalizer printed inside a send, which holds the token.
            os.write(2, meta + b"\n")
            return
        self._senders.add(thread)
        try:
            self._output.send(kind, meta, blob, route)
        except OSError:
            raise LinkEnded from None
        finally:
            self._senders.remove(thread)

    def event(self, *fields: object) -> None:
        self.send(Kind.EVENT, to_json(fields))

    def reply(self, ticket: int, value: Any, blob: Buffer = b"") -> None:
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            meta = b"[%d,null,%r]" % (ticket, value)  # As from item(), in a fifth of the time.
        else:
            meta = to_json([ticket, None, value])
        self.send(Kind.REPLY, meta, blob)

    def reply_error(self, ticket: int, error: dict[str, Any]) -> None:
        self.send(Kind.REPLY, to_json([ticket, error, None]))

    def give_up(self, reason: str) -> LinkEnded:
        self.event("fatal", reason)
        return LinkEnded()

    def interruptibly(self, ticket: int, action: Callable[[], T]) -> T:
        """Run `action`, raising KeyboardInterrupt in it if the client stops waiting for it."""
        if ticket in self._cancelled:
            raise KeyboardInterrupt
        try:
            self._running_ticket = ticket
            return action()
        finally:
            self._running_ticket = None
            with self._reading:  # The watcher may be in its last read.
                pass

    def _read(self) -> None:
        try:
            count = os.readv(self._source, [self._reader.space()])
            frames = self._reader.advance(count)
        except BlockingIOError:
            select.select([self._source], [], [])
            return
        except OSError:
            raise LinkEnded from None
        except BadFrame as error:
            raise self.give_up(f"the link damaged what the client sent: {error}") from None
        if not count:
            raise LinkEnded
        for frame in frames:
            if frame.kind == Kind.BATCH:
                self._batches.append(frame)
            elif frame.kind == Kind.INTERRUPT:
                self._cancelled.append(from_json(frame.meta))
            else:
                self.exchange.accept(frame)

    def _watch(self) -> None:
        # Reading ahead only during a long call spares every other command a thread hand-off.
        supervisor = os.getppid()
        while os.getppid() == supervisor:
            time.sleep(0.1)
            if self._running_ticket is not None and self._reading.acquire(blocking=False):
                try:
                    with contextlib.suppress(LinkEnded):
                        while self._running_ticket and select.select([self._source], [], [], 0)[0]:
                            self._read()
                finally:
                    self._reading.release()
                if self._running_ticket in self._cancelled:
                    signal.pthread_kill(self._main, signal.SIGINT)
        os._exit(1)

    def _on_interrupt(self, *_: object) -> None:
        # Never inside a send, which would cut a frame short: the watcher signals again.
        if self._running_ticket in self._cancelled and self._main not in self._senders:
            self._running_ticket = None
            raise KeyboardInterrupt
