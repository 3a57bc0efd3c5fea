"""The ordered command queue to one worker, and waiting for its replies."""

import contextlib
import os
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from ..errors import RemoteError
from ..links.base import Link
from ..links.doorbell import Doorbell
from ..protocol.commands import WINDOW_BYTES, WINDOW_COMMANDS
from ..protocol.frames import BadFrame, Buffer, Kind, encode
from ..protocol.values import Decoder
from . import reports, waits
from .connection import POLL_SECONDS, Connection, Ticket
from .leases import Lease, lease, live, next_handle

_BATCH_BYTES = 1 << 18
_TICK_SECONDS = 0.002
_TICKS_BEFORE_REST = 50
_REST_SECONDS = 0.25


class Session:
    # Called with the id of each optimizer step that a worker skipped, before the error is raised.
    on_skipped_step: Callable[[int], None] = staticmethod(lambda _: None)

    def __init__(self, name: str, link: Link, heartbeat: float) -> None:
        self.name = name
        self.link = link
        self.connection = connection = Connection(name, link, heartbeat)
        self.partners: set[Session] = set()  # Those it has copied to or from.
        # Appending needs no lock. Commands and frees share it, so memory is freed in order.
        self.queue: list[Any] = []
        self.flush_at = 1
        self.ops = self.round_trips = 0
        self.blocking = os.environ.get("REMOTEDEV_BLOCKING", "0").lower() not in ("", "0", "false")
        self._channel = connection.channel
        # Batches start small after a wait, so that the worker starts early, and then double.
        self._first_batch, self._largest_batch = link.batch_sizes
        self._batch_size = self._first_batch
        self._queued_bytes = self._sent_commands = self._sent_bytes = 0
        self._ops_at_last_reply = 0
        self._resting = True
        self._wake = Doorbell()
        self._sender = threading.Thread(
            target=self._send_on_time, daemon=True, name="remotedev-out"
        )
        connection.find_ticket = self._find_ticket
        connection.on_backlog = self._wake.ring
        connection.on_end = self._on_end

    def start_threads(self) -> None:
        self.connection.start_listening()
        self._sender.start()

    def lease(self, holder: object) -> int:
        """A handle that the worker frees when `holder` dies."""
        return lease(holder, next_handle(), self, self.queue.append)

    # Queueing

    def push(self, command: Any, nbytes: int = 0) -> None:
        self.queue.append(command)
        self._queued_bytes += nbytes
        if self._queued_bytes > _BATCH_BYTES:
            self._flush_when_room()
        if len(self.queue) >= self.flush_at:
            self.spill()

    def note(self, *command: Any) -> None:
        """Queue bookkeeping. It never waits and never raises."""
        if not self.connection.ended:
            self.queue.append(list(command))

    def spill(self) -> None:
        """Called when the queue reaches `flush_at`, which is also how rare states get noticed."""
        self._check()
        if self.blocking:
            return self.synchronize()
        if self._resting:
            self._resting = False
            self._wake.ring()
        if len(self.queue) >= self._batch_size:
            self._flush_when_room()
            self._batch_size = min(2 * self._batch_size, self._largest_batch)
        self._set_flush_at(self._batch_size)

    def push_bulk(self, command: tuple[Any, ...], data: Buffer) -> None:
        """Send a command whose last value is `data`, and return once the link has taken it."""
        self._flush_when_room(command, data)
        while self._channel.outbox:
            self._check()
            self._write_backlog()

    def _set_flush_at(self, count: int) -> None:
        self.flush_at = 1 if self.blocking or self._resting else count
        if self.connection.ended:
            self.flush_at = 0

    def _check(self) -> None:
        if self.connection.ended:
            self._discard_queue()
            self.connection.check()

    def _has_room(self) -> bool:
        return (
            self._sent_commands - self.connection.confirmed_commands < WINDOW_COMMANDS
            and self._sent_bytes - self.connection.confirmed_bytes < WINDOW_BYTES
        )

    def _flush_when_room(self, last: Any = None, blob: Buffer = b"") -> None:
        if not self._has_room():
            with waits.span("backpressure"):
                self.connection.wait_until(self._has_room)
        self.flush(last, blob)

    def flush(self, last: Any = None, blob: Buffer = b"") -> None:
        self._check()
        self._channel.writing.run(self._send_batch, last, blob)
        if self._channel.outbox and not last:
            self._wake.ring()

    def _send_batch(self, last: Any, blob: Buffer) -> None:
        taken = self.queue[:]
        batch = [item.handle if type(item) is Lease else item for item in taken]
        if last:
            batch.append(last)
        if batch:
            meta = pickle.dumps(batch, 5)
            frame = encode(Kind.BATCH, meta, blob)
            del self.queue[: len(taken)]
            self._channel.outbox.append(frame)
            self._sent_commands += len(batch)
            self._sent_bytes += len(meta) + len(blob)
            self._queued_bytes = 0
        self._channel.write()
        ops = 1 if last else 0
        for item in taken:
            if type(item) is tuple:
                ops += 1
            elif type(item) is Lease:
                live.pop(item.handle, None)
        self.ops += ops

    def _write_backlog(self) -> None:
        self.link.wait_writable(POLL_SECONDS)
        self._channel.writing.run(self._channel.write)

    def _send_on_time(self) -> None:
        """Sends what the program left in the queue, so that work starts while the user thinks."""
        quiet = age = 0
        seen = -1, -1
        while not self.connection.ended:
            if self._channel.outbox:
                self._write_backlog()
                continue
            self._wake.wait(_REST_SECONDS if self._resting else _TICK_SECONDS)
            now = self._sent_commands, len(self.queue)
            age = age + 1 if now[1] and now[0] == seen[0] else 0
            # Without room the queue is left to fill, which is what makes the program wait.
            if now[1] and (now == seen or age > 4 or self._resting) and self._has_room():
                self._channel.writing.run(self._send_batch, None, b"")
            quiet = quiet + 1 if now == seen else 0
            seen = now
            if quiet == _TICKS_BEFORE_REST or (quiet > _TICKS_BEFORE_REST and not self._resting):
                quiet, self._resting = 0, True
                self._set_flush_at(1)

    # Waiting

    def ticket(self) -> Ticket:
        ticket = Ticket()
        ticket.handle = self.lease(ticket)
        return ticket

    def _find_ticket(self, handle: int) -> Ticket | None:
        entry = live.get(handle)
        ticket = entry() if entry and entry.owner is self else None
        return ticket if isinstance(ticket, Ticket) else None

    def ask(self, name: str, *arguments: Any) -> Any:
        """Ask one of the worker's questions, and wait for its plain answer."""
        ticket = self.ticket()
        self.queue.append([name, ticket.handle, *arguments])
        self.wait(ticket)
        return self.decoding(Decoder(ticket.blob).decode, ticket.value)

    def decoding(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Run something that reads a reply. A malformed one ends the session."""
        try:
            return action(*arguments)
        except BadFrame as error:
            self.connection.lose(str(error))
            self.connection.check()

    def synchronize(self) -> None:
        self.ask("synchronize")

    @property
    def has_unconfirmed_work(self) -> bool:
        return self.stats()["ops"] != self._ops_at_last_reply

    def wait(self, ticket: Ticket, *, counted: bool = True) -> None:
        """Wait for a reply, and raise the error in it if it has one."""
        connection = self.connection
        self.flush()
        ops = self.ops
        self.round_trips += counted
        self._batch_size = self._first_batch
        self._set_flush_at(self._first_batch)
        with waits.waiting() if counted else contextlib.nullcontext():
            connection.wait_until(lambda: ticket.arrived, ticket.signal)
        self._ops_at_last_reply = ops
        if ticket.error is not None:
            raise self.decoding(self._take_error, ticket.error)
        if connection.warnings:
            connection.deliver_warnings()

    def _take_error(self, error: Any) -> Exception:
        try:
            raised = reports.rebuild_error(error)
        except (TypeError, ValueError, LookupError) as problem:
            raise BadFrame(f"a reply holds a malformed error ({problem!r})") from None
        if "late" in error:
            # A failure spreads through copies, but should be raised once.
            sessions = self._and_partners()
            for session in sessions - {self}:
                with contextlib.suppress(RemoteError):
                    session.ask("barrier")
            for session in sessions:
                session.note("acknowledge", error["late"])
                while session.connection.skipped_steps:
                    self.on_skipped_step(session.connection.skipped_steps.popleft())
        return raised

    def _and_partners(self) -> set["Session"]:
        found, frontier = set(), {self}
        while frontier:
            found |= frontier
            frontier = {partner for each in frontier for partner in each.partners} - found
        return found

    def stats(self) -> dict[str, int]:
        with self._channel.writing.lock:
            return {
                "ops": self.ops + sum(type(item) is tuple for item in self.queue[:]),
                "messages": self._channel.messages,
                "round_trips": self.round_trips,
                "bytes_sent": self._channel.bytes_sent,
                "bytes_received": self._channel.bytes_received,
            }

    # Ending

    def close(self, reason: str, patience: float = 2.0) -> None:
        """End the worker. Queued work gets `patience` seconds to finish or to fail."""
        try:
            if not self.connection.ended and (self.has_unconfirmed_work or self.partners):
                self._report_last_error(patience)
        finally:
            if self.connection.end(reason):
                self.link.close(5.0)
            self.connection.join()
            if self._sender.is_alive():
                self._sender.join(1.0)

    def _report_last_error(self, patience: float) -> None:
        ticket, deadline = self.ticket(), time.monotonic() + patience
        self.queue.append(["synchronize", ticket.handle])
        with contextlib.suppress(RemoteError):
            self.flush()
            self.connection.wait_until(lambda: ticket.arrived or time.monotonic() > deadline)
            if ticket.arrived and ticket.error:
                error = reports.rebuild_error(ticket.error)
                name = type(error).__name__
                reports.show("stderr", f"remotedev: an error was never raised: {name}: {error}\n")

    def disown(self) -> None:
        """In a forked child, where the locks may be held by threads that no longer exist."""
        self.connection.ended = self.connection.ended or (
            f"worker {self.name!r} belongs to the parent of this forked process. Move tensors to "
            "the CPU before forking (for a DataLoader, keep the dataset on the CPU or pass "
            "num_workers=0), or connect afresh in the child."
        )
        self.flush_at = 0
        self._channel.writing.lock = threading.RLock()
        self.link.disown()

    def _on_end(self) -> None:
        self.flush_at = 0
        self._wake.ring()

    def _discard_queue(self) -> None:
        taken = self.queue[:]
        del self.queue[: len(taken)]
        for item in taken:
            if type(item) is Lease:
                live.pop(item.handle, None)
