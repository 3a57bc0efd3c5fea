"""The worker's end of the link: batches in, replies out, and Ctrl-C from the client."""

import contextlib
import math
import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ..doorbell import Doorbell
from ..protocol.exchange import Exchange
from ..wire.frames import BadFrame, Buffer, Frame, FrameReader, Kind, decompressed, encode, to_json
from ..wire.messages import (
    ErrorReport,
    Event,
    Fatal,
    Interrupt,
    Missing,
    Notice,
    Reply,
    Supply,
    parse,
)

T = TypeVar("T")
_BATCH, _REPLY = int(Kind.BATCH), int(Kind.REPLY)
_TICK_SECONDS = 0.01
_TICKS_BEFORE_REST = 20


class LinkEnded(BaseException):
    """The client is gone. Not an Exception, so that no op's handler takes it for its own."""


class Source(Protocol):
    def wait_readable(self, timeout: float | None) -> bool: ...

    def read_into(self, buffer: memoryview) -> int:
        """Raises EOFError at the end of the stream."""


class Port:
    def __init__(
        self,
        source: Source,
        write: Callable[[list[Buffer]], object],
        route: int,
        allocate: Callable[[int], Any] = bytearray,
    ) -> None:
        self.exchange = Exchange(route, self._notify, self._await_news)
        self.handlers: dict[type[Notice], Callable[[Any], None]] = {}  # They must not wait.
        self.has_given_up = False
        self._source = source
        self._write = write
        self._reader = FrameReader(greeted=True, allocate=allocate)
        self._reading = threading.Lock()
        self._batches: deque[Frame] = deque()
        self._running_ticket: int | None = None
        self._cancelled: deque[int] = deque(maxlen=64)
        self._senders: set[int] = set()
        self._supplies: deque[Buffer] = deque()
        self._has_news = False  # Whether a notice has come since the last wait for one.
        self._idle_turns = 0  # Odd while the main thread waits for a batch.
        self._is_resting = False
        self._wake = Doorbell()
        self._main = threading.get_ident()
        self._writing = threading.Lock()
        self._has_ended = self._is_closed = False  # By the client, and by us.

    def watch_for_interrupts(self) -> None:
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})  # A launcher may pass that on.
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        """After this it neither reads nor writes, so the next client gets nothing of this one's."""
        with self._writing, self._reading:
            self._is_closed = True
        self._wake.ring()

    def is_sending(self) -> bool:
        return threading.get_ident() in self._senders

    def next_batch(self) -> Frame:
        if not self._batches:
            with self._reading:
                self._idle_turns += 1
                while not self._batches:
                    self._read()
                self._idle_turns += 1
        if self._is_resting:
            self._is_resting = False
            self._wake.ring()
        return self._batches.popleft()

    def _await_news(self) -> None:
        with self._reading:
            if not self._has_news:
                self._read()
            self._has_news = False

    def ask_for_entry(self, key: str) -> Buffer:
        self.announce(Missing(key))
        while not self._supplies:
            self._await_news()
        return self._supplies.popleft()

    def _send(self, kind: int, meta: bytes, blob: Buffer = b"", route: int = 0) -> None:
        thread = threading.get_ident()
        if thread in self._senders:  # A finalizer printed inside a send, which holds the token.
            os.write(2, meta + b"\n")
            return
        self._senders.add(thread)
        try:
            with self._writing:
                if self._is_closed:
                    raise LinkEnded
                self._write(encode(kind, meta, blob, route))
        except OSError:
            raise LinkEnded from None
        finally:
            self._senders.remove(thread)

    def announce(self, event: Event) -> None:
        self._send(Kind.EVENT, event.as_json())

    def _notify(self, notice: Notice, blob: Buffer, route: int) -> None:
        self._send(Kind.NOTICE, notice.as_json(), blob, route)

    def reply(self, ticket: int, value: Any, blob: Buffer = b"") -> None:
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            meta = b"[%d,null,%r]" % (ticket, value)  # As from item(), in a fifth of the time.
        else:
            meta = to_json(Reply(ticket, None, value))
        self._send(_REPLY, meta, blob)

    def reply_error(self, ticket: int, error: ErrorReport) -> None:
        if self._has_ended and error["classes"][0][1] == "KeyboardInterrupt":
            return  # It is our own, from `remotedev stop`. The client is about to learn of that.
        self._send(Kind.REPLY, to_json(Reply(ticket, error, None)))

    def give_up(self, reason: str) -> LinkEnded:
        self.has_given_up = True
        self.announce(Fatal(reason))
        return LinkEnded()

    def interruptibly(self, ticket: int, action: Callable[[], T]) -> T:
        """Run `action`, raising KeyboardInterrupt in it if the client stops waiting for it."""
        if self._is_abandoned(ticket):
            raise KeyboardInterrupt
        try:
            self._running_ticket = ticket
            return action()
        finally:
            self._running_ticket = None

    def _is_abandoned(self, ticket: int | None) -> bool:
        return ticket is not None and (self._has_ended or ticket in self._cancelled)

    def _read(self) -> None:
        try:
            # In the middle of an upload, a spin would take the core from what carries it.
            if not (self._reader.mid_frame and self._source.wait_readable(1)):
                self._source.wait_readable(None)
            for frame in self._reader.advance(self._source.read_into(self._reader.space())):
                if frame.kind == _BATCH:
                    self._batches.append(frame)
                elif frame.kind == Kind.COMPRESSED:
                    self._batches.append(decompressed(frame))
                else:
                    self._on_notice(parse(Notice, frame.meta), frame.blob)
        except (EOFError, OSError):
            self._has_ended = True
            raise LinkEnded from None
        except BadFrame as error:
            raise self.give_up(f"the link damaged what the client sent: {error}") from None

    def _on_notice(self, notice: Notice, blob: Buffer) -> None:
        if isinstance(notice, Interrupt):
            self._cancelled.append(notice.ticket)
        elif isinstance(notice, Supply):
            self._supplies.append(blob)
        elif handler := self.handlers.get(type(notice)):
            handler(notice)
        else:
            self.exchange.accept(notice, blob)
        self._has_news = True

    def _watch(self) -> None:
        # Reading ahead only during long work spares every other command a thread hand-off.
        supervisor, idle_ticks = os.getppid(), 0
        while not self._is_closed:
            turns = self._idle_turns
            self._is_resting = idle_ticks > _TICKS_BEFORE_REST
            self._wake.wait(10 * _TICK_SECONDS if self._is_resting else _TICK_SECONDS)
            idle_ticks = idle_ticks + 1 if turns == self._idle_turns and turns % 2 else 0
            if turns == self._idle_turns and not idle_ticks:
                with contextlib.suppress(LinkEnded):
                    self._read_ahead()
                if self._is_abandoned(self._running_ticket):
                    signal.pthread_kill(self._main, signal.SIGINT)
            if os.getppid() != supervisor:
                os._exit(1)

    def _read_ahead(self) -> None:
        """The client's window bounds how much there can be."""
        patience = 0.0
        while self._source.wait_readable(patience) and self._reading.acquire(blocking=False):
            try:
                if self._is_closed:
                    return
                if self._source.wait_readable(0):
                    self._read()
                # The rest of an upload is about to follow.
                is_bulk = self._reader.mid_frame or any(f.blob for f in list(self._batches)[-1:])
                patience = _TICK_SECONDS if is_bulk else 0.0
            finally:
                self._reading.release()

    def _on_interrupt(self, *_: object) -> None:
        # Never inside a send, which would cut a frame short: the watcher signals again.
        if self._is_abandoned(self._running_ticket) and self._main not in self._senders:
            self._running_ticket = None
            raise KeyboardInterrupt
