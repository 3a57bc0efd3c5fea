"""A day's work over a link like a home's. Each pair is the plain way, and then the better one."""

import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import remotedev
from remotedev.tensors import targets
from tests import slow_link

from . import image_epoch, models, programs

HOME = 30, 20  # Milliseconds, and Mbit/s each way.


def connected(link, **options):
    launcher = slow_link.launcher(*link)
    return remotedev.connect("home", launcher, python=sys.executable, threads=1, **options)


def cost(action):
    dev = remotedev.RemoteDevice("home")
    dev.synchronize()
    before, start = dev.stats(), time.perf_counter()
    action(dev)
    dev.synchronize()
    seconds, grown = time.perf_counter() - start, {k: v - before[k] for k, v in dev.stats().items()}
    return seconds, grown["bytes_sent"], grown["round_trips"]


def show(name, plain, better):
    cells = [f"{s:.1f} s, {sent / 1e6:.2f} MB, {waits} waits" for s, sent, waits in (plain, better)]
    print(f"| {name} | {cells[0]} | {cells[1]} | {better[0] / plain[0]:.2f} |", flush=True)


def weights():
    with tempfile.TemporaryDirectory() as folder:
        for is_rerun in False, True:
            model = programs.language_model()
            if is_rerun:
                model.transformer.h[0].attn.c_proj.weight.data += 1
            with connected(HOME, cache=folder, env={"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": folder}):
                yield cost(model.to)


def train(dev, batches, model, log):
    model, optimizer = model.to(dev), torch.optim.SGD(model.parameters(), 0.01)
    for x, y in batches:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.to(dev)), y.to(dev))
        loss.backward()
        optimizer.step()
        last = log(loss)
    return last


def tokens():
    batches = [(torch.randint(50_000, (32, 1024)), torch.randint(8, (32,))) for _ in range(40)]
    with connected((30, 50), cache=False):
        dev = remotedev.RemoteDevice("home")
        compressor = targets.resolve(dev).session._queue.compressor
        model = nn.EmbeddingBag(50_000, 8)
        train(dev, batches[:1], model, id)
        for is_fast in True, False:
            compressor.is_fast = is_fast
            yield cost(lambda dev: train(dev, batches, model, id))


def pictures(count):
    data = TensorDataset(torch.rand(8 * count, 3, 32, 32), torch.randint(10, (8 * count,)))
    return DataLoader(data, 8, num_workers=1)


def images(link):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.Flatten(), nn.Linear(900, 10))
    with connected(link, cache=False):
        train(remotedev.RemoteDevice("home"), pictures(1), model, id)
        yield cost(lambda dev: train(dev, pictures(100), model, float))
        yield cost(
            lambda dev: train(dev, dev.iterate(pictures, 100), model, remotedev.fetch).result()
        )


def report(only, _):
    pairs = {
        "Moving distilgpt2: a first run, and a rerun with one layer edited": weights(),
        "40 steps on token ids at 50 Mbit/s: raw, and compressed": tokens(),
        "100 steps on images: uploads and `item`, and `iterate` and `fetch`": images(HOME),
        "The same at 100 ms": images((100, 20)),
        "A first load of distilgpt2: uploaded, and fetched by the worker": models.hub_weights(HOME),
        "48 tokens from distilgpt2: a wait for each, and plain `generate`": models.generation(HOME),
    }
    print("| Workload | Plain | Better | Ratio of times |\n|---|---|---|---|")
    for name, costs in pairs.items():
        if only in name:
            show(name, *costs)
    if only in image_epoch.NAME:
        image_epoch.report(HOME)
