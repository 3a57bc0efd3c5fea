"""Cases for `ranks.py` in which each rank holds a part of a model. They import what they need."""

import os
import shutil
import sys
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from ..support import assert_same, bad_lookup

CASES = "fsdp2", "fsdp2_memory", "fsdp2_failure", "fsdp1", "random_shards", "tensor_parallel"
CASES += "skipped_steps", "lost_accumulation", "fsdp1_offloaded_failure", "fsdp1_state_dicts"
CASES += "pipeline", "hooks", "compiled", "checkpoints"
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def group_with_gloo(backend):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0"):
        return dist.new_group(backend=backend)


def network(width=8):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 4)
    )


def batches():
    return torch.randn(3, 8, 4, generator=torch.Generator().manual_seed(1))


def fit(model, data):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x in data:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return model


def trained():
    return dict(fit(network(), batches()).state_dict())


def whole(model):
    state = model.state_dict().items()
    return {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in state}


def sharded(model, dev):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(dev.type, (dist.get_world_size(),))
    for layer in model:
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp2(dev, rank, size):
    model = fit(sharded(network().to(dev), dev), batches()[:, rank::size].to(dev))
    assert_same(whole(model), trained(), **CLOSE)


def fsdp2_memory(dev, rank, size):
    module = torch.get_device_module(dev.type)
    before, model = module.memory_allocated(), sharded(network(512), dev)
    model(torch.ones(1, 4, device=dev)).sum().backward()
    model.zero_grad()
    assert module.memory_allocated() - before < 1.1 * 512 * 512 * 4 / size


def fsdp2_failure(dev, rank, size):
    """A step that fails on one rank is skipped on all, and training goes on as if it never was."""
    model, data = sharded(network(), dev), batches()[:, rank::size].to(dev)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(IndexError):
        model(bad_lookup(dev) if rank == 1 else data[0]).sum().backward()
        optimizer.step()
        dev.synchronize()
    assert_same(whole(fit(model, data)), trained(), **CLOSE)


