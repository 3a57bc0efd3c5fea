"""Stock DistributedDataParallel, with a process here for each device, as in: ddp.py --workers 3"""

import copy
import tempfile

import devices
import torch
import torch.distributed as dist
from torch import nn

import remotedev


def train(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(20):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), inputs[:, :3].argmax(1)).backward()
        optimizer.step()


def run_rank(rank, specs, folder):
    if not specs[rank]:
        remotedev.spawn("mine", threads=1)
    dev = remotedev.RemoteDevice(specs[rank] or "mine")
    dist.init_process_group("remote", f"file://{folder}/store", rank=rank, world_size=len(specs))

    torch.manual_seed(0)
    local = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 3))
    inputs = torch.randn(24 * len(specs), 16)
    model = copy.deepcopy(local).to(dev)
    train(nn.parallel.DistributedDataParallel(model), inputs[rank :: len(specs)].to(dev))

    if rank == 0:
        train(local, inputs)
        agrees = torch.allclose(model[0].weight.cpu(), local[0].weight, atol=1e-4)
        print("matches the local result:", agrees)
    dist.destroy_process_group()


if __name__ == "__main__":
    options = devices.parser(__doc__, workers=2).parse_args()
    specs = options.devices or [None] * options.workers
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (specs, folder), nprocs=len(specs))
