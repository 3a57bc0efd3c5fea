"""A live link to a worker: the handshake, incoming frames, heartbeats, and how it ends."""

import contextlib
import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from ..errors import WorkerLost
from ..links.base import Link
from ..links.doorbell import Doorbell
from ..protocol.frames import BadFrame, Buffer, Frame, Kind, encode, from_json, to_json
from . import reports
from .channel import Channel

POLL_SECONDS = 0.05
_IDLE_SECONDS = 0.2
_SPIN_SECONDS = 0.002

next_route = itertools.count(1).__next__


class Ticket:
    """A reply that is due. The worker holds what it describes until this object dies."""

    __slots__ = ("__weakref__", "arrived", "blob", "error", "handle", "signal", "value")
    handle: int
    error: Any
    value: Any
    blob: Buffer

    def __init__(self) -> None:
        self.arrived = False
        self.signal = threading.Lock()
        self.signal.acquire()


class Connection:
    """The thread that waits does the reading, which saves a thread hand-off on every reply."""

    def __init__(self, name: str, link: Link, heartbeat: float) -> None:
        self.name = name
        self.route = next_route()
        self.channel = Channel(link, self._on_frame)
        self.facts: dict[str, Any] = {}
        self.unfit: list[Any] | None = None
        self.ended: str | None = None
        self.loss_is_news = False  # Whether it was lost, and nothing has raised that yet.
        self.output = ""
        self.confirmed_commands = self.confirmed_bytes = 0
        self.skipped_steps: deque[int] = deque()
        self.warnings: deque[list[Any]] = deque(maxlen=100)
        self.peers: weakref.WeakValueDictionary[int, Connection] = weakref.WeakValueDictionary()
        self.relaying = False  # Whether pieces for a peer may arrive while nobody waits here.
        self.find_ticket: Callable[[int], Ticket | None] = lambda _: None
        self.on_backlog: Callable[[], None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None
        self.nudge = Doorbell()
        self._heartbeat = heartbeat
        self._leader: int | None = None
        self.cause_of_end = ""
        self._ending = threading.Lock()
        self._closer = threading.Thread(target=link.close, args=(0.5,), daemon=True)
        self._reader_thread = threading.Thread(
            target=self._listen, daemon=True, name="remotedev-in"
        )

    def on_output(self, data: bytes) -> None:
        self._show("stderr", data.decode(errors="replace"))

    def _show(self, stream: str, text: str) -> None:
        self.output = (self.output + text)[-2000:]
        if self.facts:  # Before that, it goes into the ConnectError or is login noise.
            reports.show(stream, text)

    def start_listening(self) -> None:
        self._reader_thread.start()

    def check(self) -> None:
        if self.ended:
            self.loss_is_news = False
            raise WorkerLost(self.ended)

    def send_now(self, kind: int, meta: Buffer, blob: Buffer = b"") -> None:
        """Send a frame that is not part of the ordered stream."""
        if not self.ended:
            self.channel.outbox.append(encode(kind, meta, blob))
            self.channel.writing.run(self.channel.write)
            if self.channel.outbox:
                self.on_backlog()

    def wait_until(self, done: Callable[[], object], signal: Any = None) -> None:
        spin = _SPIN_SECONDS
        while not done():
            self.check()
            if self.listen_once(POLL_SECONDS, done, spin):
                spin = 0
            else:
                # Another thread is reading, and releases `signal` if our reply comes.
                signal.acquire(timeout=0.002) if signal else time.sleep(0.001)

    def listen_once(
        self, timeout: float, done: Callable[[], object] = bool, spin: float = 0
    ) -> bool:
        """Wait for frames and handle them. Returns False if another thread is doing so."""
        me, earlier, channel = threading.get_ident(), None, self.channel
        try:
            with channel.reading.lock:
                earlier = self._leader
                if earlier not in (None, me):
                    return False
                self._leader = me
            if not done() and channel.link.wait_readable(timeout, spin):
                channel.reading.run(self._read)
        finally:
            if self._leader == me:
                self._leader = earlier
        return True

    def _read(self) -> None:
        if self.ended:
            return
        try:
            self.channel.read()
        except (EOFError, OSError):
            self.cause_of_end = self.cause_of_end or self._why_it_ended()
        except (BadFrame, TypeError, ValueError, LookupError) as error:
            self.cause_of_end = f"what it sent was damaged or malformed: {error}"
        if self.cause_of_end:
            self.lose(self.cause_of_end)

    def _why_it_ended(self) -> str:
        status = self.channel.link.exit_status()
        cut = (
            " in the middle of a frame, which is truncated" if self.channel.reader.mid_frame else ""
        )
        launcher = "" if status is None else f" (the launcher's exit status was {status})"
        return f"its link closed{cut}{launcher}"

    def _on_frame(self, frame: Frame) -> None:
        if frame.kind == Kind.REPLY:
            handle, error, value = from_json(frame.meta)
            if (ticket := self.find_ticket(handle)) and not ticket.arrived:
                ticket.error, ticket.value, ticket.blob = error, value, frame.blob
                ticket.arrived = True
                ticket.signal.release()
        elif frame.kind == Kind.EVENT:
            self._on_event(from_json(frame.meta))
        elif frame.kind in (Kind.PIECE, Kind.CREDIT):
            if peer := self.peers.get(frame.route):
                peer.send_now(frame.kind, frame.meta, frame.blob)
        else:
            raise BadFrame(f"a frame has the unknown kind {frame.kind}")

    def _on_event(self, event: Any) -> None:
        match event:
            case ["beat"]:
                pass
            case ["progress", int(commands), int(nbytes)]:
                self.confirmed_commands += commands
                self.confirmed_bytes += nbytes
            case ["print", str(stream), str(text)]:
                self._show(stream, text)
            case ["warning", list(), str(), str(), int()]:
                self.warnings.append(event[1:])
            case ["skipped_step", int(step)]:
                self.skipped_steps.append(step)
            case ["hello", dict(facts)]:
                self.facts, self.output = facts, ""
            case ["unfit", *details]:
                self.unfit = details
            case ["fatal", str(reason)]:
                self.cause_of_end = self.cause_of_end or reason
            case ["exit", int(code)]:
                self.channel.link.exit_status()  # Lets its last output arrive.
                self.cause_of_end = self.cause_of_end or reports.exit_reason(code)
            case _:
                raise BadFrame(f"an event is unknown: {event!r:.100}")

    def deliver_warnings(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                reports.warn(self.name, *self.warnings.popleft())

    def _listen(self) -> None:
        """Reads while nobody else does, and notices silence."""
        channel = self.channel
        silence, last_look = 0.0, time.monotonic()
        while not self.ended:
            received = channel.bytes_received
            led = self.listen_once(POLL_SECONDS if self.relaying else 0)
            if led and self.warnings and not self.relaying:
                with contextlib.suppress(Warning):  # No line of the user's to raise it at.
                    self.deliver_warnings()
            # Only time that this thread saw pass counts: the client itself may have been stopped.
            now = time.monotonic()
            silence = (
                0.0 if channel.last_heard >= last_look else silence + min(now - last_look, 0.5)
            )
            last_look = now
            if silence > self._heartbeat * 0.85:
                self.lose(f"it sent no heartbeat for {silence:.0f} s: it froze or the link is cut")
            elif self.relaying:
                if not led:
                    time.sleep(0.001)
            elif not led or received == channel.bytes_received:
                self.nudge.wait(_IDLE_SECONDS)

    def lose(self, reason: str) -> None:
        output = f"\nIts last output:\n{self.output.rstrip()}" if self.output.strip() else ""
        message = (
            f"worker {self.name!r} was lost: {reason}. Its tensors are gone. "
            f"Connect again for a fresh worker.{output}"
        )
        self.loss_is_news |= not self.ended
        if self.end(message):
            self._closer.start()

    def end(self, message: str) -> bool:
        """Make every use raise `message` from now on. Only the first call has any effect."""
        if not self._ending.acquire(blocking=False):
            return False
        self.ended = message
        self.on_end()
        self.nudge.ring()
        error = {"classes": [["remotedev", "WorkerLost"]], "message": message}
        for peer in list(self.peers.values()):
            peer.send_now(Kind.PEER_LOST, to_json([self.route, error]))
        return True

    def join(self) -> None:
        for thread in (self._reader_thread, self._closer):
            if thread.is_alive():
                thread.join(2.0)
