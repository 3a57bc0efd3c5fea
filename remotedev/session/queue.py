"""The ordered queue of commands: batching and back-pressure."""

import pickle
import threading
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any, NamedTuple

from ..doorbell import Doorbell
from ..protocol import pickling
from ..wire.frames import Buffer, Kind, encode
from ..wire.messages import WINDOW_BYTES, WINDOW_COMMANDS, Message, Op, Request
from . import waits
from .compression import Compressor
from .connection import POLL_SECONDS, Connection
from .handles import HandleRef, live
from .threads import MAIN, Threads, ThreadState

INLINE_BYTES = 1 << 16
_BATCH_BYTES = 1 << 18
_UPLOADS_AHEAD = 8  # Chunks.
_BATCH = int(Kind.BATCH)
_STRETCH_ON_SLOW_LINKS = 8  # Larger batches compress better.
_TICK_SECONDS = 0.002
# Each look takes the GIL, so they are rarer while the program sends this much between two.
_BUSY_COMMANDS, _BUSY_TICK_SECONDS = 32, 0.008
_TICKS_BEFORE_REST = 50
_REST_SECONDS = 0.25


class _Packed(NamedTuple):
    command: tuple[str, int, bytes]
    is_op: bool


def _packed(message: Any) -> _Packed:
    """Pickled now, so that a value that cannot be raises at its line and jams nothing."""
    name, fields = type(message).__name__, vars(message)
    ticket = fields["ticket"] if isinstance(message, Request) else 0
    return _Packed((name, ticket, pickling.dumps(fields)), message.is_op)


class _Run(NamedTuple):
    """Commands of one thread, and frees, which belong to none."""

    thread: ThreadState
    commands: list[Any]
    ops: int


