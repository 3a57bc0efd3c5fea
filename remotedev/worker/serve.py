"""The worker's main loop, and the forwarding of what its code prints or warns."""

import atexit
import ctypes
import faulthandler
import gc
import io
import os
import platform
import select
import socket
import sys
import warnings
from typing import Any

import torch

from .. import pipes
from ..protocol.internals import torch_version_problem
from ..protocol.values import class_name
from ..wire.messages import CannotStart, Hello, Printed, Warned
from .device import devices
from .executor import Executor
from .host.output import Output
from .kernels import triton_names
from .port import LinkEnded, Port

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _Pipe:
    def __init__(self, descriptor: int, spin_seconds: float) -> None:
        self._descriptor = descriptor
        self._spin_seconds = spin_seconds

    def wait_readable(self, timeout: float | None) -> bool:
        spin = self._spin_seconds if timeout is None else 0
        return pipes.is_ready(self._descriptor, select.POLLIN, timeout, spin)

    def read_into(self, buffer: memoryview) -> int:
        if count := os.readv(self._descriptor, [buffer]):
            return count
        raise EOFError


class _Forwarded(io.RawIOBase):
    """Prints travel on the link, so they arrive before the reply to the call that made them."""

    def __init__(self, port: Port, name: str) -> None:
        self._port = port
        self._pid = os.getpid()
        self.name = name

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def write(self, data: Any) -> int:
        if os.getpid() != self._pid:
            return os.write(2, data)
        self._port.announce(Printed(self.name, bytes(data).decode(errors="replace")))
        return len(data)


def _forward_output(port: Port) -> None:
    for name in ("stdout", "stderr"):
        raw = _Forwarded(port, name)
        stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", line_buffering=True)
        setattr(sys, name, stream)

    def show(message: object, category: type, filename: str, line: int, *_: object) -> None:
        classes = [class_name(kind) for kind in category.__mro__]
        port.announce(Warned(classes, str(message), filename, line))

    warnings.simplefilter("always")  # The client's filters decide.
    warnings.showwarning = show  # type: ignore[assignment]


def _keep_freed_memory() -> None:
    """Otherwise glibc hands back what a step frees, and the next step faults it all in again."""
    is_tuned = any(
        name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUN")) for name in os.environ
    )
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        # These are the ceilings that it would drift up to by itself.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def greeting() -> Hello:
    return Hello(
        pid=os.getpid(),
        host=socket.gethostname(),
        python=platform.python_version(),
        torch=str(torch.__version__),
        cuda=torch.version.cuda or "",
        byteorder=sys.byteorder,
        devices=devices.available(),
        triton=triton_names.usable_version(devices.available()),
    )


def serve(source: int, output: Output, options: dict[str, Any]) -> None:
    if problem := torch_version_problem():
        return output.announce(CannotStart(sys.executable, str(torch.__version__), problem))
    faulthandler.enable(2)
    _keep_freed_memory()
    if options["threads"]:
        torch.set_num_threads(options["threads"])
    port = Port(_Pipe(source, options["spin_seconds"]), output.write, options["route"])
    port.watch_for_interrupts()
    executor = Executor(port, options["name"])
    gc.freeze()  # Each full collection would otherwise walk all of torch.
    gc.enable()
    try:
        _forward_output(port)
        port.announce(greeting())
        while True:
            executor.run_next_batch()
    except LinkEnded:
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        warnings.showwarning = lambda *_: None
        # The user's objects get to close their files, without torch's slow teardown.
        executor.close()
        atexit._run_exitfuncs()
