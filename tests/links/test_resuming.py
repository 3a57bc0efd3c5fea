"""A dropped link loses nothing: in memory at every byte, and behind a real sshd."""

import contextlib
import os
import signal
import socket
import stat
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

import remotedev
from remotedev import RemoteDevice, WorkerLost
from remotedev.links import resuming
from remotedev.session.handshake import dial
from remotedev.session.session import Session
from remotedev.tensors import targets
from remotedev.wire import messages
from remotedev.wire.frames import GREETING
from remotedev.wire.sequencing import Strainer, Stream

from .. import servers
from ..support import assert_same, eventually, has_ended, python_command, running, tied_net, train
from .memory import MemoryLink, Wire
from .test_memory import serve, skip_line

pytestmark = pytest.mark.usefixtures("no_gc_callbacks")


class FarSide:
    """A real executor behind one end of a stream, which each new connection takes over."""

    def __init__(self):
        self.inward, self.outward, self.stream = Wire(), Wire(), Stream()
        self.wires, self.lock = {}, threading.Lock()
        self.inward.write([b"\n"])
        threading.Thread(target=serve, args=(self.inward, self.outward), daemon=True).start()
        self.outward.wait_readable(None)
        self.outward.read_into(memoryview(bytearray(len(GREETING))))

    def dial(self, _):
        self.wires = {"up": Wire(), "down": Wire()}
        return MemoryLink(self.relay, **self.wires)

    def relay(self, up, down):
        space, stream = memoryview(bytearray(1 << 16)), self.stream
        with contextlib.suppress(EOFError, OSError), self.lock:
            skip_line(up)
            stream.restart()
            down.write([GREETING])
            while True:
                while stream.outgoing():
                    stream.wrote(down.write(stream.outgoing()))
                if up.wait_readable(0.0005):
                    self.inward.write(stream.feed(space[: up.read_into(space)]))
                if self.outward.wait_readable(0):
                    stream.send(bytes(space[: self.outward.read_into(space)]))


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_cut_at_any_byte_loses_and_repeats_nothing(direction, monkeypatch):
    monkeypatch.setattr("remotedev.links.bootstrap.first_line", lambda *_: b"\n")
    far, runs = FarSide(), []
    monkeypatch.setattr(
        "remotedev.worker.kernels.functions.has_operator",
        lambda _, names: runs.extend(names) or True,
    )
    link = resuming.ResumingLink(far.dial, 30, 30, 30)
    hooks = {"on_end": lambda: None, "recover": lambda *_: None}
    session = Session(dial("memory", link, None, 30, 30), **hooks)
    try:
        before = far.wires[direction].written
        session.ask(messages.HasOperator("aten::add", ["first"]))
        positions = range(far.wires[direction].written - before - 2)
        for position in positions:
            wires = far.wires
            wires[direction].inject("cut", after=position)
            assert session.ask(messages.HasOperator("aten::add", [f"{position:05}"]))
            assert far.wires is not wires
        assert runs == ["first", *(f"{position:05}" for position in positions)]
    finally:
        session.close("closed")
        far.inward.close()


@pytest.fixture
def relay(sshd):
    with contextlib.closing(servers.Relay(sshd.port)) as made:
        yield made


def options_for(sshd, relay):
    alias = f"HostKeyAlias=[127.0.0.1]:{sshd.port}"
    return [*sshd.options, "-p", str(relay.port), "-o", alias]


@contextlib.contextmanager
def behind(sshd, relay, **options):
    options |= {"python": sys.executable, "threads": 1, "ssh_options": options_for(sshd, relay)}
    with remotedev.connect("roaming", "ssh://testbox", **options):
        yield RemoteDevice("roaming")


def socket_of(dev):
    return Path(targets.resolve(dev).session.link.daemon["socket"])


def test_resets_in_the_middle_of_anything(sshd, relay, other, capsys):
    with behind(sshd, relay) as dev:
        expected = train(tied_net().to(dev), dev, 30)
        relay.reset_after = 30_000
        assert_same(train(tied_net().to(dev), dev, 30), expected, rtol=0, atol=0)
        assert relay.reset_after is None
        assert capsys.readouterr().err.count("Reconnecting") == 1

        data = torch.randn(2_000_000)
        for source in data, data.to(other):
            relay.reset_after = 3_000_000
            assert torch.equal(source.to(dev).cpu(), data)
            assert relay.reset_after is None

        count = torch.zeros(1, device=dev)
        threading.Timer(0.3, relay.reset).start()
        assert dev.run(lambda x: [x.add_(1), time.sleep(1)][0], count).item() == 1


@pytest.mark.slow
def test_a_minute_of_silence(sshd, relay):
    with behind(sshd, relay) as dev:
        expected, model = train(tied_net().to(dev), dev, 10), tied_net().to(dev)
        relay.flowing.clear()
        threading.Timer(60, relay.flowing.set).start()
        assert_same(train(model, dev, 10), expected, rtol=0, atol=0)


