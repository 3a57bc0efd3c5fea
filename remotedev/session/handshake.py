"""Starts a worker over a link, and explains it if that fails."""

import platform
import sys
import time

import torch

from ..errors import ConnectError
from ..links import bootstrap, diagnosis
from ..links.base import Link
from .session import Session


def open_session(
    name: str, link: Link, *, threads: int | None, timeout: float, heartbeat: float
) -> Session:
    session = Session(name, link, heartbeat)
    connection, deadline = session.connection, time.monotonic() + timeout
    failed = f"could not start worker {name!r} ({link.description})"
    try:
        link.start(connection.on_output)
    except (OSError, RuntimeError) as error:
        raise ConnectError(f"{failed}: {error}") from None
    try:
        options = {
            "name": name,
            "route": connection.route,
            "threads": threads,
            "spin_seconds": link.worker_spin,
            "beat_seconds": min(1.0, heartbeat / 10),
        }
        channel = connection.channel
        channel.outbox.append([bootstrap.first_line(options, link.path)])
        while not (connection.facts or connection.ended) and time.monotonic() < deadline:
            channel.writing.run(channel.write)
            connection.listen_once(0.005 if channel.outbox else 0.05)
        if not connection.facts:
            raise ConnectError(f"{failed}: {_explain(session, timeout)}")
        if connection.facts["byteorder"] != sys.byteorder:
            raise ConnectError(f"{failed}: its byte order differs from this machine's.")
    except BaseException:
        if connection.end(failed):
            link.close(0)
        raise
    # The counters describe the user's traffic, not the source that starts a worker.
    channel.messages = channel.bytes_sent = channel.bytes_received = 0
    session.start_threads()
    return session


def _explain(session: Session, timeout: float) -> str:
    connection = session.connection
    if connection.unfit:
        python, version, problem = connection.unfit
        if version is None:
            remedy = f"Install torch there. {diagnosis.CHOOSE_PYTHON}"
            return f"{python} cannot import torch ({problem}). {remedy}"
        return (
            f"{python} has torch {version}, and this program has torch {torch.__version__} on "
            f"Python {platform.python_version()}. {problem}"
        )
    reader = connection.channel.reader
    output = (reader.noise.decode(errors="replace") + connection.output).strip()
    shown = f"\nIts output:\n{output[-2000:]}" if output else ""
    if not connection.ended:
        step = "Python started but had not loaded torch" if reader.greeted else "nothing answered"
        return (
            f"timed out: {step} after {timeout:g} s. If the host is slow or has a job queue "
            f"rather than being unreachable, pass a longer timeout.{shown}"
        )
    cause = None if reader.greeted else diagnosis.cause(connection.output + output)
    return f"{cause or 'it ended before it was ready: ' + connection.cause_of_end + '.'}{shown}"
