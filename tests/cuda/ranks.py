"""One of two ranks, each with a worker on a null GPU: `python -m tests.cuda.ranks RANK FOLDER`."""

import gc
import json
import sys

import torch
import torch.distributed as dist
from torch import nn

import remotedev

from .null.build import environment
from .observing import recording, there


def collectives(device, rank):
    """The calls that NCCL got, and the values that it only had to copy."""
    own = (torch.arange(4.0) + 10 * rank).to(device)
    shared, gathered, swapped = own.clone(), own.new_empty(8), own.new_empty(4)
    dist.all_reduce(own.clone())  # NCCL starts at its first call.
    large = torch.empty(6 << 30, device=device)  # There is no room for a copy of it.
    with recording(device) as lines:
        dist.broadcast(shared, 1)
        dist.all_gather_into_tensor(gathered, own)
        dist.all_reduce(own.half(), async_op=True).wait()
        dist.reduce(large, 0)
        dist.reduce_scatter_tensor(own.new_empty(4), gathered)
    dist.all_to_all_single(swapped, own)  # Remotedev's is sends and receives, and torch's one call.
    with recording(device) as more:
        dist.recv(received := torch.empty_like(own), 0) if rank else dist.send(received := own, 1)
        dist.send(own, 0) if rank else dist.recv(torch.empty_like(own), 1)
        dist.barrier()
    values = [x.tolist() for x in (shared, gathered, swapped, received)]
    return {
        "calls": calls_in(lines),
        "pairs": calls_in(more, "ncclSend", "ncclRecv"),
        "values": values,
    }


def calls_in(lines, *names):
    return [
        line for line in lines if line.startswith(tuple(f"collective {n}" for n in names or [""]))
    ]


def sharded_step(device):
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        blocks = [nn.TransformerEncoderLayer(512, 4, 1024, batch_first=True) for _ in range(3)]
        model = nn.Sequential(nn.Embedding(1024, 512), *blocks, nn.Linear(512, 1024))
    mesh = dist.init_device_mesh(torch.device(device).type, (2,))
    for part in *blocks, model:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.to_empty(device=device).parameters())
    tokens = torch.zeros(2, 64, dtype=torch.int64, device=device)
    module = torch.get_device_module(device)
    for _ in range(2):
        module.reset_peak_memory_stats()
        with recording(device) as lines:
            model(tokens).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return {"step": calls_in(lines), "peak": module.max_memory_allocated()}


def everything(device, backend, rank, store):
    torch.get_device_module(device).set_device(device)
    dist.init_process_group(backend, store=dist.FileStore(store, 2), rank=rank, world_size=2)
    found = sharded_step(device) | collectives(device, rank)
    last = torch.ones(4, device=device)
    with recording(device) as lines:
        there(device, "null:set_kernel_seconds", 0.5)
        dist.all_reduce(last, async_op=True)
        dist.destroy_process_group()
        there(device, "null:set_kernel_seconds", 0)
    return found | {"aborted": calls_in(lines, "ncclCommAbort unfinished")}


def main(rank, folder):
    remotedev.spawn("null", threads=1, env=environment())
    gpu = remotedev.RemoteDevice(f"null/cuda:{rank}")
    ours = everything(gpu, "remote", rank, f"{folder}/remote")
    gc.collect()
    torch.remote.empty_cache()
    native = there(gpu, "ranks:everything", f"cuda:{rank}", "nccl", rank, f"{folder}/native")
    print(json.dumps([native, ours]))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
