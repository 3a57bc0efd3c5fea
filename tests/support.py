"""Helpers that tests share. Local torch is the oracle throughout."""

import os
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map

ROOT = Path(__file__).parent.parent
PRELUDE = "import os, sys, time, torch, remotedev\nfrom remotedev import RemoteDevice\n"


def host(value):
    return tree_map(lambda x: x.detach().cpu().clone() if torch.is_tensor(x) else x, value)


def assert_same(actual, expected, **tolerances):
    torch.testing.assert_close(host(actual), host(expected), equal_nan=True, **tolerances)


def assert_agrees(program, dev, **tolerances):
    """`program(device)` gives the same on `dev` as on the CPU, from the same seed."""
    results = []
    for device in (torch.device("cpu"), dev):
        torch.manual_seed(0)
        results.append(host(program(device)))
    assert_same(results[1], results[0], **tolerances)


@contextmanager
def counting(dev):
    """Yields a dict that holds, after the block, how much each counter grew."""
    before, grown = dev.stats(), {}
    yield grown
    grown.update({name: count - before[name] for name, count in dev.stats().items()})


def require(available, what):
    """Skip on a user's machine, but never in CI."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def python_command(code):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]


def run_command(command, timeout=240, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def run_script(code, **options):
    return run_command(python_command(code), **options)


@contextmanager
def running(command, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def rpc_environment():
    local = (
        {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    )
    return os.environ | local | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}


def bad_lookup(dev):
    """Queues an op that only the worker can find fault with."""
    return F.embedding(torch.tensor([7]).to(dev), torch.ones(3, 4).to(dev))


def tied_net():
    """Batch norm, dropout and tied weights: what a proxy most easily gets wrong."""
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(0.3), nn.Linear(6, 6)
    )
    net[4].weight = net[0].weight
    return net


def train(model, device, steps=5, forward=None):
    """The losses and the final state."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    data = torch.Generator().manual_seed(1)
    torch.manual_seed(2)
    losses = []
    for _ in range(steps):
        x, y = torch.randn(2, 9, 6, generator=data).to(device)
        optimizer.zero_grad()
        loss = F.mse_loss((forward or model)(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.detach())
    return host([losses, dict(model.state_dict())])


def uninstall_triton():
    """For this process alone, which is then like a Mac."""

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name, *rest):
            return None if name.partition(".")[0] == "triton" else super().find_spec(name, *rest)

        @staticmethod
        def find_distributions(*context):
            return (
                each for each in PathFinder.find_distributions(*context) if each.name != "triton"
            )

    assert "triton" not in sys.modules
    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
