"""A DistributedDataParallel step on two ranks: natively on Gloo, and through remotedev."""

import os
import sys
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

import remotedev

from . import programs
from .timing import Row, table


def steps(device, group):
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.Tanh())]
    model = nn.Sequential(*layers, nn.Linear(1024, 10)).to(device)
    batch = torch.randn(256, 1024).to(device), torch.randint(10, (256,)).to(device)
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=group)
    return programs.repeat(programs.Trainer(wrapped, batch).step, 5, read_every=5)


def run_rank(rank, folder, rounds):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    sys.stdout = open(os.devnull, "w") if rank else sys.stdout
    torch.set_num_threads(1)
    dev = remotedev.RemoteDevice(remotedev.spawn("mine", threads=1).name)
    dist.init_process_group("remote", f"file://{folder}/store", rank=rank, world_size=2)
    makers = {
        "native": partial(steps, "cpu", dist.new_group(backend="gloo")),
        "remotedev": partial(steps, dev, None),
    }
    row = Row("5 DDP steps, 4.2 million parameters", "native", makers, is_in_step=True)
    table([row], ["remotedev"], rounds)
    run = steps(dev, None)
    for _ in range(2):
        before = dev.stats()
        run()
    nbytes = sum(dev.stats()[key] - before[key] for key in ("bytes_sent", "bytes_received"))
    print(f"\nBytes on a client's link in a step: {nbytes // 5:,}")
    dist.destroy_process_group()


def report(_, rounds):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder, rounds), nprocs=2)
