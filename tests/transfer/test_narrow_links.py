"""Fewer bytes and fewer waits: the cache of weights, compression, `fetch` and `iterate`."""

import dataclasses
import io
import os
import stat
import sys
import threading
import time
import types
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import remotedev
from remotedev import RemoteDevice
from remotedev.session import advice
from remotedev.tensors import targets

from .. import slow_link
from ..support import assert_same, bad_lookup, counting


def connected(launcher=(), name="narrow", **options):
    return remotedev.connect(name, launcher, python=sys.executable, threads=1, **options)


def weights():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(200, 200) for _ in range(30)), nn.Embedding(3000, 400))


def share_sent(dev, move):
    """Of the model's bytes. The values must arrive all the same."""
    model = weights()
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    with counting(dev) as grown:
        state = move(model)
        for value in model.state_dict().values():
            value.is_cpu and value.zero_()  # It is still a snapshot.
        dev.synchronize()
    assert grown["round_trips"] < 5
    assert_same(dict(state), expected, rtol=0, atol=0)
    return grown["bytes_sent"] / sum(value.nbytes for value in expected.values())


def test_weights_cross_once(tmp_path):
    folder = tmp_path / "cache"

    def move(model):
        return model.to(dev).state_dict()

    def load(model):
        empty = weights().to_empty(device=dev)
        empty.load_state_dict(model.state_dict())
        return empty.state_dict()

    def read(model):
        torch.save(model.state_dict(), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), map_location=dev)

    with connected(cache=folder):
        dev = RemoteDevice("narrow")
        assert share_sent(dev, move) > 1
    entries = sorted(folder.iterdir(), key=os.path.getsize)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *entries)} == {0o700, 0o600}
    with connected(cache=folder):
        assert max(share_sent(dev, how) for how in (move, load, read)) < 0.02
        entries[0].write_bytes(bytes(entries[0].stat().st_size))
        entries[1].write_bytes(b"cut short")
        entries[2].unlink()
        assert 0.04 < share_sent(dev, move) < 0.08
        assert share_sent(dev, move) < 0.02
        with counting(dev) as grown:
            torch.randn(100_000).to(dev)
        assert grown["round_trips"] == 0
        dev.synchronize()
    assert len(list(folder.iterdir())) == len(entries)


def test_only_a_modules_weights_stay_and_only_two_versions_of_them(tmp_path):
    def loaded(value):
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), map_location=dev)

    def kept():
        dev.synchronize()
        return {path.read_bytes() for path in tmp_path.iterdir()}

    with connected(cache=tmp_path):
        dev, model = RemoteDevice("narrow"), nn.Linear(37, 41, bias=False)
        first, model.weight.grad = model.weight.detach().clone(), torch.randn(41, 37)
        checkpoint = loaded({"weight": (second := torch.randn(41, 37)), "data": torch.randn(5000)})
        assert kept() == set()
        model.to(dev).load_state_dict(checkpoint, strict=False)
        for _ in range(5):
            model.load_state_dict({"weight": torch.randn(41, 37)})
        assert kept() == {first.numpy().tobytes(), second.numpy().tobytes()}


@pytest.mark.slow
def test_a_bounded_shared_or_unusable_cache_costs_only_uploads(tmp_path):
    (tmp_path / "mine.txt").write_text("not the cache's")
    small = {"cache": tmp_path, "env": {"REMOTEDEV_CACHE_MB": 3}}
    with connected(**small), connected(name="second", **small):
        for dev in map(RemoteDevice, ["narrow", "second"] * 2):
            share_sent(dev, lambda model: model.to(dev).state_dict())  # noqa: B023
    assert 0 < sum(map(os.path.getsize, tmp_path.iterdir())) <= 6_000_000
    assert (tmp_path / "mine.txt").exists()
    for cache in tmp_path / "mine.txt", False:
        with connected(cache=cache, env={"XDG_CACHE_HOME": tmp_path / "home"}):
            dev = RemoteDevice("narrow")
            for _ in range(2):
                assert share_sent(dev, lambda model: model.to(dev).state_dict()) > 1  # noqa: B023
    assert not (tmp_path / "home").exists()


def test_only_a_slow_link_is_compressed(dev):
    def share(device, data):
        with counting(device) as grown:
            assert torch.equal(data.to(device).add(0).cpu(), data)
        return grown["bytes_sent"] / data.nbytes

    ids = torch.randint(50_000, (4096,)), torch.randint(50_000, (40_000,))
    assert min(share(dev, each) for each in ids) > 1
    with connected(slow_link.launcher(0, 20)):
        assert max(share(RemoteDevice("narrow"), each) for each in ids) < 0.45
        assert share(RemoteDevice("narrow"), torch.randint(256, (100_000,)).byte()) < 1.05


def test_widening_and_expanding_happen_after_the_transfer(dev):
    pixels, row = torch.randint(256, (250_000,)).byte(), torch.randn(250).expand(1000, 250)
    with counting(dev) as grown:
        results = pixels.to(dev, torch.float32), row.to(dev), row.t().to(dev, torch.float64)
        dev.synchronize()
    assert grown["bytes_sent"] < 260_000
    assert_same(results, (pixels.float(), row.clone(), row.t().double()))


