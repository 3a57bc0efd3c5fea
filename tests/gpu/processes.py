"""Keeps a process for each side, and replaces one that has crashed, hung or raised."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time

from .requirements import ROOT

NATIVE, *MODES = SIDES = "native", "RemoteDevice", "remotedev run"
_LOG_LINES = 25


class Failure(Exception):
    """A side gave no result."""


class Timeout(Failure):
    pass


class Process:
    def __init__(self, name, device, checks, folder):
        self.name = name
        launcher = ["-m", "remotedev", "run", f"local/{device}"] if name == "remotedev run" else []
        self._command = [sys.executable, *launcher, "-m", "tests.gpu.side", name, device, checks]
        self._log = folder / f"{name}.log"
        self._process = self._connection = None

    @property
    def is_running(self):
        return self._process is not None

    def start(self):
        self._connection, theirs = socket.socketpair()
        # One thread makes a CPU's sums repeat. One hash seed makes torch's samples agree.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*self._command, str(theirs.fileno())],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def send(self, *request):
        with contextlib.suppress(OSError):  # It has died, which `receive` reports.
            self._connection.sendall(pickle.dumps(request))

    def receive(self, deadline):
        """After any failure the process is stopped, since its device may be ruined."""
        # One side's hang uses up the time of those that are read after it, whose answers are ready.
        self._connection.settimeout(max(0.5, deadline - time.monotonic()))
        try:
            with self._connection.makefile("rb") as stream:
                result, error = pickle.load(stream)
        except TimeoutError:
            self.stop()
            raise Timeout("it gave no answer in time") from None
        except (EOFError, OSError, pickle.UnpicklingError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
            status = self.stop()
            lines = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
            output = "\n".join(line[:200] for line in lines)
            raise Failure(f"its process ended with status {status}\n{output}") from None
        if error:
            self.stop()
            raise Failure(f"it raised {error}")
        return result

    def stop(self):
        """A worker in another process group ends by itself when its client has gone."""
        process, self._process = self._process, None
        if process is None:
            return None
        self._connection.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A driver can hold it for ever.
            process.wait(3)
        return process.returncode
