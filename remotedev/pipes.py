"""What both ends do to their pipes. Its source is also sent to the worker."""

import contextlib
import fcntl
import os
import select
import time


def is_ready(descriptor: int, event: int, timeout: float | None, spin: float = 0) -> bool:
    """For `spin` seconds it looks without sleeping: waking a core takes longer than an op."""
    # A new object each time, because a signal handler may wait while this wait is in progress.
    poller = select.poll()
    poller.register(descriptor, event)
    deadline = time.perf_counter() + spin
    while time.perf_counter() < deadline:
        if poller.poll(0):
            return True
        os.sched_yield()
    return bool(poller.poll(None if timeout is None else timeout * 1000))


def widen(descriptor: int) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Only Linux pipes can be resized.
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 1 << 20)