def test_the_worker_reads_ahead_while_it_computes(dev, tmp_path):
    def gate():
        while not (tmp_path / "open").exists():
            time.sleep(0.01)
        yield 1

    items = iter(dev.iterate(lambda: (x for part in ([0], gate()) for x in part)))
    next(items)  # The worker is now stuck in the next item.
    x = torch.ones(4_000_000).to(dev)  # Far more than a pipe holds.
    (tmp_path / "open").touch()
    assert x.sum().item() == 4_000_000


def test_saving_and_moving_back_wait_a_few_times(dev):
    model, expected = weights().to(dev), dict(weights().state_dict())
    for parameter in model.parameters():
        parameter.grad = parameter.detach() + 1
    for options in {}, {"_use_new_zipfile_serialization": False}:
        with counting(dev) as grown:
            torch.save(model.state_dict(), file := io.BytesIO(), **options)
        assert grown["round_trips"] <= 3
        saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
        assert_same(dict(saved), expected)
    with counting(dev) as grown:
        model.cpu()
    assert grown["round_trips"] == 1
    assert_same(
        {k: p.grad for k, p in model.named_parameters()}, {k: v + 1 for k, v in expected.items()}
    )


def test_reading_ahead_never_gives_a_stale_value(dev):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)).to(dev).requires_grad_(False)
    last = model[1].bias.zero_()
    model._apply(lambda tensor: [last.add_(1), tensor.cpu()][1])
    assert model[1].bias.item() == 4


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.RMSprop])
def test_a_resumed_optimizer_does_not_wait(dev, kind):
    results = []
    for device in "cpu", dev:
        weight = torch.ones(2, device=device, requires_grad=True)
        weight.grad, optimizer = torch.ones_like(weight), kind([weight])
        optimizer.step()
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location=device))
        with counting(dev) as grown:
            optimizer.step()
        assert grown["round_trips"] == 0
        results.append(weight)
    assert_same(*results)


def test_fetch_gives_the_values_of_its_moment_without_waiting(dev):
    x, local, big = torch.zeros(2, 3, device=dev), torch.zeros(1), torch.randn(1500, 1000)
    sparse, there = torch.eye(2).to_sparse().to(dev), big.to(dev)
    with counting(dev) as grown, torch.inference_mode():
        futures = []
        for _ in range(3):
            futures.append(remotedev.fetch({"x": x.t(), "more": [local, "text"]}))
            x += 1
            local += 1
        others = remotedev.fetch((sparse, there.t()))
    assert grown["round_trips"] == 0
    for number, future in enumerate(futures):
        value = future.result(30)
        assert value["x"].is_cpu
        assert (value["x"].tolist(), value["more"]) == ([[number] * 2] * 3, [number, "text"])
    assert_same(others.result(30), (torch.eye(2).to_sparse(), big.t()))


def test_fetch_finds_tensors_in_any_object_and_copies_no_other(dev):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Metrics:
        total: torch.Tensor
        more: object

    total, lock, history = torch.zeros(1, device=dev), threading.Lock(), [1]
    future = remotedev.fetch(Metrics(total, types.SimpleNamespace(x=total, lock=lock, y=history)))
    total += 1
    history.append(2)
    found = future.result(30)
    assert (found.total.device.type, found.total.item(), found.more.y) == ("cpu", 0, [1])
    assert found.more.x is found.total
    assert found.more.lock is lock


def test_a_late_error_reaches_the_future_and_still_the_program(dev):
    assert isinstance(remotedev.fetch(bad_lookup(dev)).exception(30), IndexError)
    with pytest.raises(IndexError):
        dev.synchronize()


def test_iterate_runs_a_loader_beside_the_device(dev):
    def loader(workers):
        rows = torch.arange(200.0).view(100, 2)
        return DataLoader(TensorDataset(rows, rows[:, 0].long()), 3, num_workers=workers)

    batches = dev.iterate(loader, workers=1)
    assert len(batches) == 34
    for _ in range(2):
        found = list(batches)
        assert all(x.device == dev for batch in found for x in batch)
        assert_same(found, list(loader(0)))
    plain = dev.iterate(list, range(3))
    assert [next(plain), *plain] == [0, 1, 2]


def test_iterate_keeps_its_items_through_a_late_error_and_raises_its_own(dev):
    def numbers():
        reused = torch.zeros(())
        for number in range(40):
            yield reused.fill_(number)
        raise KeyError("the data ran out")

    seen = []
    with pytest.raises(KeyError, match="ran out"):
        for item in dev.iterate(numbers):
            seen.append(item)
            if len(seen) == 5:
                bad_lookup(dev)
            if len(seen) == 30:
                with pytest.raises(IndexError):
                    dev.synchronize()
    assert torch.stack(seen).tolist() == list(range(40))
    with pytest.raises(TypeError, match="builds the iterable"):
        dev.iterate([1])


@pytest.mark.slow
def test_a_line_that_waits_a_lot_is_named_once(monkeypatch):
    monkeypatch.setattr(advice, "_has_warned", False)
    with connected(slow_link.launcher(100, 20)), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x = torch.ones(1, device=RemoteDevice("narrow"))
        assert targets.resolve(x.device).session.link.is_far
        for _ in range(45):
            line = sys._getframe().f_lineno + 0 * x.item()
        with remotedev.waits() as report:
            torch.randint(256, (4_000_000,), dtype=torch.uint8).to(x.device)
    (warning,) = caught
    assert (warning.filename, warning.lineno) == (__file__, line)
    assert "remotedev.fetch" in str(warning.message)
    assert "4_000_000" in repr(report)