def test_only_the_same_client_can_resume_and_closing_leaves_nothing(sshd, relay):
    with behind(sshd, relay) as dev:
        path, worker = socket_of(dev), psutil.Process(dev.run(os.getpid))
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
        family = [worker, *worker.parents()[:2]]
        assert not [port for each in family for port in each.net_connections("inet")]
        with socket.socket(socket.AF_UNIX) as stranger, open(os.devnull) as null:
            stranger.connect(str(path))
            socket.send_fds(stranger, [b"guess"], [null.fileno()] * 3)
            assert stranger.recv(1) == b""
        dev.synchronize()
    eventually(lambda: all(has_ended(each.pid) for each in family))
    assert not path.parent.exists()


@pytest.mark.slow
def test_ctrl_c_ends_the_wait_and_an_abandoned_worker_ends_by_itself(sshd, relay):
    with behind(sshd, relay, reconnect=4) as dev:
        path, pid = socket_of(dev), dev.run(os.getpid)
        relay.refuses = True
        relay.reset()
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dev.synchronize()
        with pytest.raises(WorkerLost, match="4 s of redialling failed"):
            dev.synchronize()
        eventually(lambda: has_ended(pid) and not path.parent.exists())


@pytest.mark.slow
def test_a_worker_notices_a_silence_that_its_sshd_does_not(sshd, relay, monkeypatch):
    monkeypatch.setattr(resuming, "_SLACK_SECONDS", 1)
    with behind(sshd, relay, reconnect=1, heartbeat=8) as dev:
        path, pid = socket_of(dev), dev.run(os.getpid)
        relay.flowing.clear()
    eventually(lambda: has_ended(pid) and not path.parent.exists(), 120)


def test_beats_are_strained_out_wherever_they_fall():
    mark, data = b"<beat>\n", b"a<be<<b\n"
    for at in range(len(data) + 1):
        sent = data[:at] + mark * 2 + data[at:]
        for cut in range(len(sent)):
            strainer = Strainer(mark)
            assert strainer.strain(sent[:cut]) + strainer.strain(sent[cut:]) == data


def stay_in_the_next_write():
    """Its supervisor then has no turn to report its death."""
    write = os.writev
    os.writev = lambda *arguments: (write(*arguments), time.sleep(60))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"reconnect": 0}])
def test_a_worker_that_died_in_a_write_says_how(sshd, relay, options):
    with behind(sshd, relay, **options) as dev:
        pid = dev.run(os.getpid)
        dev.run(stay_in_the_next_write)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(WorkerLost, match="SIGKILL"):
            dev.synchronize()


@pytest.mark.slow
@pytest.mark.parametrize("last_call", [os.getpid, stay_in_the_next_write])
def test_a_worker_that_died_during_the_drop_says_how(sshd, relay, last_call):
    with behind(sshd, relay) as dev:
        path, pid = socket_of(dev), dev.run(os.getpid)
        dev.run(last_call)
        relay.refuses = True
        relay.reset()
        os.kill(pid, signal.SIGKILL)
        threading.Timer(1, setattr, (relay, "refuses", False)).start()
        with pytest.raises(WorkerLost, match="SIGKILL"):
            dev.synchronize()
        eventually(lambda: not path.parent.exists())


@pytest.mark.slow
def test_a_stopped_client_keeps_its_worker_and_its_sleep_does_not_count(sshd, relay):
    script = python_command(f"""
        import signal
        options = dict(python=sys.executable, ssh_options={options_for(sshd, relay)})
        remotedev.connect("w", "ssh://testbox", reconnect=2, heartbeat=2, **options)
        x = torch.ones(2, device=RemoteDevice("w"))
        os.kill(os.getpid(), signal.SIGSTOP)
        print(x.tolist())
    """)
    with running(script) as client:
        eventually(lambda: psutil.Process(client.pid).status() == psutil.STATUS_STOPPED)
        time.sleep(10)
        client.send_signal(signal.SIGCONT)
        assert client.communicate(timeout=30) == ("[1.0, 1.0]\n", "")


@pytest.mark.slow
def test_a_launcher_is_run_again_if_asked():
    with remotedev.connect(
        "again", ["sh", "-c", 'cat | "$@"', "sh"], python=sys.executable, reconnect=60
    ):
        x = torch.ones(2, device=RemoteDevice("again"))
        link = targets.resolve(x.device).session.link
        (cat,) = [
            p for p in psutil.Process(link._link._process.pid).children() if p.name() == "cat"
        ]
        cat.kill()
        assert (x + 1).tolist() == [2, 2]


@pytest.mark.parametrize("option", [{"reconnect": -1}, {"reconnect": True}, {"cache": 3}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} is"):
        remotedev.connect("never", [], **option)
