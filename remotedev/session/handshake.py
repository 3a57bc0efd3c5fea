"""Starts a worker over a link, and explains it if that fails."""

import contextlib
import platform
import sys
import time
from collections.abc import Callable, Iterator

from ..errors import ConnectError
from ..links import bootstrap, diagnosis
from ..links.base import Link
from ..wire.keeping import REFUSED
from ..wire.messages import Hello
from .connection import Connection


def dial(
    name: str, link: Link, threads: int | None, timeout: float, heartbeat: float
) -> Connection:
    """Returns once the far side has our source, and is importing torch. This needs no torch."""
    connection = Connection(name, link, timeout, heartbeat)
    channel, deadline = connection.channel, time.monotonic() + timeout
    options = {
        "name": name,
        "route": connection.route,
        "threads": threads,
        "daemon": link.daemon,
        "spin_seconds": link.worker_spin,
        "beat_seconds": min(1.0, heartbeat / 10),
    }
    try:
        link.start(connection.on_output)
    except (OSError, RuntimeError) as error:
        raise ConnectError(f"{_failed(connection)}: {error}") from None
    with _ending_on_error(connection):
        if link.restart_line:
            channel.outbox.append([link.restart_line])
            _await(connection, lambda: bootstrap.RESTARTED in channel.reader.noise, deadline)
        channel.outbox.append([bootstrap.first_line(options, link.path)])
        _await(connection, lambda: channel.reader.greeted, deadline)
    connection.seconds_to_start = deadline - time.monotonic()
    return connection


def await_worker(connection: Connection) -> Hello:
    with _ending_on_error(connection):
        _await(connection, lambda: connection.facts, time.monotonic() + connection.seconds_to_start)
        assert connection.facts
        if connection.facts.byteorder != sys.byteorder:
            raise ConnectError(
                f"{_failed(connection)}: its byte order differs from this machine's."
            )
    return connection.facts


def _await(connection: Connection, is_answered: Callable[[], object], deadline: float) -> None:
    channel = connection.channel
    while not is_answered():
        is_echoed = not channel.reader.greeted and diagnosis.is_echo(_output(connection))
        if connection.ended or is_echoed or time.monotonic() > deadline:
            raise ConnectError(f"{_failed(connection)}: {_explain(connection, connection.timeout)}")
        channel.writing.run(channel.write)
        connection.listen_once(0.005 if channel.outbox else 0.05)


def _failed(connection: Connection) -> str:
    return f"could not start worker {connection.name!r} ({connection.channel.link.description})"


@contextlib.contextmanager
def _ending_on_error(connection: Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if connection.end(_failed(connection)):
            connection.channel.link.close(0)
        raise


def _output(connection: Connection) -> str:
    noise = connection.channel.reader.noise.replace(bootstrap.RESTARTED, b"")
    return noise.decode(errors="replace") + connection.output.replace(">>> ", "")


def _explain(connection: Connection, timeout: float) -> str:
    if unfit := connection.unfit:
        if not unfit.torch:
            remedy = f"Install torch there: {diagnosis.SET_UP} {diagnosis.CHOOSE_PYTHON}"
            return f"{unfit.python} cannot import torch ({unfit.problem}). {remedy}"
        import torch

        return (
            f"{unfit.python} has torch {unfit.torch}, and this program has torch "
            f"{torch.__version__} on Python {platform.python_version()}. {unfit.problem} "
            f"{diagnosis.SET_UP}"
        )
    reader, link, output = connection.channel.reader, connection.channel.link, _output(connection)
    if REFUSED in output:
        return output.partition(REFUSED)[2].partition("\n")[0]
    is_ssh = link.description.startswith("ssh://")
    shown = f"\nIts output:\n{text}" if (text := diagnosis.shown(output)) else ""
    if not connection.ended and (reader.greeted or not diagnosis.is_echo(output)):
        step = "Python started but had not loaded torch" if reader.greeted else "nothing answered"
        may_be_gateway = is_ssh and not reader.greeted
        if reader.greeted and link.daemon.get("keep"):
            step += ", or the kept worker was still busy for its last client,"
        hint = f" If plain ssh is quick: {diagnosis.AVOID_GATEWAY}" if may_be_gateway else ""
        return (
            f"timed out: {step} after {timeout:g} s. If the host is slow or has a job queue "
            f"rather than being unreachable, pass a longer timeout.{hint}{shown}"
        )
    status = link.exit_status() if is_ssh and connection.ended else None
    cause = None if reader.greeted else diagnosis.cause(output, status)
    return f"{cause or 'it ended before it was ready: ' + connection.cause_of_end + '.'}{shown}"