def with_root_weights(dev, **options):
    """The root keeps the last layer, as a language model keeps its head."""
    from torch.distributed.fsdp import fully_shard

    model, mesh = network(), init_device_mesh(dev.type, (dist.get_world_size(),))
    fully_shard(model[2], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def wrapped(dev, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy([nn.Linear])
    return FullyShardedDataParallel(
        network(), auto_wrap_policy=policy, device_id=torch.device(dev), **options
    )


def fsdp1(dev, rank, size):
    model = fit(wrapped(dev), batches()[:, rank::size].to(dev))
    assert_same(whole(model), trained(), **CLOSE)


def fail_in_the_loss(model, x, optimizer=None):
    """On rank 1 alone, so that the others are well into backward when they hear of it."""
    with pytest.raises(IndexError):
        labels = torch.full((len(x),), 99 * dist.get_rank(), device=x.device)
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        if optimizer:
            optimizer.step()
        loss.item()


def skipped_steps(dev, rank, size):
    from torch.distributed.fsdp import CPUOffloadPolicy

    data = batches()[:, rank::size].to(dev)
    for model in (
        with_root_weights(dev),
        with_root_weights(dev, offload_policy=CPUOffloadPolicy()),
        wrapped(dev),
        wrapped(dev, use_orig_params=True),
        nn.parallel.DistributedDataParallel(network().to(dev)),
        nn.parallel.DistributedDataParallel(network().to(dev), gradient_as_bucket_view=True),
    ):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for x in data:  # The error comes before `zero_grad`, so that only its undo clears them.
            fail_in_the_loss(model, x, optimizer)
            with pytest.raises(IndexError):  # Before any weights are gathered.
                model(bad_lookup(dev)).cpu()
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        is_replica = isinstance(model, nn.parallel.DistributedDataParallel)
        state = (model.module if is_replica else model).state_dict().items()
        state = {k: x.to(dev).full_tensor() if hasattr(x, "full_tensor") else x for k, x in state}
        assert_same(state, trained(), **CLOSE)


def lost_accumulation(dev, rank, size):
    data = batches()[:, rank::size].to(dev)
    second, first = with_root_weights(dev), wrapped(dev)
    second.set_requires_gradient_sync(False)
    second(data[0]).sum().backward()
    second.set_requires_gradient_sync(True)
    replica = nn.parallel.DistributedDataParallel(network().to(dev))
    for model in first, replica:
        with model.no_sync():
            model(data[0]).sum().backward()
    for model in second, first, replica:
        fail_in_the_loss(model, data[0])
        with pytest.raises(RuntimeError, match="zero_grad"):
            model(data[0])
    for model in second, first:
        assert_same(whole(fit(model, data)), trained(), **CLOSE)
    assert_same(whole(fit(replica, data).module), trained(), **CLOSE)


def fsdp1_offloaded_failure(dev, rank, size):
    from torch.distributed.fsdp import CPUOffload

    model, x = wrapped(dev, cpu_offload=CPUOffload(True)), batches()[0].to(dev)
    fail_in_the_loss(model, x)
    with pytest.raises(RuntimeError, match="load a checkpoint"):
        model(x)


def fsdp1_state_dicts(dev, rank, size):
    from torch.distributed.fsdp import StateDictType

    source = fit(wrapped(dev), batches()[:, rank::size].to(dev))
    for kind in StateDictType.SHARDED_STATE_DICT, StateDictType.LOCAL_STATE_DICT:
        model = wrapped(dev)
        with source.state_dict_type(source, kind), model.state_dict_type(model, kind):
            model.load_state_dict(source.state_dict())
        assert_same(whole(model), trained(), **CLOSE)


def random_shards(dev, rank, size):
    from torch.distributed.tensor import Replicate, Shard, randn

    mesh = init_device_mesh(dev.type, (size,))

    def draw(placement):
        own = randn(size, 1000, device_mesh=mesh, placements=[placement]).to_local()
        dist.all_gather(parts := [torch.empty_like(own) for _ in range(size)], own)
        return torch.stack(parts).cpu()

    torch.manual_seed(0)
    first, second, same = draw(Shard(0)), draw(Shard(0)), draw(Replicate())
    rows = torch.cat([first, second]).flatten(1)
    assert (rows.cov() - torch.eye(len(rows))).abs().max() < 0.2
    assert torch.equal(same[0], same[1])
    torch.manual_seed(0)
    assert torch.equal(draw(Shard(0)), first)

    with torch.device("meta"):
        model = network()
    sharded(model, dev).to_empty(device=dev)[2].reset_parameters()
    assert model[2].weight.full_tensor().cpu().unique().numel() == 64


def tensor_parallel(dev, rank, size):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    plan["3"] = parallel.ColwiseParallel(output_layouts=dist.tensor.Replicate())
    mesh = init_device_mesh(dev.type, (size,))
    model = parallel.parallelize_module(network().to(dev), mesh, plan)
    assert_same(whole(fit(model, batches().to(dev))), trained(), **CLOSE)


def pipeline(dev, rank, size):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    part = network()[2 * rank : 2 * rank + 2].to(dev)
    stage = PipelineStage(part, rank, size, torch.device(dev))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), 0.1, momentum=0.9)
    for x in batches().to(dev):
        optimizer.zero_grad()
        schedule.step(target=torch.zeros_like(x)) if rank else schedule.step(x)
        optimizer.step()
    assert_same(whole(part), {name: trained()[name] for name in part.state_dict()}, **CLOSE)


def hooks(dev, rank, size):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    for hook, atol in (
        (default_hooks.allreduce_hook, 1e-4),
        (default_hooks.fp16_compress_hook, 1e-3),
    ):
        model = nn.parallel.DistributedDataParallel(network().to(dev), gradient_as_bucket_view=True)
        model.register_comm_hook(None, hook)
        fit(model, batches()[:, rank::size].to(dev))
        assert_same(whole(model.module), trained(), rtol=1e-3, atol=atol)


def compiled(dev, rank, size):
    model = nn.parallel.DistributedDataParallel(network().to(dev))
    options = {"fallback_by_default": True}  # Inductor then needs no time for C++.
    fit(torch.compile(model, options=options), batches()[:, rank::size].to(dev))
    assert_same(whole(model.module), trained(), **CLOSE)


def checkpoints(dev, rank, size):
    import torch.distributed.checkpoint as dcp

    backend = "cpu:gloo,cuda:nccl" if dev.type == "cuda" else "cpu:gloo,remote:remote"
    group, model = group_with_gloo(backend), sharded(network(), dev)
    assert dist.get_backend_config(group) == backend
    dist.broadcast_object_list(folder := [tempfile.mkdtemp() if rank == 0 else None])
    saving = dcp.async_save(model.state_dict(), checkpoint_id=folder[0], process_group=group)
    fit(model, batches()[:, rank::size].to(dev))
    saving.result()
    expected = dict(network().state_dict())
    dcp.load(model.state_dict(), checkpoint_id=folder[0])
    assert_same(whole(model), expected)
    alone = {name: torch.zeros_like(x, device=dev) for name, x in expected.items()}
    dcp.load(alone, checkpoint_id=folder[0], no_dist=True)  # On another number of ranks.
    assert_same(alone, expected)
    dist.barrier()
    if rank == 0:
        shutil.rmtree(folder[0])
