"""The worker's main loop: a fresh executor for each of its clients, one after another."""

import atexit
import contextlib
import faulthandler
import gc
import os
import platform
import select
import socket
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .. import pipes
from ..protocol.internals import torch_version_problem
from ..wire.keeping import ChooseGpu, WatchJob
from ..wire.messages import AddSources, CannotStart, Hello, SeedAll
from . import jobs
from .core import core
from .device import choosing, devices
from .executor import Executor
from .host import machine, sockets
from .host.malloc import keep_freed_memory
from .host.output import Output
from .kernels import triton_names
from .port import LinkEnded, Port
from .python import kept, sharing
from .python.printing import Printer
from .transfer.uploads import staging

_LOGOUT = (
    "this host ends a user's processes at logout (KillUserProcesses), so keep= cannot keep the "
    "worker. Run `loginctl enable-linger` there, and connect through the launcher "
    '["ssh", HOST, "systemd-run", "--user", "--scope", "--quiet"]. Or ask to be added to '
    "KillExcludeUsers in logind.conf."
)
_CRASHED = (
    "the kept worker {!r} crashed while it had no client, so its jobs and its dev.kept are gone. "
    "This is a new one. Its log ended with:\n{}"
)


class _Pipe:
    def __init__(self, descriptor: int, spin_seconds: float) -> None:
        self._descriptor = descriptor
        self._spin_seconds = spin_seconds

    def __del__(self) -> None:
        os.close(self._descriptor)  # Only now can no thread be watching it.

    def wait_readable(self, timeout: float | None) -> bool:
        spin = self._spin_seconds if timeout is None else 0
        return pipes.is_ready(self._descriptor, select.POLLIN, timeout, spin)

    def read_into(self, buffer: memoryview) -> int:
        if count := os.readv(self._descriptor, [buffer]):
            return count
        raise EOFError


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
    keep_freed_memory()
    core.start()
    settings, printer, variables = sharing.Settings(), Printer(), dict(os.environ)
    gc.freeze()  # Each full collection would otherwise walk all of torch.
    gc.enable()
    clients = _clients(source, output) if options["daemon"] else [(source, options)]
    for descriptor, wishes in clients:
        if wishes.get("mark"):  # It is not the first.
            jobs.in_turn(torch.seed)
        if wishes.get("mark") and not jobs.unfinished:
            os.environ.clear()
            os.environ.update(variables)
        is_sound = _serve_client(descriptor, output, wishes, settings, printer)
        if not (is_sound and wishes["daemon"].get("keep")):
            break
        gc.collect()
        torch.cuda.empty_cache()
    kept.values.clear()
    atexit._run_exitfuncs()


def _clients(source: int, output: Output) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each one's pipe and options, as the daemon sends them."""
    daemon = socket.socket(fileno=source)

    def tell(status: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # It is ending us.
            sockets.send(daemon, status)

    kept.observers.append(tell)
    kept.report()
    while True:
        try:
            options, [descriptor] = sockets.receive(daemon)
        except OSError:
            return
        if options["mark"]:
            output.write([options["mark"].encode()])
        yield descriptor, options


def executor_for(port: Port, name: str, settings: sharing.Settings) -> Executor:
    # A new follower would take the last client's settings for the worker's own.
    executor = Executor(port, name, settings)

    def watch(command: WatchJob) -> None:
        def reply(_: object) -> None:
            with contextlib.suppress(LinkEnded):
                port.reply(command.ticket, None)

        executor.table[command.job][0].ended.add_done_callback(reply)

    calls = executor.calls
    calls.settings = settings
    executor.handlers[AddSources] = lambda command: calls.sources.add(command.sources)
    executor.handlers[SeedAll] = lambda c: jobs.in_turn(lambda: torch.manual_seed(c.seed))
    executor.handlers[WatchJob] = watch
    executor.handlers[ChooseGpu] = lambda _: (choosing.freest_gpu(),)
    return executor


def _serve_client(
    source: int,
    output: Output,
    options: dict[str, Any],
    settings: sharing.Settings,
    printer: Printer,
) -> bool:
    """Returns whether the worker is fit for another."""
    if options["threads"]:
        torch.set_num_threads(options["threads"])
    pipe = _Pipe(source, options["spin_seconds"])
    port = Port(pipe, output.write, options["route"], staging.allocate)
    port.watch_for_interrupts()
    executor = executor_for(port, options["name"], settings)
    printer.port = port
    try:
        port.announce(greeting())
        if options["daemon"].get("keep") and machine.ends_at_logout():
            warnings.warn(_LOGOUT, RuntimeWarning, stacklevel=1)
        if log := options.get("last_log"):
            warnings.warn(_CRASHED.format(options["name"], log), RuntimeWarning, stacklevel=1)
        while True:
            with sharing.guarding(settings) if jobs.unfinished else contextlib.nullcontext():
                executor.run_next_batch()
    except LinkEnded:
        printer.port = None
        port.close()
        # The user's objects get to close their files, without torch's slow teardown.
        executor.close()
        executor.handlers.clear()
        port.handlers.clear()
    return not port.has_given_up
