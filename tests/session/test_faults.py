"""Dying well, and surviving what should be survived. Deadlines here are promises, not speeds."""

import gc
import os
import random
import signal
import sys
import tempfile
import threading
import time

import psutil
import pytest
import torch

import remotedev
from remotedev import RemoteDevice, WorkerLost
from remotedev.tensors import targets
from remotedev.transfer import progress

from .. import servers
from ..support import eventually, has_ended, python_command, require, run_script, running

pytestmark = pytest.mark.usefixtures("no_gc_callbacks")


def after(seconds, action, *args):
    timer = threading.Timer(seconds, action, args)
    timer.start()
    return timer


def test_a_killed_worker_is_reported_and_replaced(reconnect):
    dev = reconnect()
    old, pid = torch.ones(2, device=dev), dev.run(os.getpid)
    dev.run(print, "last words")
    after(0.2, os.kill, pid, signal.SIGKILL)
    start = time.monotonic()
    with pytest.raises(WorkerLost, match=r"(?s)SIGKILL.*last words"):
        dev.run(time.sleep, 60)
    assert time.monotonic() - start < 2.2
    assert torch.zeros(2, device=reconnect()).tolist() == [0, 0]
    with pytest.raises(WorkerLost):
        old.cpu()


@pytest.mark.parametrize("activity", ["upload", "download", "ops"])
def test_every_wait_ends_on_a_lost_worker(reconnect, activity):
    dev = reconnect()
    big, pid = torch.ones(2**25), dev.run(os.getpid)
    x = torch.ones_like(big, device=dev)
    actions = {"upload": lambda: x.copy_(big), "download": x.cpu, "ops": x.neg_}
    after(0.3, os.kill, pid, signal.SIGKILL)
    with pytest.raises(WorkerLost):
        while True:
            actions[activity]()


def with_short_heartbeat(dev, monkeypatch):
    monkeypatch.setattr(targets.resolve(dev).session._connection, "heartbeat", 4)


@pytest.mark.slow
def test_a_frozen_worker_is_lost_and_ended(reconnect, monkeypatch):
    dev = reconnect()
    with_short_heartbeat(dev, monkeypatch)
    os.kill(pid := dev.run(os.getpid), signal.SIGSTOP)
    with pytest.raises(WorkerLost, match="no heartbeat"):
        dev.synchronize()
    eventually(lambda: has_ended(pid))


@pytest.mark.slow
def test_a_call_that_holds_the_gil_is_no_fault(linked, monkeypatch):
    with_short_heartbeat(linked, monkeypatch)
    assert linked.run(lambda: __import__("ctypes").PyDLL(None).sleep(5)) == 0


@pytest.mark.slow
def test_a_cut_link(tmp_path):
    with servers.hosts(2) as (laptop, box), servers.sshd(tmp_path, box.address, box.prefix) as sshd:
        script = python_command("""
            worker = remotedev.connect("box", "ssh://testbox", python=sys.executable, heartbeat=3)
            x = torch.ones(2**24, device=RemoteDevice("box"))
            print(worker.pid, flush=True)
            try:
                while True:
                    x.copy_(x.cpu())
            except remotedev.WorkerLost as error:
                print(error)
        """)
        with running([*laptop.prefix, *script], env=sshd.environment) as client:
            pid = int(client.stdout.readline())
            session = psutil.Process(pid).parent().parent()
            box.unplug()
            assert "the link is cut" in client.communicate(timeout=30)[0]
            assert client.returncode == 0
            assert not has_ended(pid)
            session.kill()  # Our sshd's child, which would wait for TCP to give up.
            eventually(lambda: has_ended(pid))


CLIENTS = {
    "spawn": 'remotedev.spawn("w")',
    "ssh": 'remotedev.connect("w", "ssh://testbox", python=sys.executable)',
}


