"""Costs that are not a ratio to a local run."""

import os
import statistics
import subprocess
import sys
import time

import psutil
import torch

from . import programs

_STARTUP = """
import time, torch
start = time.perf_counter()
import remotedev.registration
remotedev.registration.register()
print(time.perf_counter() - start)
"""
_IDLE = """
import time, psutil, torch, remotedev
worker = psutil.Process(remotedev.spawn("idle").pid)
torch.ones(1, device=remotedev.RemoteDevice("idle")).item()
time.sleep(1)
def busy():
    return sum(sum(p.cpu_times()[:2]) for p in (psutil.Process(), worker, worker.parent()))
before = busy()
time.sleep(20)
print((busy() - before) / 20)
"""


def printed_by(script):
    return float(subprocess.check_output([sys.executable, "-c", script]))


def median_seconds(run, count=9):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def report(dev):
    runs = [printed_by(_STARTUP) for _ in range(3)]
    yield f"Importing and registering: {statistics.median(runs):.2f} s"

    adds = programs.adds(dev)
    few = median_seconds(adds)
    crowd = [torch.zeros(1, device=dev) for _ in range(100_000)]
    yield f"Adds with {len(crowd):,} live tensors, over with none: {median_seconds(adds) / few:.2f}"
    del crowd

    x, lengths = torch.zeros(30_000, device=dev), iter(range(1, 30_000))

    def new_shapes():
        for _ in range(1000):
            x[: next(lengths)] + 1
        dev.synchronize()

    early, _, late = (median_seconds(new_shapes) * 1000 for _ in range(3))
    yield f"A slice and an add of a new shape: {early:.0f} us at first, {late:.0f} us after 18,000"

    trainer = programs.Trainer(torch.nn.Linear(256, 10).to(dev), programs.mlp_batch(dev))
    processes, sizes = (psutil.Process(), psutil.Process(dev.run(os.getpid))), []
    for count in 5_000, 100_000:
        programs.repeat(trainer.step, count, read_every=100)()
        sizes.append([process.memory_info().rss / 1e6 for process in processes])
    here, there = (after - before for before, after in zip(*sizes, strict=True))
    yield f"Growth over 100,000 training steps: {here:.1f} MB here, {there:.1f} MB on the worker"

    yield f"An idle session, both ends together: {printed_by(_IDLE):.1%} of a core"
