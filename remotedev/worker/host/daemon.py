"""Stands between a link and the supervisor, and keeps the worker while its client redials.

A new connection hands its standard streams over a Unix socket, with a secret.
"""

import contextlib
import hmac
import os
import select
import signal
import socket
import sys
import time
from collections import deque
from typing import Any, NoReturn

from ... import pipes
from ...wire.frames import GREETING, BadFrame, Buffer, unwritten
from ...wire.sequencing import GOODBYE, Stream

_space = memoryview(bytearray(1 << 18))  # `os.read` would map this much afresh for each call.
_MOST_UNCONFIRMED = 16 << 20
_MOST_ERROR_BYTES = 1 << 20


def become_daemon(options: dict[str, Any], beat_seconds: float) -> None:
    """Returns in a child, whose standard streams lead to the daemon."""
    with contextlib.suppress(PermissionError):  # The end of a local launcher must not be ours.
        os.setsid()
    (source, to_worker), (from_worker, sink), (errors, error_sink) = os.pipe(), os.pipe(), os.pipe()
    pid = os.fork()
    if pid == 0:
        for number, descriptor in enumerate((source, sink, error_sink)):
            os.dup2(descriptor, number)
    for descriptor in source, sink, error_sink, *([to_worker, from_worker, errors] * (pid == 0)):
        os.close(descriptor)
    if pid:
        _Daemon(options, beat_seconds, (to_worker, from_worker, errors)).serve(pid)


def _read(descriptor: int) -> bytes | None:
    """Empty at the end of the stream, and None if nothing is there yet."""
    try:
        return bytes(_space[: os.readv(descriptor, [_space])])
    except BlockingIOError:
        return None
    except OSError:
        return b""


