"""What each rank runs: python -m tests.distributed.ranks RANK SIZE STORE SPEC NAME...

The oracle is the same arithmetic, or the same training, in this one process.
"""

import copy
import datetime
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as funcol
from torch.nn.parallel import DistributedDataParallel

import remotedev
from remotedev import RemoteDevice

from ..support import assert_same, bad_lookup, counting
from . import sharding


def value_of(rank, *shape):
    return torch.arange(torch.Size(shape).numel()).view(shape).float() + 10 * rank


def collectives(dev, rank, size):
    ranks = range(size)
    everyone = torch.stack([value_of(each, size, 2) for each in ranks])
    mine = everyone[rank].to(dev)
    for op, expected in {
        "SUM": everyone.sum(0),
        "MAX": everyone[-1],
        "AVG": everyone.mean(0),
    }.items():
        x = mine.t().clone().t()
        dist.all_reduce(x, getattr(dist.ReduceOp, op), async_op=True).wait()
        assert_same(x, expected)
        dist.reduce(x := mine.clone(), 1, getattr(dist.ReduceOp, op))
        assert_same(x, expected if rank == 1 else mine)
    for dtype in torch.bool, torch.int16, torch.bfloat16, torch.complex64:
        dist.broadcast(x := mine.to(dtype, copy=True), 1)
        assert_same(x, everyone[1].to(dtype))
    dist.all_gather(parts := [torch.empty_like(mine) for _ in ranks], mine)
    assert_same(parts, list(everyone))
    dist.all_gather(parts := [mine.new_empty(each) for each in ranks], mine[:rank, 0])
    assert_same(parts, [everyone[each, :each, 0] for each in ranks])
    dist.all_gather_into_tensor(x := mine.new_empty(size * size, 2), mine)
    assert_same(x, everyone.flatten(0, 1))
    dist.reduce_scatter(x := mine.new_empty(2), list(mine))
    assert_same(x, everyone.sum(0)[rank])
    dist.all_to_all_single(x := torch.empty_like(mine), mine)
    assert_same(x, everyone[:, rank])
    dist.gather(mine, parts := [torch.empty_like(mine) for _ in ranks] if rank == 1 else None, 1)
    assert_same(parts, list(everyone) if rank == 1 else None)
    dist.scatter(x := mine.new_empty(2), list(mine) if rank == 0 else None, 0)
    assert_same(x, everyone[0, rank])

    dist.all_reduce(x := mine.clone(), dist._make_nccl_premul_sum(0.5))
    assert_same(x, everyone.sum(0) / 2)
    dist.reduce_scatter(x := mine.new_empty(rank, 2), [mine[:each] for each in ranks])
    assert_same([x, mine], [everyone.sum(0)[:rank], everyone[rank]])
    with dist._coalescing_manager(device=mine.device, async_ops=True) as batch:
        for x in (parts := [mine.clone(), mine[0].long()]):
            dist.all_reduce(x)
    batch.wait()
    assert_same(parts, [everyone.sum(0), everyone.sum(0)[0].long()])
    assert_same(funcol.all_reduce(mine, "sum", dist.group.WORLD) + 0, everyone.sum(0))

    after, before = (rank + 1) % size, (rank - 1) % size
    first, second = torch.empty_like(mine), torch.empty_like(mine)
    works = [dist.irecv(first, before), dist.irecv(second, before)]
    works += dist.isend(mine, after), dist.isend(-mine, after)
    for work in reversed(works):
        work.wait()
    assert_same([first, second], [everyone[before], -everyone[before]])

    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    assert objects == [{"rank": each} for each in ranks]
    dist.broadcast_object_list(objects := [f"from {rank}"], size - 1)
    assert objects == [f"from {size - 1}"]
    ends = dist.new_group([0, size - 1])
    if rank in (0, size - 1):
        dist.all_reduce(x := mine.clone(), group=ends)
        assert_same(x, everyone[0] + everyone[-1])
    dist.barrier()

    big = torch.ones(1_000_000, device=dev)
    with counting(dev) as grown:
        dist.all_reduce(big)
        assert big[-1].item() == size
    assert grown["round_trips"] == 1
    assert grown["bytes_sent"] + grown["bytes_received"] < 5000


