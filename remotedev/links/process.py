"""A link over the standard streams of a child process: Python itself, ssh or another launcher."""

import contextlib
import os
import select
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping

from .. import pipes
from ..wire.frames import Buffer
from . import terminal
from .base import Link

# It beats once it has read a line, and says goodbye when its input ends. The pipe may be full.
_WATCHDOG = """
if read -r seconds mark; then
    while :; do printf '%s\\n' "$mark"; sleep "$seconds" >/dev/null; done &
    read _
    kill $!
fi
until printf %s "$0"; do sleep 0.2; done
"""


class ProcessLink(Link):
    worker_spin = 0.005  # Longer than a batch takes to fill.

    def __init__(
        self,
        command: list[str],
        description: str,
        *,
        environment: Mapping[str, str] | None = None,
        keep_terminal: bool = False,
        is_shared: bool = False,
        path: list[str] | None = None,
        restart_line: bytes | None = None,
        goodbye: bytes | None = None,
    ) -> None:
        """`goodbye` is written to the link when it is closed, even by this process's death.

        `is_shared` says that the command's children may carry the user's other sessions.
        """
        self.description = description
        self.path = path
        self.restart_line = restart_line
        self._command = command
        self._environment = environment
        self._keep_terminal = keep_terminal
        self._owns_group = not (keep_terminal or is_shared)
        self._may_prompt = False
        self._goodbye = goodbye
        self._watchdog: subprocess.Popen[bytes] | None = None
        self.is_far = path is None

    def start(self, on_output: Callable[[bytes], None]) -> None:
        command = self._command
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            if self._keep_terminal:
                self._may_prompt = not terminal.is_asking_for_a_secret()
                # It can prompt for a password only from our process group, where Ctrl-C would kill
                # it. Ignoring the signal is not enough: with ControlMaster, ssh sets a handler.
                command = ["/bin/sh", "-c", 'trap "" INT HUP TSTP; exec "$@"', "sh", *command]
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP})
            self._process = process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self._environment,
                start_new_session=not self._keep_terminal,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        streams = filter(None, (process.stdin, process.stdout, process.stderr))
        self._input, self._output, self._errors = (stream.fileno() for stream in streams)
        for descriptor in (self._input, self._output):
            os.set_blocking(descriptor, False)
            pipes.widen(descriptor)

        if self._goodbye:
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, self._goodbye],
                stdin=subprocess.PIPE,
                stdout=self._input,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

        def forward_errors() -> None:
            while data := os.read(self._errors, 1 << 16):
                on_output(data)

        self._forwarder = threading.Thread(target=forward_errors, daemon=True, name="remotedev-err")
        self._forwarder.start()

    def start_beats(self, mark: str, seconds: float) -> None:
        if self._watchdog and self._watchdog.stdin:
            with contextlib.suppress(OSError, ValueError):  # It has been closed.
                os.write(self._watchdog.stdin.fileno(), f"{seconds:.2f} {mark}".encode())

    def write(self, buffers: list[Buffer]) -> int:
        try:
            return os.writev(self._input, buffers[:512])
        except BlockingIOError:
            return 0

    def wait_writable(self, timeout: float) -> None:
        pipes.is_ready(self._input, select.POLLOUT, timeout)

    def wait_readable(self, timeout: float, spin: float = 0) -> bool:
        # A dead launcher's children can hold the stream open.
        ready = pipes.is_ready(self._output, select.POLLIN, timeout, spin)
        return ready or (timeout > 0 and self._was_killed())

    def _was_killed(self) -> bool:
        return (self._process.poll() or 0) < 0

    def read_into(self, buffer: memoryview) -> int:
        try:
            count = os.readv(self._output, [buffer])
        except BlockingIOError:
            if not self._was_killed():
                return 0
            count = 0
        if not count:
            raise EOFError
        self._may_prompt = False
        return count

    def is_prompting(self) -> bool:
        is_logging_in = self._may_prompt and self._process.poll() is None
        return is_logging_in and terminal.is_asking_for_a_secret()

    def _end_prompt(self) -> None:
        if self.is_prompting():
            terminal.end_prompt(self._process.pid)

    def exit_status(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        self._forwarder.join(0.2)
        return self._process.returncode

    def close(self, patience: float) -> None:
        self._end_prompt()
        self._release(self._input)
        self._release_watchdog()
        for ending in (signal.SIGTERM, signal.SIGKILL, None):
            try:
                self._process.wait(patience)
                break
            except subprocess.TimeoutExpired:
                patience = 0.5
                if ending:
                    self._process.send_signal(ending)
        self._release(self._output)
        self._forwarder.join(0.2)
        self._end_watchdog()

    def abort(self) -> None:
        self._end_prompt()
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                (os.killpg if self._owns_group else os.kill)(self._process.pid, signal.SIGKILL)
        self._end_watchdog()
        self.close(0.5)

    def _release_watchdog(self) -> None:
        if self._watchdog and self._watchdog.stdin:
            self._watchdog.stdin.close()

    def _end_watchdog(self) -> None:
        if self._watchdog and self._watchdog.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.wait()

    def disown(self) -> None:
        self._release_watchdog()
        if self._watchdog:
            self._watchdog.returncode = 0
        for descriptor in (self._input, self._output, self._errors):
            self._release(descriptor)
        self._process.returncode = 0  # It is the parent's to reap.

    def _release(self, descriptor: int) -> None:
        # The number stays ours: another thread may be about to use it, and must not hit a new file.
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, descriptor, inheritable=False)
        os.close(null)

    def __del__(self) -> None:
        if process := getattr(self, "_process", None):
            for stream in (process.stdin, process.stdout, process.stderr):
                stream.close()
