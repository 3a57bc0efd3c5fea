"""Several workers from one script."""

import copy
import os
import random
import signal
import threading

import pytest
import torch
from torch import nn

import remotedev
from remotedev import DataParallel, RemoteDevice, WorkerLost
from remotedev.transfer import peer_copies

from ..conftest import spawned
from ..support import assert_same, bad_lookup, counting, eventually, host, train


@pytest.fixture(params=["relayed", "direct", "mixed"])
def pair(request, other):
    if request.param == "relayed":
        return spawned("main"), other
    request.getfixturevalue("rpc_world")
    return RemoteDevice("peer1"), RemoteDevice("peer2") if request.param == "direct" else other


def test_a_copy_makes_the_client_wait_for_nothing(pair):
    one, two = pair
    source = torch.randn(3000, 500)
    x, target = source.to(one), torch.zeros(2, 500, 3000, device=two)
    with counting(one) as first, counting(two) as second:
        y = x.t().to(two, torch.float64)
        target[:, ::2].copy_(x.t()[::2])
        empty = x[:0].to(two)
        x.zero_()
    assert first["round_trips"] == second["round_trips"] == 0
    assert_same((y, target[1, ::2], empty), (source.t().double(), source.t()[::2], source[:0]))


def test_no_order_of_copies_deadlocks(pair, dev):
    devices, results = [*pair, dev], {}

    def shuffle(seed):
        chance = random.Random(seed)
        x = torch.full(
            (chance.choice([1, 12_000_000]) if seed else 12_000_000,),
            float(seed),
            device=devices[seed],
        )
        for _ in range(8):
            x = x.to(chance.choice(devices)) + 1
        results[seed] = x.min().item(), x.max().item()

    threads = [threading.Thread(target=shuffle, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {seed: (seed + 8, seed + 8) for seed in range(3)}


def test_a_failed_source_fails_the_copy_and_is_raised_once(pair):
    one, two = pair
    kept = torch.ones(1, 4, device=two)
    failed = bad_lookup(one)
    copied = failed.to(two)
    kept.copy_(failed)
    with pytest.raises(IndexError, match=f"on worker '{one.worker}'"):
        two.synchronize()
    torch.remote.synchronize()
    assert kept.tolist() == [[1] * 4]
    with pytest.raises(IndexError):
        copied.cpu()


@pytest.mark.parametrize("dying", [0, 1])
@pytest.mark.slow
def test_one_death_in_a_copy_spares_the_others(pair, dying):
    survivor, pid = pair[1 - dying], pair[dying].run(os.getpid)
    kept, big = torch.ones(2, device=survivor), torch.ones(2**25, device=pair[0])
    target = big.to(pair[1])
    torch.remote.synchronize()
    os.kill(pid, signal.SIGSTOP)
    target.copy_(big)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(WorkerLost, match=f"'{pair[dying].worker}' was lost"):
        target.sum().item()
    assert kept.tolist() == [1, 1]


def test_closing_a_source_lets_its_copies_finish(dev):
    with remotedev.spawn("brief"):
        copied = torch.ones(2**25, device=RemoteDevice("brief")).to(dev)
    assert copied.min().item() == 1


def test_synchronize_is_a_barrier_over_all_workers(dev, other):
    bad_lookup(other)
    with torch.remote.device(dev), pytest.raises(IndexError):
        torch.remote.synchronize()


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.unused = (nn.Linear(6, 6) for _ in range(3))
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.register_buffer("shift", torch.arange(6))

    def forward(self, x):
        return self.second(self.first(x).relu_() + self.shift)


@pytest.mark.parametrize("direct", [False, True])
def test_data_parallel_matches_one_device(pair, direct):
    parallel = DataParallel(module := Branching(), pair, direct=direct)
    assert_same(train(parallel, pair[0], 20), train(Branching(), "cpu", 20), rtol=1e-4, atol=1e-4)
    assert list(map(id, parallel.parameters())) == list(map(id, module.parameters()))
    assert module.unused.weight.grad is None


@pytest.mark.parametrize("batch", [1, 2, 7])
@pytest.mark.parametrize("direct", [False, True])
def test_data_parallel_with_any_batch(dev, other, batch, direct):
    x = torch.randn(batch, 6, requires_grad=True)
    outputs = [
        model(x)
        for model in (DataParallel(Branching(), [dev, other, dev], direct=direct), Branching())
    ]
    assert_same(*host([(out, torch.autograd.grad(out.square().sum(), x)) for out in outputs]))


def test_data_parallel_moves_weights_in_a_few_copies(dev, other):
    def messages(depth):
        model = DataParallel(nn.Sequential(*(nn.Linear(2, 2) for _ in range(depth))), [dev, other])
        before = peer_copies.next_copy()
        model(torch.ones(4, 2)).sum().backward()
        return peer_copies.next_copy() - before

    assert messages(1) == messages(20)


def test_direct_data_parallel_keeps_weights_off_the_link_and_survives_an_error(nested, other):
    torch.manual_seed(0)
    local = nn.Sequential(nn.Embedding(5, 500, sparse=True), nn.Linear(500, 500), nn.Linear(500, 1))
    ids = torch.arange(6) % 5
    model = DataParallel(copy.deepcopy(local), [other, nested, RemoteDevice("outer")], direct=True)
    with pytest.raises(IndexError):
        model(torch.tensor([0, 9, 0])).sum().backward()
        other.synchronize()
    model.zero_grad()
    with counting(nested) as grown:
        model(ids).square().sum().backward()
        nested.synchronize()
    assert grown["bytes_sent"] + grown["bytes_received"] < 100_000 < local[1].weight.nbytes
    local(ids).square().sum().backward()
    for ours, theirs in zip(model.parameters(), local.parameters(), strict=True):
        assert_same(ours.grad.cpu().to_dense(), theirs.grad.to_dense(), rtol=1e-4, atol=1e-4)


def test_data_parallel_refuses_to_guess(dev, other):
    with pytest.raises(ValueError, match="sum or a mean"):
        DataParallel(nn.MSELoss(), [dev, other])(torch.ones(3), torch.ones(3))
    with pytest.raises(ValueError, match="one batch size"):
        DataParallel(nn.MSELoss(), [dev, other])(torch.ones(3), torch.ones(4))


def test_the_barrier_reports_a_lost_worker_once(dev):
    worker = remotedev.spawn("brief")
    RemoteDevice("brief")
    os.kill(worker.pid, signal.SIGKILL)
    eventually(lambda: "ended" in repr(worker))
    with pytest.raises(WorkerLost, match="'brief' was lost"):
        torch.remote.synchronize()
    torch.remote.synchronize()
