"""A DDP step and an FSDP2 step on two ranks: natively on Gloo, and through remotedev."""

import os
import sys
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import remotedev

from . import programs
from .timing import Row, table


def replicated(model, group):
    return nn.parallel.DistributedDataParallel(model, process_group=group)


def sharded(model, group):
    mesh = dist.DeviceMesh.from_group(group, model[0].weight.device.type)
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def steps(wrap, device, group):
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.Tanh())]
    model = nn.Sequential(*layers, nn.Linear(1024, 10)).to(device)
    batch = torch.randn(256, 1024).to(device), torch.randint(10, (256,)).to(device)
    return programs.repeat(programs.Trainer(wrap(model, group), batch).step, 5, read_every=5)


def run_rank(rank, folder, rounds):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    sys.stdout = open(os.devnull, "w") if rank else sys.stdout
    torch.set_num_threads(1)
    # Before the first device, so that it is torch's own.
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    dev = remotedev.RemoteDevice(remotedev.spawn("mine", threads=1).name)
    ours, rows, traffic = dist.new_group(backend="remote"), [], []
    for name, wrap in {"DDP": replicated, "FSDP2": sharded}.items():
        makers = {
            "native": partial(steps, wrap, "cpu", dist.group.WORLD),
            "remotedev": partial(steps, wrap, dev, ours),
        }
        rows.append(Row(f"5 {name} steps, 4.2 million parameters", "native", makers, True))
        run = makers["remotedev"]()
        for _ in range(2):
            before = dev.stats()
            run()
        nbytes = sum(dev.stats()[key] - before[key] for key in ("bytes_sent", "bytes_received"))
        traffic.append(f"{nbytes // 5:,} with {name}")
    table(rows, ["remotedev"], rounds)
    print(f"\nBytes on a client's link in a step: {', '.join(traffic)}")
    dist.destroy_process_group()


def report(_, rounds):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder, rounds), nprocs=2)
