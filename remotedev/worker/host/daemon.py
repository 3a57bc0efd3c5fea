"""Stands between the links and the supervisor. It keeps the worker while its client redials, and
from one client to the next if it was started with `keep`.

A new connection hands its standard streams over a Unix socket. The worker gets a fresh pipe for
each client over another socket, on which it also says what it holds.
"""

import contextlib
import hmac
import json
import os
import select
import signal
import socket
import sys
import time
from typing import Any, NoReturn

from ...wire.frames import GREETING
from . import sockets
from .client import Client, read
from .malloc import keep_freed_memory

_LOG_BYTES = 1 << 20
_TAIL_BYTES = 4000
_STOPPING_SECONDS = 5.0  # For a connected client to learn of it.
_FIRST_CLIENT_SECONDS = 30.0


def become_daemon(options: dict[str, Any], named: sockets.Listener | None) -> None:
    """Returns in a child, whose standard streams lead to the daemon.

    With `named`, every client comes through that socket. Otherwise the only one is on our streams.
    """
    with contextlib.suppress(PermissionError):  # The end of a local launcher must not be ours.
        os.setsid()
    source, control = (end.detach() for end in socket.socketpair())
    (from_worker, sink), (errors, error_sink) = os.pipe(), os.pipe()
    pid = os.fork()
    if pid == 0:
        for number, descriptor in enumerate((source, sink, error_sink)):
            os.dup2(descriptor, number)
        if named:
            named.disown()
    for descriptor in source, sink, error_sink, *([control, from_worker, errors] * (pid == 0)):
        os.close(descriptor)
    if pid:
        _Daemon(options, named, pid, (control, from_worker, errors)).serve()