def sparse(dev, rank, size):
    def entries_of(each):  # Row 4 sums to zero, and rank 2 has nothing.
        rows = [[each, 3, 3, 4], [each, 4], []][each]
        values = torch.tensor([[1.0, 2, 3, 5], [7.0, -5], []][each])
        return torch.sparse_coo_tensor([rows], values.outer(torch.ones(2)), (6, 2))

    expected = sum(map(entries_of, range(1, size)), entries_of(0)).coalesce()
    for device in dev, "cpu":
        work = dist.all_reduce(x := entries_of(rank).to(device), async_op=True)
        for result in x, work.get_future().wait()[0]:
            assert_same(
                [result.indices(), result.values()], [expected.indices(), expected.values()]
            )

    x, dense = entries_of(rank).to(dev), torch.ones(6, 2, device=dev)
    with pytest.raises(ValueError, match="SUM"):
        dist.all_reduce(x, dist.ReduceOp.MAX)
    with pytest.raises(RuntimeError, match="shapes"):
        dist.all_reduce(torch.ones(1 + rank, device=dev).to_sparse())
    for call in (
        lambda: dist.all_reduce(dense.to_sparse_csr()),
        lambda: dist.broadcast(x, 0),
        lambda: dist.reduce(x, 0),
        lambda: dist.all_gather([x] * size, dense),
        lambda: dist.reduce_scatter(dense, [x] * size),
        lambda: dist.all_to_all([x] * size, [dense] * size),
        lambda: dist.irecv(x, (rank + 1) % size),
    ):
        with pytest.raises(NotImplementedError, match="to_dense"):
            call()

    model = DistributedDataParallel(nn.Embedding(4, 1, sparse=True).to(dev))
    model(torch.tensor([rank, 3], device=dev)).sum().backward()
    assert_same(model.module.weight.grad.to_dense(), torch.tensor([[1 / size]] * 3 + [[1.0]]))
    model.zero_grad()
    loss = model(torch.tensor([3], device=dev)).sum()
    with pytest.raises(IndexError):
        bad_lookup(dev)
        loss.backward()
    with pytest.raises(RuntimeError, match="Wrap the module in DDP again"):
        model(torch.tensor([3], device=dev))


def receives_at_a_barrier(dev, rank, size):
    """One is sent before the barrier, and the other only after it."""
    early, late = torch.zeros(2, 1, device=dev)
    works = [dist.irecv(each, (rank - 1) % size) for each in (early, late)]
    for value, buffer in (1.0, early), (2.0, late):
        dist.send(torch.tensor([value], device=dev), (rank + 1) % size)
        dist.barrier()
        assert buffer.item() == value
    assert all(work.wait() for work in works)


def receives_as_posted(dev, rank, size):
    """Neither a later error nor later `.data` changes where the message goes."""
    buffer = torch.zeros(1, device=dev)
    work, memory = dist.irecv(buffer, (rank - 1) % size), buffer.data
    buffer.data = torch.full((1,), 7.0, device=dev)
    dist.send(torch.ones(1, device=dev), (rank + 1) % size)
    with pytest.raises(IndexError):
        bad_lookup(dev)
        work.wait()
        dev.synchronize()
    work.wait()
    assert (memory.item(), buffer.item()) == (1, 7)


def overlap(dev, rank, size):
    """Rank 1 starts its part only once rank 0 has done later work."""
    store = dist.distributed_c10d._get_default_store()
    x, other = torch.ones(4, device=dev), torch.ones(4, device=dev)
    parts = [torch.empty_like(x) for _ in range(size)]
    if rank == 1:
        store.wait(["went on"])
    works = dist.all_reduce(x, async_op=True), dist.all_gather(parts, other * rank, async_op=True)
    with torch.Stream(dev):  # As FSDP prefetches.
        dist.broadcast(aside := torch.full((1,), rank, device=dev), 1)
    assert other.add_(1).sum().item() == 8
    if rank == 0:
        assert not works[0].is_completed()
        with pytest.raises(RuntimeError, match="timed out"):
            works[0].wait(datetime.timedelta(milliseconds=10))
        store.set("went on", "")
    assert works[0].get_future().value()[0].tolist() == [size] * 4  # A use waits by itself.
    assert aside.item() == 1
    assert works[1].wait(datetime.timedelta(seconds=100))
    assert works[1].is_completed()
    assert [part[0].item() for part in parts] == list(range(size))

    with pytest.raises(IndexError):
        failed = bad_lookup(dev) if rank == 1 else None  # noqa: F841
        works = [dist.all_reduce(each, async_op=True) for each in (x, other)]
        works[0].wait()
        parts[0].add_(1)
        dev.synchronize()
    works[1].wait()  # It was raised once for both.
    assert [x[0].item(), other[0].item(), parts[0][0].item()] == [size, 2, 0]

    # After a refusal that is not yet raised, calls that happen to match are refused too.
    first = dist.all_reduce(torch.ones(1 + rank, device=dev), async_op=True)
    with pytest.raises(RuntimeError, match="different collectives"):
        dist.all_reduce(x)
        first.wait()
        dev.synchronize()
    assert x[0].item() == size

    # A refusal names no op, and is passed on like any other error.
    with pytest.raises(RuntimeError, match="different collectives"):
        dist.all_reduce(torch.ones(1 + rank, device=dev))
        if rank == 0:
            dev.synchronize()
        else:
            dist.all_reduce(x)
            dev.synchronize()
    if rank == 0:
        with pytest.raises(RuntimeError, match="different collectives"):
            dist.all_reduce(x)
            dev.synchronize()


