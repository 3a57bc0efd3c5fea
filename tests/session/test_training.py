"""The main job, over every link."""

import os
import threading
import time

import psutil
import pytest
import torch
from torch import nn

from remotedev.tensors.storage import session_of

from .. import models
from ..support import assert_agrees, assert_same, counting, eventually

NETS = [models.conv_net, models.transformer]


@pytest.mark.parametrize("make", NETS)
def test_trains_to_the_local_losses(linked, make):
    assert_agrees(lambda device: models.losses(make, device), linked, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("make", NETS)
def test_round_trips_of_a_step(linked, make):
    with counting(linked) as cold:
        step = models.stepper(make, linked)
        step()
    step()
    with counting(linked) as warm:
        step()
    with counting(linked) as read:
        step().item()
    assert cold["round_trips"] <= 1
    assert (warm["round_trips"], read["round_trips"]) == (0, 1)


def test_adds_travel_in_batches(linked, monkeypatch):
    x = torch.zeros(16, device=linked) + 1
    monkeypatch.setattr(session_of(x).link, "batch_seconds", (0.01, 0.1))  # Whatever the load.
    linked.synchronize()
    with counting(linked) as grown:
        for _ in range(1000):
            x = x + 1
        assert x.sum().item() == 16 * 1001
    assert grown["ops"] == 1002
    assert grown["messages"] <= 50
    assert grown["bytes_sent"] < 60_000


def test_work_starts_without_a_wait(linked):
    linked.synchronize()
    sent = linked.stats()["messages"]
    x = torch.ones(3, device=linked)
    eventually(lambda: linked.stats()["messages"] > sent)
    assert x.sum().item() == 3


@pytest.mark.slow
@pytest.mark.sliced
@pytest.mark.parametrize("reconnect", ["rpc", "ssh", "spawn"], indirect=True)
def test_memory_is_flat_with_a_changing_learning_rate(linked):
    model, x = nn.Linear(8, 8).to(linked), torch.randn(4, 8)
    optimizer = torch.optim.Adam(model.parameters())
    processes = psutil.Process(), psutil.Process(linked.run(os.getpid))

    def train(steps):
        for step in steps:
            optimizer.param_groups[0]["lr"] = 1 / (1000 + step)
            optimizer.zero_grad()
            model(x.to(linked)).square().mean().backward()
            optimizer.step()
        return torch.remote.memory_allocated(linked), [p.memory_info().rss for p in processes]

    held, resident = train(range(1000))
    held_later, resident_later = train(range(1000, 6000))
    assert held_later <= held
    assert all(
        later - before < 12e6 for before, later in zip(resident, resident_later, strict=True)
    )


@pytest.mark.sliced
@pytest.mark.parametrize("reconnect", ["rpc", "spawn", "ssh"], indirect=True)
@pytest.mark.parametrize("pause", [0, 0.01])
def test_a_fast_client_waits_for_a_slow_worker(linked, pause):
    from remotedev.tensors import targets
    from remotedev.wire.messages import WINDOW_COMMANDS

    session = targets.resolve(linked).session
    big, x = torch.ones(1200, 1200, device=linked), torch.zeros(1, device=linked)
    for _ in range(60):
        big @ big
    ahead = 0
    for count in range(20_000):
        x.add_(1)
        if pause and count % 180 == 0:  # Then it is the timer that sends every batch.
            time.sleep(pause)
        unconfirmed = session._queue.sent_commands - session._connection.confirmed_commands
        ahead = max(ahead, unconfirmed + len(session._queue.items))
    assert x.item() == 20_000
    assert ahead <= WINDOW_COMMANDS + 2 * session.link.batch_size < 10_000


@pytest.mark.parametrize("count", [4, 100_000, 3_000_000])
def test_an_upload_is_a_snapshot(linked, count):
    source = torch.arange(count, dtype=torch.float32)
    x = source.to(linked, non_blocking=True)
    source.zero_()
    assert torch.equal(x.to("cpu", non_blocking=True), torch.arange(count, dtype=torch.float32))


def test_threads_share_a_device(linked):
    results = {}

    def work(seed):
        x = torch.full((seed + 1,), float(seed), device=linked, requires_grad=True)
        for _ in range(100):
            (x * x).sum().backward()
            assert x.detach().sum().item() == seed * (seed + 1)
        results[seed] = x.grad

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(results, {seed: torch.full((seed + 1,), 200.0 * seed) for seed in range(4)})
