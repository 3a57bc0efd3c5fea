"""The user's terminal, on which ssh asks for passwords."""

import contextlib
import os
import signal
import subprocess
import termios
from collections.abc import Iterator

_LOCAL_MODES = 3  # Their place in what `tcgetattr` returns.


@contextlib.contextmanager
def _opened() -> Iterator[int]:
    descriptor = os.open("/dev/tty", os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def exists() -> bool:
    with contextlib.suppress(OSError), _opened():
        return True
    return False


def is_asking_for_a_secret() -> bool:
    """A line editor also turns echo off, but does not read whole lines."""
    with contextlib.suppress(OSError, termios.error), _opened() as terminal:
        modes = termios.tcgetattr(terminal)[_LOCAL_MODES] & (termios.ECHO | termios.ICANON)
        return bool(modes == termios.ICANON and os.tcgetpgrp(terminal) == os.getpgrp())
    return False


def end_prompt(pid: int) -> None:
    """Kill a launcher that is asking for a secret, and put the terminal back."""
    for each in _family(pid):  # The one that asks may be a jump host's ssh.
        with contextlib.suppress(OSError):
            os.kill(each, signal.SIGKILL)
    with contextlib.suppress(OSError, termios.error), _opened() as terminal:
        settings = termios.tcgetattr(terminal)
        settings[_LOCAL_MODES] |= termios.ECHO
        termios.tcsetattr(terminal, termios.TCSAFLUSH, settings)  # Drops a half-typed secret.


def _family(pid: int) -> list[int]:
    family = [pid]
    with contextlib.suppress(OSError, ValueError):
        listed = subprocess.run(["ps", "-A", "-o", "pid=", "-o", "ppid="], capture_output=True)
        pairs = [tuple(map(int, line.split())) for line in listed.stdout.splitlines()]
        for member in family:
            family.extend(child for child, parent in pairs if parent == member)
    return family
