"""The worker's parent: it sends heartbeats, reports the exit status and ends an orphaned worker.

It never imports torch and is outside the data path, so a call that holds the worker's GIL for
minutes does not look like a fault.
"""

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from subprocess import Popen
from typing import NoReturn

from ... import pipes
from ...wire.frames import GREETING
from ...wire.messages import Beat, Exited
from .output import Output

_GRACE_SECONDS = 3.0


def supervise(start: Callable[[int, Output], "Popen[bytes]"], beat_seconds: float) -> NoReturn:
    """`start` gets the two halves of the link, and starts the worker in a session of its own."""
    # From here on a print, even one from C, goes to stderr and cannot corrupt the stream.
    source, output = os.dup(0), Output.on(os.dup(1))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    pipes.widen(source)
    pipes.widen(output.descriptor)
    os.write(output.descriptor, GREETING)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    worker = start(source, output)
    _watch(worker.pid, source, output, beat_seconds)


def _watch(pid: int, source: int, output: Output, beat_seconds: float) -> NoReturn:
    running = threading.Event()
    running.set()

    def beat() -> None:
        with contextlib.suppress(OSError):
            while running.wait():
                output.announce(Beat())
                time.sleep(beat_seconds)
        end_worker()

    def watch_client() -> None:
        poller = select.poll()
        poller.register(source, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
        while not poller.poll(0):  # On a Mac, a wait that data has woken misses the hang-up.
            time.sleep(0.25)
        end_worker()

    def end_worker() -> None:
        time.sleep(_GRACE_SECONDS)
        _kill_group(pid)

    def report(code: int) -> None:
        with contextlib.suppress(OSError):
            output.announce(Exited(code))

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: _kill_group(pid))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})  # A launcher may pass that on.
    for job in (beat, watch_client):
        threading.Thread(target=job, daemon=True).start()
    for status in _status_changes(pid):
        (running.set if os.WIFCONTINUED(status) else running.clear)()
    _kill_group(pid)  # Its own children, which may hold the link open.
    code = os.waitstatus_to_exitcode(status)
    # A worker that died inside a write took the token with it, so this may never finish.
    reporter = threading.Thread(target=report, args=(code,), daemon=True)
    reporter.start()
    reporter.join(0.3)
    os._exit(code if code >= 0 else 128 - code)


def _status_changes(pid: int) -> Iterator[int]:
    while True:
        _, status = os.waitpid(pid, os.WUNTRACED | os.WCONTINUED)
        yield status
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            return


def _kill_group(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
