"""One of two ranks, each with a worker on a null GPU: `python -m tests.cuda.ranks RANK FOLDER`."""

import json
import sys

import torch
import torch.distributed as dist

import remotedev

from .null.build import environment
from .observing import recording, there


def collectives(device, backend, rank, store):
    """The calls that NCCL got, and the values that it only had to copy."""
    dist.init_process_group(backend, store=dist.FileStore(store, 2), rank=rank, world_size=2)
    own = (torch.arange(4.0) + 10 * rank).to(device)
    shared, gathered, swapped = own.clone(), own.new_empty(8), own.new_empty(4)
    dist.all_reduce(own.clone())  # NCCL starts at its first call.
    with recording(device) as lines:
        dist.broadcast(shared, 1)
        dist.all_gather_into_tensor(gathered, own)
        dist.all_reduce(own.half())
        dist.reduce(own.clone(), 0)
        dist.reduce_scatter_tensor(own.new_empty(4), gathered)
    dist.all_to_all_single(swapped, own)  # Remotedev's is sends and receives, and torch's one call.
    values = [x.tolist() for x in (shared, gathered, swapped)]
    dist.destroy_process_group()
    return {"calls": [line for line in lines if line.startswith("collective")], "values": values}


def main(rank, folder):
    remotedev.spawn("null", threads=1, env=environment())
    gpu = remotedev.RemoteDevice(f"null/cuda:{rank}")
    native = there(gpu, "ranks:collectives", f"cuda:{rank}", "nccl", rank, f"{folder}/native")
    print(json.dumps([native, collectives(gpu, "remote", rank, f"{folder}/remote")]))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
