"""Stock FSDP2: each device holds a share of the model. For example: fsdp.py --workers 3"""

import copy
import tempfile

import devices
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import remotedev


def train(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(10):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), inputs[:, :3].argmax(1)).backward()
        optimizer.step()


def run_rank(rank, specs, folder):
    if not specs[rank]:
        remotedev.spawn("mine", threads=1)
    dev = remotedev.RemoteDevice(specs[rank] or "mine")
    dist.init_process_group("remote", f"file://{folder}/store", rank=rank, world_size=len(specs))
    mesh = dist.init_device_mesh(dev.type, (len(specs),))

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(n, 256), nn.Tanh()) for n in (16, 256, 256)]
    local = nn.Sequential(*blocks, nn.Linear(256, 3))
    inputs = torch.randn(24 * len(specs), 16)
    model = copy.deepcopy(local)
    for part in *model, model:  # It moves each part to the device, and keeps only this rank's rows.
        fully_shard(part, mesh=mesh)
    train(model, inputs[rank :: len(specs)].to(dev))

    held, weight = torch.remote.memory_allocated(dev), model[0][0].weight.full_tensor().cpu()
    if rank == 0:
        train(local, inputs)
        whole = sum(2 * parameter.nbytes for parameter in local.parameters())
        print(f"this rank holds {held:,} bytes, and all weights and gradients take {whole:,}")
        print("matches the local result:", torch.allclose(weight, local[0][0].weight, atol=1e-4))
    dist.destroy_process_group()


if __name__ == "__main__":
    options = devices.parser(__doc__, workers=2).parse_args()
    specs = options.devices or [None] * options.workers
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (specs, folder), nprocs=len(specs))
