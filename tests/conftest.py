import gc
import os
import signal
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

import remotedev
from remotedev import RemoteDevice
from remotedev.native.choice import core
from remotedev.protocol.toolchain import is_turned_off
from remotedev.worker import core as worker_core

from . import servers
from .support import ROOT, rpc_environment, running, uninstall_triton

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", YOLO_OFFLINE="true")
os.environ["YOLO_CONFIG_DIR"] = str(ROOT / "build")
(ROOT / "build").mkdir(exist_ok=True)
torch.set_num_threads(1)
# Built now, so that no child process announces a build, and workers have theirs from the start.
with ThreadPoolExecutor() as pool:
    building = pool.submit(lambda: is_turned_off() or worker_core.build().run())
    core()
    building.result()
# A shell starts background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case of each sweep")
    parser.addoption("--samples", type=int, help="how many samples of each case to compare")
    parser.addoption("--worker-python", help="another interpreter for the `dev` fixture's worker")
    parser.addoption("--as-cuda", action="store_true", help="run in CUDA mode")
    parser.addoption("--no-triton", action="store_true", help="run as a client that has no Triton")
    parser.addoption("--list-files-in", help="append each file in which a test passed to this one")


def pytest_sessionstart(session):
    if session.config.getoption("--no-triton"):
        uninstall_triton()
        remotedev.spawn("interpreter", threads=1, env={"TRITON_INTERPRET": "1"})


@pytest.fixture(scope="session", autouse=True)
def device_type(request):
    """It waits until torch's test data is imported, which would look for a GPU."""
    if request.config.getoption("--as-cuda"):
        remotedev.spawn("other", threads=1)
        remotedev.as_cuda("other/cpu")
        torch.remote = torch.cuda  # So that each test asks the module of its own mode.
        torch.cuda.Graph = torch.cuda.CUDAGraph


def suits_cuda_mode(item):
    """Whether it uses a device of this process, and one that can be called "cuda"."""
    fixtures = item.fixturenames
    is_remote = "nested" in fixtures or item.get_closest_marker("remote_mode")
    return "other" in fixtures and not is_remote


def slice_of(cases):
    return cases[-1:] if cases[0].get_closest_marker("sliced") else cases


def pytest_collection_modifyitems(config, items):
    if as_cuda := config.getoption("--as-cuda"):
        items[:] = filter(suits_cuda_mode, items)
    if not config.getoption("--full"):
        cases = defaultdict(list)
        for item in items:
            cases[item.function].append(item)
        kept = {item for each in cases.values() for item in slice_of(each)}
        items[:] = [item for item in items if item in kept][:: 7 if as_cuda else 1]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--list-files-in"):
        with open(path, "a") as file:
            passed = terminalreporter.stats.get("passed", [])
            file.writelines({f"{report.fspath}\n" for report in passed})


def pytest_collection_finish():
    gc.freeze()  # Torch's test data is a million objects, which each late error would search.


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    with servers.sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture(scope="session")
def rpc_world(tmp_path_factory):
    """This process, with the peers "peer1" and "peer2"."""
    from torch.distributed import rpc

    environment = rpc_environment() | {"OMP_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1"}
    log = tmp_path_factory.mktemp("peers") / "log"
    with ExitStack() as stack:
        peers, errors = [], stack.enter_context(log.open("a"))
        for rank in (1, 2):
            command = [sys.executable, "-m", "remotedev", "worker", "--name", f"peer{rank}"]
            command += ["--rank", str(rank), "--world-size", "3"]
            started = running(command, env=environment, stderr=errors)
            peers.append(stack.enter_context(started))
        with mock.patch.dict(os.environ, environment):
            options = rpc.TensorPipeRpcBackendOptions(_transports=["uv"])
            rpc.init_rpc("client", rank=0, world_size=3, rpc_backend_options=options)
        yield
        assert [peer.poll() for peer in peers] == [None, None], log.read_text()
        rpc.shutdown()
        assert [peer.wait(60) for peer in peers] == [0, 0], log.read_text()


@pytest.fixture
def no_gc_callbacks():
    """Hypothesis leaves one behind, and a KeyboardInterrupt that lands in it is lost."""
    earlier, gc.callbacks[:] = gc.callbacks[:], []
    yield
    gc.callbacks[:] = earlier


def spawned(name):
    remotedev.spawn(name, threads=1)
    return RemoteDevice(name)


def settled(dev):
    """No test may leave an error for the next one."""
    yield dev
    try:
        dev.synchronize()
    except remotedev.WorkerLost:
        pass


@pytest.fixture
def other():
    yield from settled(spawned("other"))


@pytest.fixture
def dev(request, other):
    """A spawned worker. Its index is never 0, which torch treats better than the rest."""
    if python := request.config.getoption("--worker-python"):
        remotedev.connect("mixed", [], python=python, threads=1, timeout=300)
    yield from settled(RemoteDevice("mixed") if python else spawned("main"))


@pytest.fixture(params=["spawn", "ssh", "rpc"])
def reconnect(request, other):
    """A function that gives the device at the end of each kind of link."""
    if request.param == "rpc":
        request.getfixturevalue("rpc_world")
        return lambda: RemoteDevice("peer1/cpu")
    if request.param == "spawn":
        return lambda: spawned("main")
    options = request.getfixturevalue("sshd").options

    def over_ssh():
        remotedev.connect(
            "box", "ssh://testbox", python=sys.executable, threads=1, ssh_options=options
        )
        return RemoteDevice("box/cpu")

    return over_ssh


@pytest.fixture
def linked(reconnect):
    yield from settled(reconnect())


@pytest.fixture
def nested(other):
    """A device that is not its worker's CPU: the worker has a remote device of its own."""

    def give_it_a_device():
        import remotedev

        remotedev.spawn("inner", threads=1)
        remotedev.RemoteDevice("inner")

    spawned("outer").run(give_it_a_device)
    yield from settled(RemoteDevice("outer/remote:0"))


@pytest.fixture(params=["nested", pytest.param("cuda", marks=pytest.mark.gpu)])
def accelerator(request, monkeypatch):
    if request.param == "nested":
        return request.getfixturevalue("nested")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    remotedev.spawn("gpu")
    return RemoteDevice("gpu/cuda:0")