class _Daemon:
    def __init__(self, options: dict[str, Any], beat_seconds: float, worker: Any) -> None:
        self._options, self._beat_seconds = options, beat_seconds
        self._to_worker, self._from_worker, self._worker_errors = worker
        self._stream = Stream()
        self._inbound: deque[Buffer] = deque()  # The client's window bounds it.
        self._errors = b""
        self._connection: list[int] = []  # Its input, output and errors, and who handed them over.
        self._broken: set[int] = set()  # Descriptors that are no longer worth a look.
        self._tail = b""
        self._dropped_at = self._beat_at = 0.0
        self._is_dismissed = False

    def serve(self, pid: int) -> NoReturn:
        for ignored in (signal.SIGINT, signal.SIGHUP):
            signal.signal(ignored, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            with contextlib.ExitStack() as cleanup:
                listener = self._listen(cleanup)
                os.read(self._from_worker, len(GREETING))  # Each connection gets its own.
                for descriptor in self._to_worker, self._from_worker, self._worker_errors:
                    os.set_blocking(descriptor, False)
                self._attach([os.dup(number) for number in range(3)])
                for number in range(3):
                    os.dup2(os.open(os.devnull, os.O_RDWR), number)
                while not self._is_over():
                    self._turn(listener)
        finally:
            os.close(self._to_worker)  # The supervisor now ends the worker.
            os._exit(self._exit_status(pid))

    def _listen(self, cleanup: contextlib.ExitStack) -> socket.socket | None:
        path, listener = self._options["socket"], socket.socket(socket.AF_UNIX)
        try:
            os.mkdir(os.path.dirname(path), 0o700)
            cleanup.callback(os.rmdir, os.path.dirname(path))
            listener.bind(path)
            cleanup.callback(os.unlink, path)
        except OSError as error:
            print(f"remotedev: this worker cannot outlive its link: {error}", file=sys.stderr)
            self._options["seconds"] = 0
            return None
        listener.listen()
        return listener

    def _exit_status(self, pid: int) -> int:
        """Until the worker has ended, what it writes must not block it."""
        self._stream = Stream()
        outputs = {self._from_worker, self._worker_errors}
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            for descriptor in select.select(list(outputs), [], [], 0.02)[0]:
                if (data := _read(descriptor)) == b"":
                    outputs.remove(descriptor)
                elif data and descriptor == self._worker_errors:
                    self._errors += data
            self._write_errors()
        return os.waitstatus_to_exitcode(ended[1]) % 256

    def _is_over(self) -> bool:
        if not self._connection:
            waited = time.monotonic() - self._dropped_at
            return self._is_dismissed or waited >= self._options["seconds"]
        is_silent = self._from_worker in self._broken and not self._stream.unconfirmed_bytes
        return self._is_dismissed or is_silent

    def _attach(self, connection: list[int]) -> None:
        self._detach()
        self._connection, self._tail = connection, b""
        for descriptor in connection[:3]:
            os.set_blocking(descriptor, False)
            pipes.widen(descriptor)
        self._stream.restart()
        self._write(connection[1], [GREETING])

    def _detach(self) -> None:
        self._broken -= set(self._connection)
        while self._connection:
            os.close(self._connection.pop())
        self._dropped_at = time.monotonic()

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as caller:
            caller.settimeout(2)
            secret, descriptors, _, _ = socket.recv_fds(caller, 256, 3)
            if hmac.compare_digest(secret, self._options["secret"].encode()) and descriptors[2:]:
                caller.send(b".")
                return self._attach([*descriptors, caller.detach()])
            for descriptor in descriptors:
                os.close(descriptor)

    def _write(self, descriptor: int, buffers: list[Buffer]) -> int:
        try:
            return os.writev(descriptor, buffers)
        except BlockingIOError:
            return 0
        except OSError:  # A dead client's goodbye may still be on its way.
            self._broken.add(descriptor)
            return 0

    def _write_errors(self) -> None:
        if self._errors and self._connection:
            self._errors = self._errors[self._write(self._connection[2], [self._errors]) :]

    def _turn(self, listener: socket.socket | None) -> None:
        stream, connection = self._stream, self._connection
        if (
            time.monotonic() > self._beat_at
        ):  # Even for a frozen worker, so that it is not the link.
            self._beat_at = time.monotonic() + self._beat_seconds
            stream.beat()
        self._write_errors()
        while connection and stream.outgoing():
            if not (count := self._write(connection[1], stream.outgoing())):
                break
            stream.wrote(count)
        while self._inbound and (count := self._write(self._to_worker, [self._inbound[0]])):
            self._inbound.extendleft(unwritten([self._inbound.popleft()], count))
        readers = [self._worker_errors, *connection[:1], *([listener.fileno()] if listener else [])]
        readers += [self._from_worker] * (stream.unconfirmed_bytes < _MOST_UNCONFIRMED)
        writers = connection[1:2] * bool(stream.outgoing()) + connection[2:3] * bool(self._errors)
        writers += [self._to_worker] * bool(self._inbound)
        watched = [
            [each for each in side if each not in self._broken] for side in (readers, writers)
        ]
        ready = select.select(watched[0], watched[1], [], self._beat_seconds)[0]
        if self._worker_errors in ready and (data := self._take(self._worker_errors)):
            self._errors = (self._errors + data)[-_MOST_ERROR_BYTES:]
        if self._from_worker in ready and (data := self._take(self._from_worker)):
            stream.send(data)
        if self._from_worker in self._broken:
            stream.finish()
        if connection and connection[0] in ready:
            self._hear(_read(connection[0]))
        if listener and listener.fileno() in ready:
            self._accept(listener)

    def _take(self, descriptor: int) -> bytes | None:
        if (data := _read(descriptor)) == b"":
            self._broken.add(descriptor)
        return data

    def _hear(self, data: bytes | None) -> None:
        if data == b"":
            self._is_dismissed = self._tail.endswith(GOODBYE)
            if not self._is_dismissed:
                self._detach()
        elif data:
            self._tail = (self._tail + data[-len(GOODBYE) :])[-len(GOODBYE) :]
            try:
                self._inbound += self._stream.feed(memoryview(data))
            except BadFrame:  # The goodbye is no segment, and nothing else should be here.
                self._is_dismissed = True
