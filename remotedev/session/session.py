"""One worker, as the rest of the client sees it. `submit` and `request` are the ways in."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ..doorbell import Doorbell
from ..errors import RemoteError
from ..protocol.values import Decoder
from ..wire.calls import Call
from ..wire.frames import BadFrame
from ..wire.messages import (
    Acknowledge,
    Echo,
    EndThread,
    ErrorEffects,
    Interrupt,
    Notice,
    Op,
    QueryErrorEffects,
    Request,
    Synchronize,
)
from . import advice, handshake, reports, waits
from .connection import SPIN_SECONDS, Connection, Ticket
from .handles import HandleRef, bind_handle, live, next_handle
from .interrupts import uninterrupted
from .queue import Queue
from .threads import Threads, ThreadState

T = TypeVar("T")


class Session:
    def __init__(
        self,
        connection: Connection,
        *,
        on_end: Callable[[], None],
        recover: Callable[["Session", list[str] | None], None],
    ) -> None:
        """Waits for a worker that `handshake.dial` has started.

        `recover` runs before a thread raises late errors, with their ids, and before it ends.
        """
        self.name, self.heartbeat = connection.name, connection.heartbeat
        self.link = link = connection.channel.link
        self._partners: set[Session] = set()  # Those it has copied to or from.
        self._on_end, self._recover = on_end, recover
        self.kept: Any = None  # What `dev.kept` holds on this side, once it has been used.
        self._round_trips = 0
        self._threads = Threads(self._end_thread, self.raise_owed_error)
        self.thread = self._threads.current
        self.pending_chunks: Any = None  # Set where the worker has a cache of weights.
        wake = Doorbell()
        self._connection = connection
        connection.find_ticket = self._find_ticket
        connection.find_entry = lambda key: self.pending_chunks.find(key)
        connection.on_backlog, connection.on_end = wake.ring, self._stop
        blocking = os.environ.get("REMOTEDEV_BLOCKING", "0").lower() not in ("", "0", "false")
        self._queue = Queue(
            self._connection, self._threads, wake, self.synchronize if blocking else None
        )
        self.route = self._connection.route
        self.check = self._connection.check  # Raises WorkerLost once it has ended.
        self.submit = self._queue.submit
        self.flush = self._queue.flush
        self.try_flush = self._queue.try_flush
        self.throttle = self._queue.flush_if_due  # Waits if the worker is too far behind.
        self.position, self.ops = self._queue.position, self._queue.ops
        self.ops_of_others = self._queue.ops_of_others
        self.release = self._queue.release  # The callback of this session's `HandleRef`s.
        self.lane = self._queue, self._queue.items  # The compiled core's `submit`.
        self.facts = handshake.await_worker(connection)
        self._connection.start_listening()
        self._queue.sender.start()
        try:
            if link.is_far:
                self._queue.compressor.measure(lambda padding: self.ask(Echo(padding)))
        except BaseException:
            self.close(f"worker {self.name!r} never got started")
            raise
        # The counters describe the user's traffic, not what starts a worker.
        channel = self._connection.channel
        self._round_trips = channel.messages = channel.bytes_sent = channel.bytes_received = 0

    def new_handle(self, holder: object) -> int:
        """A handle that the worker frees when `holder` dies."""
        return bind_handle(holder, next_handle(), self, self.release)

    def notify(self, notice: Notice) -> None:
        """Send it at once, ahead of the commands that are queued."""
        self._connection.notify(notice.as_json())

    def refuse_in_capture(self, what: str) -> None:
        if self.thread().is_capturing:
            raise RemoteError(
                f"{what} is not permitted while a graph is being captured. "
                "Move this line out of the capture, and run the step once before you capture it."
            )

    # Requests

    def request(self, request: Op | Request[Any]) -> Ticket:
        """Queue something that has a reply. Pass the ticket to `wait`."""
        thread = self.thread()
        if thread.is_capturing and (
            isinstance(request, tuple) or not request.is_allowed_in_capture
        ):
            self.refuse_in_capture("waiting for a value, or for a shape that is not yet known,")
        ticket = self.new_ticket()
        if isinstance(request, tuple):
            self._queue.append((*request, ticket.handle))
        else:
            request.ticket, ticket.is_interruptible = ticket.handle, isinstance(request, Call)
            self._queue.append(request)
        return ticket

    def new_ticket(self) -> Ticket:
        thread = self.thread()
        ticket = Ticket(self._queue.position() if thread.journal else 0)
        ticket.handle, ticket.thread = self.new_handle(ticket), thread
        return ticket

    def _find_ticket(self, handle: int) -> Ticket | None:
        entry = live.get(handle)
        ticket = entry() if type(entry) is HandleRef and entry.owner is self else None
        return ticket if isinstance(ticket, Ticket) else None

    def wait(self, ticket: Ticket, *, counted: bool = True) -> Ticket:
        """Wait for a reply, and raise the error in it if it has one."""
        if not self.succeeds(ticket, counted=counted):
            raise self.decoding(self._take_error, ticket.error)
        return ticket

    def succeeds(self, ticket: Ticket, *, counted: bool = True) -> bool:
        """Wait for a reply. A late error in it is left for the next `wait`."""
        ops = self._await(ticket, counted)
        if ticket.error is not None:
            return False
        thread = self.thread()
        if thread is ticket.thread and not self.is_failing(thread):
            thread.confirmed_ops = ops
            if ticket.position:
                thread.settle(ticket.position)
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
            if counted and (delay := self.round_trip) > advice.NOTICEABLE_SECONDS:
                advice.note_round_trip(min(delay, time.perf_counter() - start))
        except BaseException:
            if ticket.is_interruptible and not ticket.arrived:
                self.notify(Interrupt(ticket.handle))
            raise
        return ops

    def _send_and_glance(self, ticket: Ticket, counted: bool) -> int:
        """A quick reply comes within the spin, and then signals were held back only once."""
        self._queue.flush()
        ops = ticket.thread.sent_ops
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
    def round_trip(self) -> float:
        """In seconds, as measured at the start. It is 0 for a worker on this machine."""
        return self._queue.compressor.round_trip

    @property
    def has_unconfirmed_work(self) -> bool:
        return self._queue.ops(thread := self.thread()) != thread.confirmed_ops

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

    def is_failing(self, thread: ThreadState) -> bool:
        """As far as the worker has said. It says so before any later reply or confirmation."""
        return thread.number in self._connection.unraised.threads

    def settle(self, thread: ThreadState) -> None:
        """Drop the part of a thread's journal that is known to be needless. It does not wait."""
        confirmed = self._connection.confirmed_commands
        if not self.is_failing(thread):
            thread.settle(confirmed)

    def assess(self, ids: list[str] | None) -> ErrorEffects | None:
        thread = self.thread()
        ticket = self.request(QueryErrorEffects(ids, bool(thread.journal or thread.unfinished)))
        self._await(ticket, counted=False)
        return self._plain(ticket)  # type: ignore[no-any-return]

    def acknowledge(self, ids: list[str]) -> None:
        threads = self._threads.all.copy().values()
        self.submit(Acknowledge(ids, [thread.number for thread in threads if thread.journal]))
        unraised = self._connection.unraised
        unraised.errors = [error for error in unraised.errors if error["id"] not in ids]

    def alert_other_threads(self) -> None:
        """One that lost work by the error just raised may never wait, as in a pool."""
        if set(self._connection.unraised.threads) - {self.thread().number}:
            self.drain()
            for number in self._connection.unraised.behind:
                if thread := self._threads.all.get(number):
                    thread.owes_error = True

    def raise_owed_error(self) -> None:
        """Otherwise every write would be skipped until this thread read a value."""
        if (thread := self.thread()).owes_error and not thread.is_capturing:
            thread.owes_error = False
            self.synchronize()

    def _take_error(self, error: Any) -> Exception:
        try:
            raised = reports.rebuild_error(error)
        except (TypeError, ValueError, LookupError) as problem:
            raise BadFrame(f"a reply holds a malformed error ({problem!r})") from None
        if "late" in error:
            self._recover(self, error["late"])
        return raised

    def _end_thread(self) -> None:
        if not self.ended:
            if self.thread().journal:  # Whoever joins the thread goes on with its optimizer.
                self._recover(self, None)
            self.submit(EndThread())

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

    def and_partners(self) -> set["Session"]:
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

    def close(self, reason: str, patience: float = 2.0) -> Exception | None:
        """End the worker, and return a late error that nobody raised, if there is one.

        Queued work gets `patience` seconds to finish or to fail.
        """
        if self.ended:  # Its loss was the error.
            self._connection.unraised.errors = []
        try:
            if not self.ended and (self._queue.ops() or self._partners):
                self._finish_work(patience)
        finally:
            if self._connection.end(reason):
                self.link.close(5.0)
            self._connection.join()
            if self._queue.sender.is_alive():
                self._queue.sender.join(1.0)
        errors, self._connection.unraised.errors = self._connection.unraised.errors, []
        if not errors:
            return None
        return reports.rebuild_error(errors[0] | {"late": [], "later": errors[1:]})

    @property
    def has_lost_work(self) -> bool:
        """By its unraised errors. Among threads, a result that nobody reads may be abandoned."""
        return self._connection.unraised.cost_writes or not self._threads.has_others

    def _finish_work(self, patience: float) -> None:
        self.thread().is_capturing, deadline = False, time.monotonic() + patience
        with contextlib.suppress(RemoteError):
            ticket = self.request(Synchronize())
            self._queue.flush()
            self._connection.wait_until(lambda: ticket.arrived or time.monotonic() > deadline)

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
