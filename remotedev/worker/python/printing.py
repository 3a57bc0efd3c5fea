"""Forwards what the worker's code prints or warns, and never holds that code up for long."""

import contextlib
import io
import os
import sys
import threading
import warnings
from collections import deque
from typing import Any

from ...doorbell import Doorbell
from ...protocol.values import class_name
from ...wire.messages import Event, Printed, Warned
from .. import jobs
from ..port import LinkEnded, Port

_PATIENCE = 3.0
_MOST_WAITING = 1000


class Printer:
    """Prints travel on the link, so they arrive before the reply to the call that made them.

    If the client has stopped reading, the code goes on, and the latest prints wait for it.
    A job's output goes to descriptor 2 instead, which is the log.
    """

    def __init__(self) -> None:
        self.port: Port | None = None
        self._pid = os.getpid()
        self._waiting: deque[tuple[Port, Event, threading.Lock]] = deque(maxlen=_MOST_WAITING)
        self._dropped = 0
        self._is_stalled = False
        self._logged: set[tuple[str, int]] = set()
        self._work = Doorbell()
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._sender.start()
        for name in ("stdout", "stderr"):
            raw = _Forwarded(self, name)
            stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", line_buffering=True)
            setattr(sys, name, stream)
        warnings.simplefilter("always")  # The client's filters decide.
        warnings.showwarning = self._warn  # type: ignore[assignment]

    def _warn(self, message: Any, category: Any, filename: str, line: int, *_: object) -> None:
        classes = [class_name(kind) for kind in category.__mro__]
        is_sent = self.forward(Warned(classes, str(message), filename, line))
        if not is_sent and (self.port or jobs.unfinished) and (filename, line) not in self._logged:
            self._logged.add((filename, line))
            sys.stderr.write(warnings.formatwarning(message, category, filename, line))

    def forward(self, event: Event) -> bool:
        """False if it belongs in the log."""
        port, thread = self.port, threading.current_thread()
        is_jobs = jobs.unfinished and thread is not threading.main_thread()
        if port is None or is_jobs or os.getpid() != self._pid or port.is_sending():
            return False
        (sent := threading.Lock()).acquire()
        self._dropped += len(self._waiting) == _MOST_WAITING
        self._waiting.append((port, event, sent))
        self._work.ring()
        if not self._is_stalled and thread is not self._sender:
            self._is_stalled = not sent.acquire(timeout=_PATIENCE)
        return True

    def _send_all(self) -> None:
        while True:
            self._work.wait(3600)
            while self._waiting:
                port, event, sent = self._waiting.popleft()
                dropped, self._dropped = self._dropped, 0
                with contextlib.suppress(LinkEnded):
                    if dropped:
                        note = f"remotedev: {dropped} prints were dropped while you were away.\n"
                        port.announce(Printed("stderr", note))
                    port.announce(event)
                sent.release()
            self._is_stalled = False


class _Forwarded(io.RawIOBase):
    def __init__(self, printer: Printer, name: str) -> None:
        self._printer = printer
        self.name = name

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def write(self, data: Any) -> int:
        if self._printer.forward(Printed(self.name, bytes(data).decode(errors="replace"))):
            return len(data)
        return os.write(2, data)
