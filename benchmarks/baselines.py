"""The same programs through plain torch.distributed.rpc, and bytes through a bare pipe."""

import shlex
import subprocess
import sys

import torch
import torch.nn.functional as F
from torch.distributed import autograd, rpc

from . import programs

PEER = "peer"
BULK_BYTES = 256 * 10**6


def _filled(value):
    return torch.full((16,), value)


def _add_one(rref):
    return rref.local_value() + 1


def _total(rref):
    return rref.local_value().sum().item()


def adds():
    def run():
        x = start
        for _ in range(1000):
            x = rpc.remote(PEER, _add_one, (x,))
        return rpc.rpc_sync(PEER, _total, (x,))

    start = rpc.remote(PEER, _filled, (0.0,))
    return run


def reads():
    x = rpc.remote(PEER, _filled, (1.0,))
    return lambda: [rpc.rpc_sync(PEER, _total, (x,)) for _ in range(200)][-1]


def mlp_module():
    from torch.distributed.nn import RemoteModule
    from torch.distributed.optim import DistributedOptimizer

    module, (x, y) = RemoteModule(f"{PEER}/cpu", programs.mlp), programs.mlp_batch("cpu")
    optimizer = DistributedOptimizer(torch.optim.SGD, module.remote_parameters(), lr=1e-3)

    def step():
        with autograd.context() as context:
            loss = F.cross_entropy(module.forward(x), y)
            autograd.backward(context, [loss])
            optimizer.step(context)
        return loss.detach()

    return programs.repeat(step, programs.MLP_STEPS)


_FAR_END = f"""
import sys
while sys.stdin.buffer.read(1):
    data = sys.stdin.buffer.read({BULK_BYTES})
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
    del data
"""


def bulk_pipe(launcher=()):
    """Up into new memory there, then down into new memory here."""
    data = bytes([1]) * BULK_BYTES
    command = [sys.executable, "-c", _FAR_END]
    command = [*launcher, shlex.join(command)] if launcher else command
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def run():
        child.stdin.write(b".")
        child.stdin.write(data)
        child.stdin.flush()
        return child.stdout.read(BULK_BYTES)[-1]

    return run


def python(*arguments):
    """From the start of a process to its first line of output."""

    def run():
        command = [sys.executable, *arguments]
        ending.append(subprocess.Popen(command, stdout=subprocess.PIPE))
        return float(ending[-1].stdout.readline())

    def clean_up():
        while ending:
            ending.pop().communicate()

    ending, run.clean_up = [], clean_up
    return run


def bulk(device):
    data = torch.ones(BULK_BYTES, dtype=torch.uint8)
    return lambda: data.to(device).cpu()[-1].item()
