"""A live link to a worker: incoming frames, heartbeats, and how it ends."""

import contextlib
import itertools
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from ..doorbell import Doorbell
from ..errors import WorkerLost
from ..links.base import Link
from ..wire import messages
from ..wire.frames import BadFrame, Buffer, Frame, Kind, encode, from_json
from . import reports
from .channel import Channel
from .threads import ThreadState

POLL_SECONDS = 0.05
_IDLE_SECONDS = 0.2
SPIN_SECONDS = 0.002

next_route = itertools.count(1).__next__


class Ticket:
    """A reply that is due. The worker holds what it describes until this object dies."""

    handle: int
    error: Any
    value: Any
    blob: Buffer

    thread: ThreadState
    is_interruptible = False
    on_arrival: Callable[[], None] | None = None  # Runs on the thread that reads. It must not wait.
    # Gives a download's bytes, if the worker sends none because the client should have them.
    if_unchanged: Callable[[], Buffer | None] | None = None

    def __init__(self, position: int) -> None:
        self.position = position  # How many commands came before it, if its thread has a journal.
        self.arrived = False
        self.signal = threading.Lock()
        self.signal.acquire()


class Connection:
    """The thread that waits does the reading, which saves a thread hand-off on every reply."""

    def __init__(self, name: str, link: Link, timeout: float, heartbeat: float) -> None:
        self.name = name
        self.timeout, self.heartbeat = timeout, heartbeat
        self.seconds_to_start = timeout  # What is left of it.
        # Its session sets these. It may be opened before there is one.
        self.find_ticket: Callable[[int], Ticket | None] = lambda _: None
        self.find_entry: Callable[[str], Buffer] = lambda _: b""
        self.on_backlog: Callable[[], None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None
        self.route = next_route()
        self.channel = Channel(link, self._on_frame)
        self.facts: messages.Hello | None = None
        self.unfit: messages.CannotStart | None = None
        self.ended: str | None = None
        self.loss_is_news = False  # Whether it was lost, and nothing has raised that yet.
        self.output = ""
        self.confirmed_commands = self.confirmed_bytes = 0
        self.unraised = messages.Unraised([], [], [], False)
        self.warnings: deque[messages.Warned] = deque(maxlen=100)
        self._peers: weakref.WeakValueDictionary[int, Connection] = weakref.WeakValueDictionary()
        self._relaying = False  # Whether pieces for a peer may arrive while nobody waits here.
        self._nudge = Doorbell()
        self._leader: int | None = None
        self.cause_of_end = ""
        self._has_exited = False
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

    def add_peer(self, peer: "Connection", *, relay: bool) -> None:
        self._peers[peer.route] = peer
        self._relaying |= relay
        self._nudge.ring()

    def notify(self, notice: Buffer, blob: Buffer = b"") -> None:
        """Send a notice at once, ahead of the commands that are queued."""
        if not self.ended:
            self.channel.outbox.append(encode(Kind.NOTICE, notice, blob))
            self.channel.writing.run(self.channel.write)
            if self.channel.outbox:
                self.on_backlog()

    def wait_until(
        self, done: Callable[[], object], signal: Any = None, spin: float = SPIN_SECONDS
    ) -> None:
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
        if self.channel.link.failure:
            return self.channel.link.failure
        status = self.channel.link.exit_status()
        cut = (
            " in the middle of a frame, which is truncated" if self.channel.reader.mid_frame else ""
        )
        # A worker that dies in a write leaves its supervisor no other way to tell.
        if status and status - 128 in signal.valid_signals():
            self._has_exited = True
            return f"its link closed{cut}: {reports.exit_reason(128 - status)}"
        launcher = "" if status is None else f" (the launcher's exit status was {status})"
        return f"its link closed{cut}{launcher}"

    def _on_frame(self, frame: Frame) -> None:
        if frame.kind == Kind.REPLY:
            handle, error, value = from_json(frame.meta)  # A `messages.Reply`.
            if (ticket := self.find_ticket(handle)) and not ticket.arrived:
                ticket.error, ticket.value, ticket.blob = error, value, frame.blob
                ticket.arrived = True
                ticket.signal.release()
                if ticket.on_arrival:
                    ticket.on_arrival()
        elif frame.kind == Kind.EVENT:
            self._on_event(messages.parse(messages.Event, frame.meta))
        elif frame.kind == Kind.NOTICE:
            if peer := self._peers.get(frame.route):
                peer.notify(frame.meta, frame.blob)
        else:
            raise BadFrame(f"a frame has the unknown kind {frame.kind}")

    def _on_event(self, event: messages.Event) -> None:
        match event:
            case messages.Beat():
                pass  # That it arrived is all that it says.
            case messages.Progress(commands, nbytes):
                self.confirmed_commands += commands
                self.confirmed_bytes += nbytes
            case messages.Unraised():
                self.unraised = event
            case messages.Printed(stream, text):
                self._show(stream, text)
            case messages.Warned():
                self.warnings.append(event)
            case messages.Missing(key):
                self.notify(messages.Supply().as_json(), self.find_entry(key))
            case messages.Hello():
                self.facts, self.output = event, ""
            case messages.CannotStart():
                self.unfit = event
            case messages.Fatal(reason):
                self.cause_of_end = self.cause_of_end or reason
            case messages.Exited(code):
                self._has_exited = True
                self.channel.link.exit_status()  # Lets its last output arrive.
                self.cause_of_end = self.cause_of_end or reports.exit_reason(code)

    def deliver_warnings(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                reports.warn(self.name, self.warnings.popleft())

    def _listen(self) -> None:
        """Reads while nobody else does, and notices silence."""
        channel = self.channel
        silence, last_look = 0.0, time.monotonic()
        while not self.ended:
            received = channel.bytes_received
            led = self.listen_once(POLL_SECONDS if self._relaying else 0)
            if led and self.warnings and not self._relaying:
                with contextlib.suppress(Warning):  # No line of the user's to raise it at.
                    self.deliver_warnings()
            # Only time that this thread saw pass counts: the client itself may have been stopped.
            now = time.monotonic()
            silence = (
                0.0
                if channel.last_heard >= last_look or channel.link.is_down
                else silence + min(now - last_look, 0.5)
            )
            last_look = now
            if silence > self.heartbeat * 0.85:
                self.lose(f"it sent no heartbeat for {silence:.0f} s: it froze or the link is cut")
            elif self._relaying:
                if not led:
                    time.sleep(0.001)
            elif not led or received == channel.bytes_received:
                self._nudge.wait(_IDLE_SECONDS)

    def lose(self, reason: str) -> None:
        output = f"\nIts last output:\n{self.output.rstrip()}" if self.output.strip() else ""
        outlook = "Its tensors are gone. Connect again for a fresh worker."
        if self.channel.link.daemon.get("keep") and not self._has_exited:
            outlook = "Connect again. If it is still running, it has its jobs and dev.kept."
        message = f"worker {self.name!r} was lost: {reason}. {outlook}{output}"
        self.loss_is_news |= not self.ended
        if self.end(message):
            self._closer.start()

    def end(self, message: str) -> bool:
        """Make every use raise `message` from now on. Only the first call has any effect."""
        if not self._ending.acquire(blocking=False):
            return False
        self.ended = message
        self.on_end()
        self._nudge.ring()
        error = {"classes": [["remotedev", "WorkerLost"]], "message": message}
        for peer in list(self._peers.values()):
            peer.notify(messages.PeerLost(self.route, error).as_json())
        return True

    def join(self) -> None:
        for thread in (self._reader_thread, self._closer):
            if thread.is_alive():
                thread.join(2.0)