class Queue:
    def __init__(
        self,
        connection: Connection,
        threads: Threads,
        wake: Doorbell,
        after_op: Callable[[], None] | None,
    ) -> None:
        """`wake` rings when the connection has a backlog. `after_op` makes every op wait."""
        # Appending needs no lock. Commands and frees share it, so memory is freed in order.
        # A command of any thread but the main one is a list of that thread's state and itself.
        self.items: list[Any] = []
        self.release = self.items.append  # C code, so no interrupt can come before it.
        self.sent_commands = self.sent_ops = 0
        self.compressor = Compressor()
        self._connection, self._threads = connection, threads
        self._channel = connection.channel
        self._after_op = after_op
        # An op flushes the queue once it has this many items, or the clock has reached this.
        self.flush_at, self.flush_by = 1, 0.0
        # Batches start brief after a wait, so that the worker starts early, and then grow.
        self._batch_seconds = self._channel.link.batch_seconds[0]
        self._queued_bytes = self._sent_bytes = 0
        self._resting = True
        self._wake = wake
        self.sender = threading.Thread(target=self._send_on_time, daemon=True, name="remotedev-out")

    def append(self, command: Op | Message) -> None:
        item: Any = command if type(command) is tuple else _packed(command)
        if get_ident() != MAIN:
            if (thread := self._threads.current()).owes_error and item is command:
                self._threads.raise_owed()
            item = [thread, item]
        self.items.append(item)

    def submit(self, command: Op | Message, data: Buffer | None = None) -> None:
        """Queue an op, which may wait for room, or a command, which never waits.

        `data` is the op's last value. It must not be changed afterwards.
        """
        if data is not None:
            return self._submit_with(command, data)
        items = self.items
        if type(command) is tuple and get_ident() == MAIN:
            items.append(command)
        else:
            self.append(command)
        if len(items) >= self.flush_at or perf_counter() >= self.flush_by:
            if type(command) is tuple:
                self.flush_if_due()
            elif self._connection.ended:
                self._discard()

    def _submit_with(self, op: Any, data: Buffer) -> None:
        if len(data) <= INLINE_BYTES:
            self._queued_bytes += len(data)
            self.submit((*op, data))
            if self._queued_bytes > _BATCH_BYTES:
                self._flush_when_room()
            return
        self._flush_when_room(op, data)
        # On a slow link the time goes here, so here is where it should show.
        allowed = _UPLOADS_AHEAD if self.compressor.is_fast else 0
        if self._unwritten_uploads() > allowed:
            with waits.waiting("backpressure"):
                while self._unwritten_uploads() > allowed:
                    self._check()
                    self._write_backlog()
        if self._after_op:
            self._after_op()

    def _unwritten_uploads(self) -> int:
        return sum(
            [len(frame) > 1 for frame in self._channel.outbox.copy()]
        )  # Others are one buffer.

    def flush_if_due(self) -> None:
        """Called when a batch is due, which is also how rare states get noticed."""
        self._check()
        if self._after_op:
            return self._after_op()
        if self._resting:
            self._resting = False
            self._wake.ring()
        link = self._channel.link
        if len(self.items) >= link.batch_size or perf_counter() >= self.flush_by:
            self._flush_when_room()
            # Each batch costs about as much as the first may wait, and the last holds up a read.
            first, longest = link.batch_seconds
            self._batch_seconds = min(
                self._batch_seconds + min(self._batch_seconds, 4 * first), longest
            )
            self._start_batch()
        self._set_flush_at(link.batch_size)

    def start_brief(self) -> None:
        """After a wait, which has left the worker idle."""
        self._batch_seconds = self._channel.link.batch_seconds[0]
        self._start_batch()

    def _start_batch(self) -> None:
        stretch = 1 if self.compressor.is_fast else _STRETCH_ON_SLOW_LINKS
        self.flush_by = perf_counter() + stretch * self._batch_seconds

    def position(self) -> int:
        """How many commands have been queued, ever."""
        with self._channel.writing.lock:
            return self.sent_commands + len(self.items)

    def ops(self, thread: ThreadState | None = None) -> int:
        """How many ops have been queued, ever, by one thread or by all."""
        with self._channel.writing.lock:
            runs = self._split(self.items[:], [])
            queued = sum(run.ops for run in runs if thread in (None, run.thread))
            return (thread or self).sent_ops + queued

    def ops_of_others(self) -> int:
        """By all threads but this one."""
        with self._channel.writing.lock:
            thread = self._threads.current()
            runs = self._split(self.items[:], [])
            queued = sum(run.ops for run in runs if run.thread is not thread)
            return self.sent_ops - thread.sent_ops + queued

    def _set_flush_at(self, count: int) -> None:
        self.flush_at = 1 if self._after_op or self._resting else count
        if self._connection.ended:
            self.flush_at = 0

    def stop(self) -> None:
        """The connection has ended."""
        self.flush_at = 0
        self._wake.ring()

    def _check(self) -> None:
        if self._connection.ended:
            self._discard()
            self._connection.check()

    def _discard(self) -> None:
        taken = self.items[:]
        del self.items[: len(taken)]
        for item in taken:
            if type(item) is HandleRef:
                live.pop(item.handle, None)

    def _has_room(self) -> bool:
        return (
            self.sent_commands - self._connection.confirmed_commands < WINDOW_COMMANDS
            and self._sent_bytes - self._connection.confirmed_bytes < WINDOW_BYTES
        )

    def _flush_when_room(self, last: Op | None = None, blob: Buffer = b"") -> None:
        if not self._has_room():
            with waits.waiting("backpressure"):
                self._connection.wait_until(self._has_room)
        self.flush(last, blob)

    def flush(self, last: Op | None = None, blob: Buffer = b"") -> None:
        self._check()
        if self.items or last:
            self._channel.writing.run(self._send_batch, last, blob)
        if self._channel.outbox:
            self._wake.ring()

    def try_flush(self) -> None:
        """The program will queue nothing for a while. This never waits or raises."""
        is_worth_it = self.compressor.is_fast and self._channel.link.sends_cheaply
        if self.items and is_worth_it and self._has_room() and not self._connection.ended:
            self._channel.writing.run(self._send_batch, None, b"")

    def _split(self, items: list[Any], released: list[int]) -> list[_Run]:
        """`released` collects the handles of those that have ended."""
        main, runs = self._threads.main, []
        thread, ops, start = main, 0, 0
        for index, item in enumerate(items):
            if (kind := type(item)) is int:  # The compiled core's frees are ready as they are.
                continue
            if kind is HandleRef:
                released.append(item.handle)
                items[index] = item.handle
                continue
            owner = main
            if kind is list:
                owner, item = item
                items[index], kind = item, type(item)
            if owner is not thread:
                runs += [_Run(thread, items[start:index], ops)] * (index > start)
                thread, ops, start = owner, 0, index
            if kind is tuple:
                ops += 1
            else:
                items[index] = item.command
                ops += item.is_op
        return [*runs, _Run(thread, items[start:], ops)]

    def _send_batch(self, last: Op | None, blob: Buffer) -> None:
        batch, released = self.items[:], list[int]()
        taken = len(batch)
        if last:
            batch.append([self._threads.current(), last])
        if batch:
            runs = self._split(batch, released)
            meta = pickle.dumps([(run.thread.number, run.commands) for run in runs], 5)
            frame = (
                encode(_BATCH, meta, blob)
                if self.compressor.is_fast
                else self._compressed(meta, blob)
            )
            del self.items[:taken]
            self._channel.outbox.append(frame)
            self.sent_commands += len(batch)
            self._sent_bytes += len(meta) + len(blob)
            self._queued_bytes = 0
            for run in runs:
                run.thread.sent_ops += run.ops
                self.sent_ops += run.ops
        self._channel.write()
        for handle in released:
            live.pop(handle, None)

    def _compressed(self, meta: bytes, blob: Buffer) -> list[Buffer]:
        small_meta, small_blob = map(self.compressor.compressed, (meta, blob))
        if blob:
            self.compressor.note_sent(len(small_blob or blob))
        if not (small_meta or small_blob):
            return encode(Kind.BATCH, meta, blob)
        marks = bytes([bool(small_meta), bool(small_blob)])
        return encode(Kind.COMPRESSED, marks + (small_meta or meta), small_blob or blob)

    def _write_backlog(self) -> None:
        self._channel.link.wait_writable(POLL_SECONDS)
        self._channel.writing.run(self._channel.write)

    def _send_on_time(self) -> None:
        """Sends what the program left in the queue, so that work starts while the user thinks."""
        quiet, seen, tick = 0, (0, -1), _TICK_SECONDS
        while not self._connection.ended:
            if self._channel.outbox:
                self._write_backlog()
                continue
            self._wake.wait(_REST_SECONDS if self._resting else tick)
            now = self.sent_commands, len(self.items)
            tick = _BUSY_TICK_SECONDS if now[0] - seen[0] > _BUSY_COMMANDS else _TICK_SECONDS
            is_left = self._resting or perf_counter() > self.flush_by + _TICK_SECONDS
            # Without room the queue is left to fill, which is what makes the program wait.
            if now[1] and is_left and self._has_room():
                self._channel.writing.run(self._send_batch, None, b"")
            quiet = quiet + 1 if now == seen else 0
            seen = now
            if quiet == _TICKS_BEFORE_REST or (quiet > _TICKS_BEFORE_REST and not self._resting):
                quiet, self._resting = 0, True
                self._set_flush_at(1)
