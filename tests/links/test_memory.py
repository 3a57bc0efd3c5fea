"""A real session and executor over the in-memory link, with a fault at every byte."""

import contextlib

import pytest

from remotedev import WorkerLost
from remotedev.protocol.settings import Follower
from remotedev.session.handshake import dial
from remotedev.session.session import Session
from remotedev.wire import messages
from remotedev.wire.frames import GREETING
from remotedev.worker.executor import Executor
from remotedev.worker.port import LinkEnded, Port
from remotedev.worker.serve import executor_for, greeting

from .memory import MemoryLink, Wire


def skip_line(wire):
    """The worker's source, which this process has."""
    space = memoryview(bytearray(1 << 20))
    while wire.wait_readable(None) and space[wire.read_into(space) - 1] != ord("\n"):
        pass


def serve(up, down):
    skip_line(up)
    port = Port(up, down.write, route=1)
    executor = Executor(port, "memory", Follower())
    down.write([GREETING])
    with contextlib.suppress(LinkEnded):
        port.announce(greeting())
        while True:
            executor.run_next_batch()


@contextlib.contextmanager
def connected(heartbeat=30, read_size=1 << 20):
    wires = {"up": Wire(), "down": Wire(read_size)}
    session = Session(
        dial("memory", MemoryLink(serve, **wires), None, 30, heartbeat),
        on_end=lambda: None,
        recover=lambda *_: None,
    )
    try:
        yield session, wires
    finally:
        session.close("closed")


@pytest.fixture(autouse=True)
def no_source(monkeypatch):
    monkeypatch.setattr("remotedev.links.bootstrap.first_line", lambda *_: b"\n")


def exchange(session):
    return session.ask(messages.HasOperator("aten::add", []))


def test_a_reply_may_come_a_byte_at_a_time():
    with connected(read_size=1) as (session, _):
        assert exchange(session) is True


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("fault", ["cut", "flip"])
def test_a_fault_at_any_byte_is_an_error(direction, fault):
    with connected() as (session, wires):
        before = wires[direction].written
        exchange(session)
        length = wires[direction].written - before
    for position in range(length - 1):  # Handles vary in length by a digit.
        with connected() as (session, wires):
            wires[direction].inject(fault, after=position)
            with pytest.raises(WorkerLost, match="closed" if fault == "cut" else "garbled"):
                exchange(session)


@pytest.mark.parametrize("fault", ["stall", "drop"])
def test_bytes_that_never_come_end_the_wait(fault):
    with connected(heartbeat=0.5) as (session, wires):
        wires["down"].inject(fault, after=30)
        with pytest.raises(WorkerLost, match="no heartbeat"):
            exchange(session)


def test_every_command_and_request_has_one_handler():
    families = messages.Command, messages.Request
    records = {kind for kind in messages.RECORDS.values() if issubclass(kind, families)}
    executor = executor_for(Port(Wire(), Wire().write, route=1), "memory", Follower())
    assert executor.handlers.keys() == records - set(families)
