"""Specs, the device object, and the life of a worker."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch

import remotedev
from remotedev import ConnectError, RemoteDevice, RemoteError, WorkerLost
from remotedev.connecting import specs
from remotedev.native.base import TYPE

from ..support import eventually, has_ended, run_command, run_script


@pytest.mark.parametrize(
    ("text", "worker", "device"),
    [
        ("worker1", "worker1", "cpu"),
        ("worker1/", "worker1", "cpu"),
        (" worker1 / cuda : 1 \n", "worker1", "cuda:1"),
        ("worker1/CUDA:0", "worker1", "cuda:0"),
        ("worker1/cuda0", "worker1", "cuda:0"),
        ("worker1/cuda", "worker1", "cuda:0"),
        ("worker1/cpu:0", "worker1", "cpu"),
        ("Rank: 1/cuda:2", "rank:1", "cuda:2"),
        ("ssh://me@GpuBox:22/cuda:0?python=~/a+b/python", "me@GpuBox:22", "cuda:0"),
        ("ssh://[::1]:2222", "[::1]:2222", "cpu"),
    ],
)
def test_specs_as_people_type_them(text, worker, device):
    assert specs.parse(text)[:2] == (worker, device)


@pytest.mark.parametrize(
    "text", ["", "/cuda:0", "a/b/c", "w/cuda:-1", "w/cuda:x", "a b", "tcp://h"]
)
def test_a_malformed_spec_shows_the_form(text):
    with pytest.raises(ValueError, match="worker1/cuda:0"):
        RemoteDevice(text)


def test_an_unknown_worker_lists_the_known(dev):
    with pytest.raises(ConnectError, match=r"(?s)'nobody'.*main \(spawned\).*remotedev.spawn"):
        RemoteDevice("nobody/cpu")


def test_a_missing_device_lists_what_there_is(dev):
    with pytest.raises(ConnectError, match=r"no device cuda:99. It has: cpu"):
        RemoteDevice("main/cuda:99")


def test_the_device_object(dev, other):
    placed = torch.ones(1, device=dev).device
    assert (dev.type, dev.worker, dev.device) == (TYPE.name, "main", torch.device("cpu"))
    assert isinstance(dev, torch.device)
    for same in (
        placed,
        RemoteDevice(placed),
        RemoteDevice(dev),
        copy.deepcopy(dev),
        pickle.loads(pickle.dumps(dev)),
    ):
        assert same == dev
        assert dev == same
        assert hash(same) == hash(dev)
    assert dev != other


def test_the_device_module(dev):
    free, total = torch.remote.mem_get_info(dev)
    assert 0 < free <= total
    assert torch.remote.get_device_name(dev)
    with torch.remote.device(dev):
        assert torch.ones(1, device=dev.type).device == dev
        assert torch.accelerator.memory_allocated() == torch.remote.memory_allocated(dev)


@pytest.mark.slow
def test_a_worker_closes_and_starts_again():
    with remotedev.spawn("brief") as worker:
        dev = RemoteDevice("brief")
        old = torch.ones(2, device=dev) + 1
        assert remotedev.spawn("brief") is worker
        with pytest.raises(ConnectError, match="is taken"):
            remotedev.connect("brief", ["env"])
    assert has_ended(worker.pid)
    for use in (old.cpu, lambda: old + 1, dev.synchronize, lambda: torch.ones(1, device=dev)):
        with pytest.raises(WorkerLost, match="'brief' was closed"):
            use()
    with remotedev.spawn("brief"):
        new = torch.zeros(2, device=dev)
        assert RemoteDevice("brief") == dev
        with pytest.raises(WorkerLost):
            new + old
        assert new.tolist() == [0, 0]


@pytest.mark.slow
def test_the_129th_device():
    done = run_script("""
        from remotedev.tensors import targets
        remotedev.spawn("w")
        session = targets.resolve(RemoteDevice("w")).session
        with remotedev.spawn("gone"):
            RemoteDevice("gone")
        session.submit = lambda *_: None  # The worker lacks the devices that fill the table.
        for index in range(127):
            last = targets.target_for(session, torch.device("cuda", index))
        print(last.index)
        try:
            targets.target_for(session, torch.device("cuda", 127))
        except remotedev.RemoteError as error:
            print(error)
    """)
    assert done.stdout.startswith("1\ntorch can tell at most 128 remote devices apart")


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(RemoteError, match=r"torch 2.10 or newer, and found torch 2.9.1"):
        remotedev.spawn("old")


def test_importing_changes_nothing_in_torch():
    script = """if True:
        import torch
        owners = torch, torch.Tensor, torch.nn.Module, torch.UntypedStorage, torch.autocast
        before = [dict(vars(owner)) for owner in owners]
        import remotedev
        for owner, earlier in zip(owners, before):
            assert all(vars(owner)[name] is value for name, value in earlier.items()), owner
        assert not hasattr(torch, "remote")
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"
    """
    run_command([sys.executable, "-c", script])


@pytest.mark.slow
def test_local_code_behaves_as_before():
    run_script("""
        import copy, pickle
        def local():
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout())
            optimizer = torch.optim.Adam(model.parameters())
            with torch.autocast("cpu"), torch.random.fork_rng():
                model(torch.randn(2, 3, generator=torch.Generator())).float().sum().backward()
            optimizer.step()
            scripted = copy.deepcopy(model)
            if remotedev.protocol.internals.torch_version() < (2, 16):  # It has no TorchScript.
                scripted = torch.jit.script(scripted)
            generator = pickle.loads(pickle.dumps(torch.Generator().manual_seed(3)))
            assert isinstance(generator, torch.Generator)
            return repr([*scripted.parameters(), torch.rand(2000), torch.ones(1).new_tensor([2])])
        before = local()
        remotedev.spawn("w")
        dev = RemoteDevice("w")
        assert local() == before
        x = torch.ones(1, device=dev, requires_grad=True)
        x.sum().backward()
    """)


@pytest.mark.slow
def test_spawning_from_a_repl():
    lines = 'import os, torch, remotedev\nw = remotedev.spawn("w")\n'
    lines += (
        'd = remotedev.RemoteDevice("w")\nd.run(lambda x: x + 1, torch.ones(1, device=d))\nw.pid\n'
    )
    done = subprocess.run([sys.executable, "-i"], input=lines, capture_output=True, text=True)
    shown, pid = done.stdout.splitlines()
    assert shown == "tensor([2.], device='remote:0')"
    eventually(lambda: has_ended(int(pid)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
@pytest.mark.remote_mode
def test_naming_cuda_outside_cuda_mode_says_what_to_write(dev):
    with pytest.raises((AssertionError, RuntimeError), match=r"write \.to\(dev\)"):
        torch.ones(1, device=dev).cuda()
    with pytest.raises(ConnectError, match="ssh://host/cuda:0"):
        RemoteDevice("cuda:0")