@pytest.mark.parametrize("link", CLIENTS)
@pytest.mark.slow
def test_a_busy_worker_ends_with_its_killed_client(link, sshd):
    script = python_command(f"""
        import ctypes
        worker = {CLIENTS[link]}
        dev = RemoteDevice("w")
        if os.fork() == 0:  # A child that outlives the client must not keep the link open.
            os._exit(len(sys.stdin.read()))
        dev.run(lambda: [print(os.getpid()), ctypes.PyDLL(None).sleep(600)])
    """)
    with running(script, env=sshd.environment) as client:
        pid = int(client.stdout.readline())
        client.kill()
        eventually(lambda: has_ended(pid))


@pytest.mark.slow
def test_a_stopped_client_keeps_its_session():
    script = python_command("""
        import signal
        remotedev.connect("w", [], python=sys.executable, heartbeat=2)
        x = torch.ones(2, device=RemoteDevice("w"))
        os.kill(os.getpid(), signal.SIGSTOP)
        print(x.tolist())
    """)
    with running(script) as client:
        eventually(lambda: psutil.Process(client.pid).status() == psutil.STATUS_STOPPED)
        time.sleep(4)
        client.send_signal(signal.SIGCONT)
        assert client.communicate(timeout=30)[0] == "[1.0, 1.0]\n"


@pytest.mark.slow
def test_exit_does_not_wait_for_queued_work():
    done = run_script("""
        print(remotedev.spawn("w", threads=1).pid)
        x = torch.ones(4000, 4000, device=RemoteDevice("w"), requires_grad=True)
        for _ in range(1000):
            y = x @ x
    """)
    assert done.stderr == ""
    eventually(lambda: has_ended(int(done.stdout)))