class _Daemon:
    def __init__(
        self, options: dict[str, Any], named: sockets.Listener | None, pid: int, worker: Any
    ) -> None:
        self._options, self._named, self._supervisor = options, named, pid
        self._exit_status: int | None = None
        self._control = socket.socket(fileno=worker[0])
        self._from_worker, self._worker_errors = worker[1:]
        self._open = set(worker)  # Those of the three that have not ended.
        self._keep = options["daemon"]["keep"]
        self._client: Client | None = None
        self._rejoining: sockets.Listener | None = None  # Where that client redials.
        self._clients = 0
        self._status: dict[str, Any] = {"pid": 0, "jobs": 0, "kept": []}
        self._unread_status = b""
        self._log, self._logged = bytearray(), 0
        self._started_at = time.monotonic()
        self._busy_at = self._started_at + _FIRST_CLIENT_SECONDS
        self._ends_at = float("inf")
        self._was_stopped = False

    def serve(self) -> NoReturn:
        for ignored in (signal.SIGINT, signal.SIGHUP):
            signal.signal(ignored, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        keep_freed_memory()  # Or else each read would map its memory afresh.
        try:
            os.read(self._from_worker, len(GREETING))  # Each connection gets its own.
            for descriptor in self._from_worker, self._worker_errors:
                os.set_blocking(descriptor, False)
            if not self._named:
                self._admit(self._options, [os.dup(number) for number in range(3)])
            for number in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), number)
            while not self._is_over():
                self._turn()
        finally:
            for listener in filter(None, (self._named, self._rejoining)):
                listener.remove()
            self._release_worker()
            os._exit(self._reap())

    def _release_worker(self) -> None:
        """The supervisor then ends it."""
        if self._client:
            self._client.release_worker()
        self._open.discard(self._control.fileno())
        self._control.close()

    def _reap(self) -> int:
        """The exit status. Until the worker has ended, what it writes must not block it."""
        while self._exit_status is None:
            if (ended := os.waitpid(self._supervisor, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(ended[1])
                self._exit_status = code if code >= 0 else 128 - code
            for descriptor in select.select(list(self._open), [], [], 0 if ended[0] else 0.02)[0]:
                data = self._take(descriptor)
                self._note(data if descriptor == self._worker_errors else b"")
        return self._exit_status

    @property
    def _is_dead(self) -> bool:
        return self._from_worker not in self._open

    def _is_over(self) -> bool:
        now, client = time.monotonic(), self._client
        if client or (self._status["jobs"] and not self._is_dead):
            self._busy_at = now
        if client and client.is_gone:
            if not self._named or (self._is_dead and client.has_left):
                return True
            self._dismiss()
        elif client:
            is_told = self._is_dead and client.is_connected and not client.stream.unconfirmed_bytes
            return is_told or now >= self._ends_at
        # One that died alone stays for its time, so that its log can be read.
        never_ran = self._is_dead and self._clients and not self._status["pid"]
        return never_ran or self._ends_at < float("inf") or now - self._busy_at >= self._keep

    def _turn(self) -> None:
        client = self._client
        readers, writers = client.pump() if client else ([], [])
        readers += self._open - ({self._from_worker} if client and not client.has_room else set())
        listeners = [each.socket for each in (self._rejoining, self._named) if each]
        readers += [each.fileno() for each in listeners]
        ready = select.select(readers, writers, [], self._options["beat_seconds"])[0]
        if self._control.fileno() in ready:
            self._hear_status(self._take(self._control.fileno()))
        if self._worker_errors in ready:
            self._note(self._take(self._worker_errors))
        data = self._take(self._from_worker) if self._from_worker in ready else b""
        if client:
            client.send(data)
            if self._is_dead:
                client.stream.finish(self._reap())
            client.listen(ready)
        if called := [each for each in listeners if each.fileno() in ready]:
            self._accept(called[0])

    def _take(self, descriptor: int) -> bytes:
        if (data := read(descriptor)) == b"":
            self._open.discard(descriptor)
        return data or b""

    def _hear_status(self, data: bytes) -> None:
        *lines, self._unread_status = (self._unread_status + data).split(b"\n")
        if lines:
            self._status = json.loads(lines[-1])

    def _note(self, output: bytes) -> None:
        self._log += output
        self._logged += len(output)
        del self._log[:-_LOG_BYTES]
        if self._client:
            self._client.show(output)

    # Clients

    def _admit(self, options: dict[str, Any], connection: list[int]) -> None:
        self._dismiss()
        source, sink = os.pipe()
        mark = os.urandom(16).hex() if self._clients else ""
        self._clients += 1
        self._keep = options["daemon"]["keep"]
        self._client = Client(options, sink, mark.encode())
        self._client.attach(connection)
        with contextlib.suppress(OSError):  # The worker's own output says why it has ended.
            sockets.send(self._control, options | {"mark": mark}, [source])
        os.close(source)
        try:
            self._rejoining = sockets.Listener(options["daemon"]["socket"])
        except OSError as error:
            self._note(f"remotedev: this worker cannot outlive its link: {error}\n".encode())
            self._client.options["seconds"] = 0

    def _dismiss(self) -> None:
        if self._client:
            self._client.close()
        if self._rejoining:
            self._rejoining.remove()
        self._client = self._rejoining = None

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as caller:
            caller.settimeout(2)
            request, descriptors = sockets.receive(caller)
            try:
                answer = self._answer(request, descriptors, caller)
                sockets.send(caller, answer)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)

    def _answer(
        self, request: dict[str, Any], streams: list[int], caller: socket.socket
    ) -> dict[str, Any]:
        def held() -> list[int]:
            """The caller waits until these are closed."""
            return list(map(os.dup, (*streams, caller.fileno())))

        match request:
            case {"verb": "resume", "secret": str(secret)} if self._client and streams[2:]:
                if not hmac.compare_digest(
                    secret.encode(), self._client.options["secret"].encode()
                ):
                    return {}
                self._client.attach(held())
            case {"verb": "attach"} if self._named and streams[2:]:
                if self._is_dead and self._clients:
                    self._ends_at = 0  # It makes way for a fresh one.
                    tail = self._log[-_TAIL_BYTES:].decode(errors="replace")
                    return {"last_log": tail or "(nothing)"} if not self._was_stopped else {}
                if self._ends_at < float("inf"):
                    return {}
                if refusal := self._refusal(request):
                    return refusal
                self._admit(request["options"], held())
            case {"verb": "stop"}:
                held()  # Until this process ends.
                self._note(b"remotedev: this worker was ended by `remotedev stop`.\n")
                self._ends_at = time.monotonic() + _STOPPING_SECONDS
                self._was_stopped = True
                self._release_worker()
            case {"verb": "log", "start": int(start)}:
                unseen = self._log[max(0, len(self._log) - (self._logged - start)) :]
                return {"text": unseen.decode("latin-1"), "end": self._logged}
            case _:
                return self._description()
        return {"wait": True}

    def _refusal(self, request: dict[str, Any]) -> dict[str, Any]:
        ours, theirs = self._options["daemon"], request["options"]["daemon"]
        if request["version"] != ours["version"]:
            return {
                "refused": f"it was started by remotedev {ours['version']}, and this is "
                f"{request['version']}. Attach with that version"
            }
        if theirs["python"] != ours["python"]:
            return {
                "refused": f"it was started with python={ours['python']!r}, and you ask for "
                f"{theirs['python']!r}. Attach with the same"
            }
        if names := [name for name, text in theirs["env"].items() if ours["env"].get(name) != text]:
            return {
                "refused": f"it was not started with your env's {', '.join(names)}. "
                "Attach with the same env"
            }
        if self._client and self._client.is_connected and not self._client.has_left:
            owner = self._client.options["client"]
            return {"refused": f"it is in use by {owner}. Close that client", "may_pass": True}
        return {}

    def _description(self) -> dict[str, Any]:
        client, now = self._client, time.monotonic()
        if self._is_dead:
            state = "dead"
        elif client:
            state = "connected" if client.is_connected else "link down"
        else:
            state = "running" if self._status["jobs"] else "idle"
        return self._status | {
            "daemon": os.getpid(),
            "name": self._options["name"],
            "home": sockets.home(),
            "state": state,
            "age": now - self._started_at,
        }
