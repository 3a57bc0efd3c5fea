"""One worker, as the rest of the client sees it. `submit` and `request` are the ways in."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Set
from typing import Any, TypeVar

from ..doorbell import Doorbell
from ..errors import RemoteError
from ..links.base import Link
from ..protocol.values import Decoder
from ..wire.calls import Call
from ..wire.frames import BadFrame
from ..wire.messages import (
    Acknowledge,
    Assess,
    Begin,
    Check,
    Damage,
    Echo,
    End,
    Interrupt,
    Op,
    Request,
    Synchronize,
)
from . import advice, handshake, reports, waits
from .connection import SPIN_SECONDS, Connection, Ticket
from .interrupts import uninterrupted
from .journal import Journal, Undo
from .leases import Lease, lease, live, next_handle
from .loans import Loans
from .queue import Queue

T = TypeVar("T")


class Session:
    def __init__(
        self,
        name: str,
        link: Link,
        *,
        threads: int | None,
        timeout: float,
        heartbeat: float,
        cache: str | None = None,
        on_end: Callable[[], None],
        on_late_error: Callable[[Set[int]], None],
    ) -> None:
        """Starts the worker. `on_late_error` gets the storages that one has left with no value."""
        self.name = name
        self.link, self.heartbeat = link, heartbeat
        self._partners: set[Session] = set()  # Those it has copied to or from.
        self._on_end, self._on_late_error = on_end, on_late_error
        self._round_trips = self._ops_at_last_reply = 0
        self._journal = Journal()
        self.is_capturing = False
        wake, loans = Doorbell(), Loans(self, cache or "")
        self.loans = None if cache is None else loans
        self._connection = Connection(
            name,
            link,
            heartbeat,
            self._find_ticket,
            find_entry=loans.find,
            on_backlog=wake.ring,
            on_end=self._stop,
        )
        blocking = os.environ.get("REMOTEDEV_BLOCKING", "0").lower() not in ("", "0", "false")
        self._queue = Queue(self._connection, wake, self.synchronize if blocking else None)
        self.route = self._connection.route
        self.check = self._connection.check  # Raises WorkerLost once it has ended.
        self.submit = self._queue.submit
        self.flush = self._queue.flush
        self.hurry = self._queue.hurry
        self.pace = self._queue.spill  # Waits if the worker is too far behind, as an op does.
        self.release = self._queue.append  # The callback of this session's leases.
        self.lane = self._queue, self._queue.items  # The compiled core's `submit`.
        self.facts = handshake.start_worker(self._connection, threads, timeout, heartbeat)
        self._connection.start_listening()
        self._queue.sender.start()
        try:
            if link.is_far:
                self._queue.squeezer.measure(lambda padding: self.ask(Echo(padding)))
        except BaseException:
            self.close(f"worker {name!r} never got started")
            raise
        # The counters describe the user's traffic, not what starts a worker.
        channel = self._connection.channel
        self._round_trips = channel.messages = channel.bytes_sent = channel.bytes_received = 0

    def lease(self, holder: object) -> int:
        """A handle that the worker frees when `holder` dies."""
        return lease(holder, next_handle(), self, self.release)

    def refuse_in_capture(self, what: str) -> None:
        if self.is_capturing:
            raise RemoteError(
                f"{what} is not permitted while a graph is being captured, as on CUDA. "
                "Move this line out of the capture, and run the step once before you capture it."
            )

    # Requests

    def request(self, request: Op | Request[Any]) -> Ticket:
        """Queue something that has a reply. Pass the ticket to `wait`."""
        if self.is_capturing and (isinstance(request, tuple) or not request.suits_capture):
            self.refuse_in_capture("waiting for a value, or for a shape that is not yet known,")
        proves_success = isinstance(request, tuple) or not request.ignores_errors
        ticket = Ticket(self._queue.position() if self._journal.entries and proves_success else 0)
        ticket.handle, ticket.proves_success = self.lease(ticket), proves_success
        if isinstance(request, tuple):
            self._queue.append((*request, ticket.handle))
        else:
            request.ticket, ticket.is_interruptible = ticket.handle, isinstance(request, Call)
            self._queue.append(request)
        return ticket

    def _find_ticket(self, handle: int) -> Ticket | None:
        entry = live.get(handle)
        ticket = entry() if type(entry) is Lease and entry.owner is self else None
        return ticket if isinstance(ticket, Ticket) else None

    def wait(self, ticket: Ticket, *, counted: bool = True) -> Ticket:
        """Wait for a reply, and raise the error in it if it has one."""
        if not self.succeeds(ticket, counted=counted):
            self._ops_at_last_reply = self._queue.sent_ops
            raise self.decoding(self._take_error, ticket.error)
        return ticket

    def succeeds(self, ticket: Ticket, *, counted: bool = True) -> bool:
        """Wait for a reply. A late error in it is left for the next `wait`."""
        ops = self._await(ticket, counted)
        if ticket.error is not None:
            return False
        if ticket.proves_success:
            self._ops_at_last_reply = ops
        if ticket.position:
            self._journal.settle(ticket.position)
        if self._connection.warnings:
            self._connection.deliver_warnings()
        return True

    def _await(self, ticket: Ticket, counted: bool) -> int:
        """Returns how many ops had been sent before the wait."""
        try:
            start = time.perf_counter()
            with waits.waiting() if counted else contextlib.nullcontext():
                ops = uninterrupted(self._send_and_glance, ticket, counted)
                if not ticket.arrived:
                    self._connection.wait_until(lambda: ticket.arrived, ticket.signal, spin=0)
            self._queue.start_brief()
            if counted and (delay := self._queue.squeezer.round_trip) > advice.NOTICEABLE_SECONDS:
                advice.note_round_trip(min(delay, time.perf_counter() - start))
        except BaseException:
            if ticket.is_interruptible and not ticket.arrived:
                self._connection.notify(Interrupt(ticket.handle).as_json())
            raise
        return ops

    def _send_and_glance(self, ticket: Ticket, counted: bool) -> int:
        """A quick reply comes within the spin, and then signals were held back only once."""
        self._queue.flush()
        ops = self._queue.sent_ops
        self._round_trips += counted
        self._connection.listen_once(0, lambda: ticket.arrived, SPIN_SECONDS)
        return ops

    def wait_aside(self, ticket: Ticket) -> None:
        """For a thread that is not the program's. A late error stays pending for the program."""
        if not ticket.arrived:
            self._queue.flush()
            self._connection.wait_until(lambda: ticket.arrived, ticket.signal, spin=0)
        if ticket.error is not None:
            raise reports.rebuild_error(ticket.error)

    def ask(self, request: Request[T]) -> T:
        """Request something whose answer is plain data, and wait for it."""
        return self.answer(self.request(request))  # type: ignore[no-any-return]

    def answer(self, ticket: Ticket) -> Any:
        return self._plain(self.wait(ticket, counted=not ticket.arrived))

    def has_replied(self, ticket: Ticket) -> bool:
        self._queue.flush()
        self._connection.listen_once(0)
        self.check()
        return ticket.arrived

    def _plain(self, ticket: Ticket) -> Any:
        return self.decoding(Decoder(ticket.blob).decode, ticket.value)

    def decoding(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Run something that reads a reply. A malformed one ends the session."""
        try:
            return action(*arguments)
        except BadFrame as error:
            self._connection.lose(str(error))
            self.check()

    def synchronize(self) -> None:
        self.ask(Synchronize())

    def drain(self) -> None:
        """Wait until the worker has run all that is queued. It raises no late error."""
        self.ask(Echo(b""))

    @property
    def has_unconfirmed_work(self) -> bool:
        return self._queue.ops() != self._ops_at_last_reply

    def stats(self) -> dict[str, int]:
        channel = self._connection.channel
        with channel.writing.lock:
            return {
                "ops": self._queue.ops(),
                "messages": channel.messages,
                "round_trips": self._round_trips,
                "bytes_sent": channel.bytes_sent,
                "bytes_received": channel.bytes_received,
            }

    # Late errors

    def transact(self, undos: dict[Any, Undo], action: Callable[[], T]) -> T:
        """Call `action`. If an earlier op turns out to have failed, it will be as if never called.

        The worker skips its ops, and the client calls `undos` when it raises the error.
        """
        self._journal.settle(self._connection.clean_at)
        entry = self._journal.add(undos, self._connection.failing_at)
        end, append = End(entry.number), self._queue.append
        try:
            append(Begin(entry.number))
            return action()
        finally:
            append(end)
            entry.end = self._queue.position()

    def settle(self) -> None:
        """Wait until undos can be dropped, because they hold much memory. It raises no error."""
        if not self.is_capturing:
            self.succeeds(self.request(Check([])))

    def _take_error(self, error: Any) -> Exception:
        try:
            raised = reports.rebuild_error(error)
        except (TypeError, ValueError, LookupError) as problem:
            raise BadFrame(f"a reply holds a malformed error ({problem!r})") from None
        if "late" in error:
            # A failure spreads through copies, but should be raised once.
            damages = {}
            for session in self._and_partners():
                with contextlib.suppress(RemoteError):
                    ticket = session.request(Assess())
                    session._await(ticket, counted=False)
                    damages[session] = session._plain(ticket)
            uninterrupted(self._recover, damages, error["late"])
            if failed := {handle for damage in damages.values() for handle in damage["failed"]}:
                self._on_late_error(failed)
        return raised

    def _recover(self, damages: dict["Session", Damage], ids: list[str]) -> None:
        for session, damage in damages.items():
            session.submit(Acknowledge(ids))
            session._journal.roll_back(damage, session._queue.position())

    # Copies between workers

    def introduce(self, other: "Session") -> None:
        """Let two workers copy to each other: directly if their links can, else through here."""
        if other in self._partners:
            return
        for near, far in (self, other), (other, self):
            direct = near.link.add_route(far.route, far.link, near.check)
            near._connection.add_peer(far._connection, relay=not direct)
        self._partners.add(other)
        other._partners.add(self)

    def _and_partners(self) -> set["Session"]:
        found, frontier = set(), {self}
        while frontier:
            found |= frontier
            frontier = {partner for each in frontier for partner in each._partners} - found
        return found

    # Ending

    @property
    def ended(self) -> bool:
        return bool(self._connection.ended)

    @property
    def loss_is_news(self) -> bool:
        return self._connection.loss_is_news

    def is_alive(self) -> bool:
        self._connection.listen_once(0)  # News of its death may be waiting.
        return not self.ended

    def close(self, reason: str, patience: float = 2.0) -> None:
        """End the worker. Queued work gets `patience` seconds to finish or to fail."""
        try:
            if not self.ended and (self.has_unconfirmed_work or self._partners):
                self._report_last_error(patience)
        finally:
            if self._connection.end(reason):
                self.link.close(5.0)
            self._connection.join()
            if self._queue.sender.is_alive():
                self._queue.sender.join(1.0)

    def _report_last_error(self, patience: float) -> None:
        ticket, deadline = self.request(Synchronize()), time.monotonic() + patience
        with contextlib.suppress(RemoteError):
            self._queue.flush()
            self._connection.wait_until(lambda: ticket.arrived or time.monotonic() > deadline)
            if ticket.arrived and ticket.error:
                error = reports.rebuild_error(ticket.error)
                name = type(error).__name__
                reports.show("stderr", f"remotedev: an error was never raised: {name}: {error}\n")

    def _stop(self) -> None:
        self._queue.stop()
        self._on_end()

    def disown(self) -> None:
        """In a forked child, where the locks may be held by threads that no longer exist."""
        self._connection.ended = self._connection.ended or (
            f"worker {self.name!r} belongs to the parent of this forked process. Move tensors to "
            "the CPU before forking (for a DataLoader, keep the dataset on the CPU or pass "
            "num_workers=0), or connect afresh in the child."
        )
        self._connection.channel.writing.lock = threading.RLock()
        self._stop()
        self.link.disown()