def test_ctrl_c_stops_a_long_call(linked):
    x = torch.ones(2, device=linked)
    after(0.3, os.kill, os.getpid(), signal.SIGINT)
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        linked.run(time.sleep, 600)
    assert time.monotonic() - start < 1.3
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("through", ["run", "method"])
def test_ctrl_c_reaches_the_workers_python(dev, through):
    class Sleeper(torch.nn.Module):
        def sleep(self):
            try:
                time.sleep(600)
            except KeyboardInterrupt:
                self.woken = True

    module = dev.create(Sleeper)
    after(0.3, os.kill, os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        module.sleep() if through == "method" else dev.run(Sleeper.sleep, module)
    assert module.woken


def test_ctrl_c_leaves_queued_ops_to_run_and_a_copy_half_done(dev, monkeypatch):
    x, source = torch.zeros(2**20, device=dev), torch.full((2**20,), 5.0)
    x += 1
    monkeypatch.setattr(progress, "advance", lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        x.copy_(source)
    assert (x[0].item(), x[-1].item()) == (5, 1)


def test_ctrl_c_at_any_moment_leaves_the_session_whole(linked):
    big = torch.arange(1_500_000.0)
    x, w = big.to(linked), torch.ones(4, 4, device=linked, requires_grad=True)
    actions = [x.cpu, lambda: x.copy_(big), lambda: x[1].item(), lambda: (w @ w).sum().backward()]
    actions.append(lambda: linked.run(len, x))
    for action in actions:
        action()
    gc.collect()  # Python drops an interrupt that lands in a finalizer of another test's garbage.
    chance = random.Random(0)
    for action in actions * 20:
        with pytest.raises(KeyboardInterrupt):
            after(chance.uniform(0.002, 0.02), os.kill, os.getpid(), signal.SIGINT)
            while True:
                action()
    assert torch.equal(x.cpu(), big)


@pytest.fixture(params=["alone", "through a master"])
def ssh_options(request, sshd):
    if request.param == "alone":
        yield []
        return
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        shared = ["-S", f"{folder}/master"]
        with running(["ssh", *sshd.options, *shared, "-M", "-N", "testbox"]):
            eventually(lambda: os.path.exists(shared[1]))
            yield shared


@pytest.mark.slow
def test_ctrl_c_in_a_terminal_spares_ssh(sshd, ssh_options):
    import pty

    script = python_command(f"""
        import fcntl, termios
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        remotedev.connect("w", "ssh://testbox", python=sys.executable, ssh_options={ssh_options})
        dev = RemoteDevice("w")
        x = torch.ones(2, device=dev)
        try:
            dev.run(lambda: [print("sleeping"), time.sleep(600)])
        except KeyboardInterrupt:
            print(x.tolist())
    """)
    keyboard, terminal = pty.openpty()
    with running(script, env=sshd.environment, stdin=terminal, start_new_session=True) as client:
        assert client.stdout.readline() == "sleeping\n"
        os.write(keyboard, b"\x03")
        assert client.communicate(timeout=30)[0] == "[1.0, 1.0]\n"


def test_a_signal_handler_may_save_a_checkpoint_during_a_wait(dev):
    x, big, saved = torch.ones(2, device=dev), torch.ones(2500, 2500, device=dev), []
    earlier = signal.signal(signal.SIGUSR1, lambda *_: saved.append(x.tolist()))
    try:
        timer = after(0.1, os.kill, os.getpid(), signal.SIGUSR1)
        assert (big @ big)[0, 0].item() == 2500
        timer.join()
        eventually(lambda: saved == [[1, 1]])
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_a_forked_child_gets_an_error_and_does_no_harm(linked):
    x = torch.ones(2, device=linked) + 1
    if (child := os.fork()) == 0:
        refused = 0
        for use in (x.cpu, lambda: x + 1, x.zero_, linked.synchronize):
            try:
                use()
            except BaseException as error:
                refused += isinstance(error, remotedev.RemoteError) and "forked" in str(error)
        os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
    assert x.tolist() == [2, 2]


@pytest.mark.slow
@pytest.mark.sliced
@pytest.mark.parametrize("gigabytes", [5, 1])
def test_a_huge_tensor_goes_both_ways_in_chunks(gigabytes):
    needed = 2 * gigabytes + 2
    require(psutil.virtual_memory().available > needed * 2**30, f"{needed} GB of free memory")
    run_script(f"""
        import resource
        def peak():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        remotedev.spawn("w")
        dev = RemoteDevice("w")
        before = peak(), dev.run(peak)
        count = {gigabytes} * 2**30 // 8
        source = torch.arange(count)
        x = source.to(dev)
        del source
        back = x.cpu()
        for start in range(0, count, 2**20):
            assert torch.equal(back[start : start + 2**20], torch.arange(start, start + 2**20))
        extra = [now - was - x.nbytes for now, was in zip((peak(), dev.run(peak)), before)]
        assert max(extra) < 256e6, extra
    """)


DAMAGING_LAUNCHER = """
import os, subprocess, sys
direction, damage, *command = sys.argv[1:]
child = subprocess.Popen(command, **{direction: subprocess.PIPE}, bufsize=0)
source, sink = (0, child.stdin.fileno()) if direction == "stdin" else (child.stdout.fileno(), 1)
passed = 0
while data := bytearray(os.read(source, 4096)):
    if passed <= 2_000_000 < passed + len(data):  # Past all that measuring the link may send.
        if damage == "cut":
            break
        data[0:1] = b"" if damage == "drop" else bytes([data[0] ^ 1])
        passed += 1
    passed += os.write(sink, data)
"""


@pytest.mark.parametrize("direction", ["stdin", "stdout"])
@pytest.mark.parametrize("damage", ["flip", "drop", "cut"])
@pytest.mark.slow
def test_a_damaged_stream_ends_the_session(direction, damage):
    launcher = [sys.executable, "-c", DAMAGING_LAUNCHER, direction, damage]
    with remotedev.connect("damaged", launcher, python=sys.executable):
        with pytest.raises(
            WorkerLost, match="garbled" if damage != "cut" else "truncated|status 0"
        ):
            torch.rand(10**6).to(RemoteDevice("damaged")).cpu()