def on_gloo(dev, rank, size):
    group = sharding.group_with_gloo("gloo")
    with counting(dev) as grown:
        dist.all_reduce(x := torch.ones(2), group=group)
        dist.monitored_barrier(group)
    assert (x.tolist(), grown["messages"], dist.get_backend(group)) == ([size] * 2, 0, "gloo")
    dist.all_reduce(x := x.to(dev), group=group)
    assert x.tolist() == [size * size] * 2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = (
            nn.Linear(4, 8, False),
            nn.BatchNorm1d(8),
            nn.Linear(8, 2),
        )
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh())


def fit(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for one, other in batches:
        optimizer.zero_grad()
        with getattr(model, "no_sync", torch.enable_grad)():
            model(one).square().mean().backward()
        model(other).square().mean().backward()
        optimizer.step()


def training(dev, rank, size):
    torch.manual_seed(0)
    local, data = Net(), torch.randn(4, 2, 4 * size, 4)
    ours = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(local)).to(dev)
    ours.first.weight.data += rank
    model = DistributedDataParallel(ours, find_unused_parameters=True)
    fit(model, data[:, :, rank::size].to(dev))
    fit(local, data)
    assert ours.unused.weight.grad is None
    assert_same(dict(ours.state_dict()), dict(local.state_dict()), rtol=1e-3, atol=1e-4)


def failures(dev, rank, size):
    def is_usable():
        dist.all_reduce(x := torch.ones(1, device=dev))
        return x.item() == size

    for is_related in True, False:
        x = torch.ones(1, 4, device=dev)
        failed = bad_lookup(dev) if rank == 1 else x
        with pytest.raises(IndexError, match=None if rank == 1 else "rank 1"):
            dist.all_reduce(x := failed if is_related else x)
            x.cpu()
        assert is_usable()

    if rank < 2:
        with pytest.raises(IndexError):
            x = torch.ones(1, 4, device=dev)
            dist.recv(x, 1) if rank == 0 else dist.send(bad_lookup(dev), 0)
            dev.synchronize()
    with pytest.raises(RuntimeError, match=r"different collectives.*rank 1: all_reduce of 2"):
        dist.all_reduce(torch.ones(1 + rank, device=dev))
        dev.synchronize()
    with pytest.raises(RuntimeError, match="BAND"):
        dist.all_reduce(torch.ones(1, device=dev), dist.ReduceOp.BAND)
        dev.synchronize()
    assert is_usable()

    model = DistributedDataParallel(nn.Linear(4, 1).to(dev))
    optimizer, before = torch.optim.SGD(model.parameters(), 1.0), model.module.weight.tolist()
    with pytest.raises(IndexError):
        model(bad_lookup(dev) if rank == 0 else torch.ones(1, 4, device=dev)).sum().backward()
        optimizer.step()
        dev.synchronize()
    assert model.module.weight.tolist() == before
    optimizer.zero_grad()
    model(torch.ones(1, 4, device=dev)).sum().backward()
    assert model.module.weight.grad.tolist() == [[1] * 4]


def death(dev, rank, size):
    pid = dev.run(os.getpid)
    dist.barrier()
    if rank == 1:
        os.kill(pid, signal.SIGKILL)
    expect_a_loss(dev, rank)


def expect_a_loss(dev, rank):
    start = time.monotonic()
    for _ in range(2):
        with pytest.raises(remotedev.WorkerLost):
            dist.all_reduce(x := torch.ones(1, device=dev))
            x.item()
    assert time.monotonic() - start < 30


def cut_off(dev, rank, size):
    """The test acts on the network between the two lines."""
    dist.barrier()
    print("ready", flush=True)
    input()
    expect_a_loss(dev, rank)


def delayed(dev, rank, size):
    dist.barrier()
    print("ready", flush=True)
    input()
    dist.all_reduce(x := torch.ones(1, device=dev))
    assert x.item() == size


def ports(dev, rank, size):
    def listening():
        import psutil

        return {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    dist.barrier()
    print(*dev.run(listening))


if __name__ == "__main__":
    rank, size, (store, spec, *names) = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    torch.set_num_threads(1)
    if "://" not in spec:
        remotedev.spawn(spec.partition("/")[0], threads=1)
    device = RemoteDevice(spec)
    dist.init_process_group("remote", f"file://{store}", rank=rank, world_size=size)
    for name in names:
        (globals().get(name) or getattr(sharding, name))(device, rank, size)
    dist.destroy_process_group()
