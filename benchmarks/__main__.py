"""Times each workload locally, through remotedev and through plain RPC, in turns."""

import argparse
import contextlib
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch.distributed import rpc

import remotedev
from remotedev import RemoteDevice
from tests import servers, slow_link
from tests.support import rpc_environment

from . import baselines, chart, overheads, programs


@dataclass
class Row:
    name: str
    target: str
    baseline: str
    makers: dict  # The baseline's comes first.
    seconds: float = 0.0
    ratios: dict = field(default_factory=dict)


def measure(row, rounds):
    torch.compiler.reset()
    runs = {name: make() for name, make in row.makers.items()}
    times = {name: [] for name in runs}
    base = times[row.baseline]
    # The first round warms up. Short workloads get more rounds, since one is easily disturbed.
    while len(base) <= rounds or (sum(base[1:]) < 0.3 * rounds and len(base) <= 6 * rounds):
        results = {}
        for name, run in runs.items():
            time.sleep(0.05)  # The last runner's clean-up is not this one's cost.
            start = time.perf_counter()
            results[name] = run()
            times[name].append(time.perf_counter() - start)
        for name, result in results.items():
            message = f"{row.name}: {name} disagrees"
            torch.testing.assert_close(
                result, results[row.baseline], rtol=2e-2, atol=1e-3, msg=message
            )
    base = times.pop(row.baseline)[1:]
    row.seconds = statistics.median(base)
    # Each run is set against the baseline's run of the same round, as the machine's speed drifts.
    for name, seconds in times.items():
        row.ratios[name] = statistics.median(a / b for a, b in zip(seconds[1:], base, strict=True))


def open_links(stack, folder):
    stack.enter_context(remotedev.spawn("spawned", threads=1))
    links = {"spawn": RemoteDevice("spawned")}
    if servers.SSHD:
        options = stack.enter_context(servers.sshd(folder)).options
        stack.enter_context(
            remotedev.connect(
                "box", "ssh://testbox", python=sys.executable, threads=1, ssh_options=options
            )
        )
        links["ssh"] = RemoteDevice("box")
    os.environ.update(rpc_environment())
    peer = [sys.executable, "-m", "remotedev", "worker", "--name", baselines.PEER]
    stack.enter_context(
        subprocess.Popen([*peer, "--rank=1", "--world-size=2"], stderr=subprocess.DEVNULL)
    )
    options = rpc.TensorPipeRpcBackendOptions(_transports=["uv"])
    rpc.init_rpc("client", rank=0, world_size=2, rpc_backend_options=options)
    stack.callback(rpc.shutdown)
    return links | {"RPC": RemoteDevice(baselines.PEER)}


def on_its_worker(dev, program, *args, **kwargs):
    """The program as a local one on the device's own machine, with one call around each run."""
    return dev.create(lambda on: program(*args, device=on, **kwargs), dev)


def workloads(links, own_device):
    def each(program):
        return {name: partial(program, dev) for name, dev in links.items()}

    def local(program):
        there = partial(on_its_worker, own_device, program)
        return {"local": there if own_device else partial(program, "cpu")}

    def plain(program):
        return {} if own_device else {"plain RPC": program}

    p, step = programs, local(programs.mlp_ops)
    yield Row(
        "1,000 small adds",
        "3.0; 4.0 over RPC",
        "local",
        local(p.adds) | each(p.adds) | plain(baselines.adds),
    )
    yield Row("MLP step", "2.0; 3.0 over RPC", "local", step | each(p.mlp_ops))
    yield Row(
        "MLP step, RemoteModule",
        "1.8",
        "local",
        step | each(p.mlp_module) | plain(baselines.mlp_module),
    )
    yield Row("MLP step, compiled", "1.8", "local", step | each(p.mlp_compiled))
    yield Row("MLP step, in dev.run", "1.25", "local", step | each(p.mlp_whole))
    yield Row("Transformer step", "1.05", "local", local(p.transformer) | each(p.transformer))
    tokens = local(p.generate_by_ops)
    yield Row("distilgpt2, op by op", "1.15", "local", tokens | each(p.generate_by_ops))
    yield Row(
        "256 MB up and down",
        "1.3",
        "bare pipe",
        {"bare pipe": baselines.bulk_pipe} | each(baselines.bulk),
    )
    if own_device:
        yield Row("distilgpt2, RemoteModule", "1.1", "local", tokens | each(p.generate_in_one_call))
        for name in ("ResNet-50", "GPT-2") if own_device.device.type != "cpu" else ():
            for compiled, target in (False, "1.05"), (True, "1.0"):
                program = partial(p.large_model, name, compiled=compiled)
                eager = local(partial(p.large_model, name, compiled=False))
                yield Row(
                    f"{name} step{', compiled' * compiled}", target, "local", eager | each(program)
                )
        return
    yield Row("x.sum().item()", "0.15", "rpc_sync", {"rpc_sync": baselines.reads} | each(p.reads))

    def delayed(program, milliseconds):
        launcher = slow_link.launcher(milliseconds)
        return program(
            RemoteDevice(
                remotedev.connect(f"delay{milliseconds}", launcher, python=sys.executable).name
            )
        )

    far = {"spawn": partial(delayed, p.generate_in_one_call, 20)}
    yield Row("distilgpt2, RemoteModule, 20 ms link", "1.1", "local", tokens | far)
    rarely = partial(delayed, partial(p.mlp_ops, read_every=50))
    yield Row(
        "MLP step, 20 ms link, 1 read in 50",
        "1.2",
        "no delay",
        {"no delay": partial(rarely, 0), "spawn": partial(rarely, 20)},
    )

    def spread(count):
        return p.wide_mlp(
            [
                RemoteDevice(remotedev.spawn(name, threads=1).name)
                for name in ("spawned", "second")[:count]
            ]
        )

    yield Row(
        "DataParallel step, 2 workers",
        "0.67",
        "1 worker",
        {"1 worker": partial(spread, 1), "spawn": partial(spread, 2)},
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--device", help="measure this device, such as ssh://gpubox/cuda:0 or spawn/cuda:0"
    )
    parser.add_argument("--rounds", type=int, default=7, help="the fewest rounds")
    parser.add_argument("--only", default="", help="only the workloads whose names hold this")
    parser.add_argument("--chart", metavar="PNG", help="draw the ratios")
    options = parser.parse_args()
    os.environ.update(
        OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error"
    )
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with contextlib.ExitStack() as stack:
        if options.device:
            if options.device.startswith("spawn"):
                remotedev.spawn("spawn", threads=1)
            links = {"device": RemoteDevice(options.device)}
            links["device"].run(torch.set_num_threads, 1)
        else:
            links = open_links(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        name = torch.remote.get_device_name(next(iter(links.values())))
        print(
            f"{name}, {os.cpu_count()} cores here, "
            f"torch {torch.__version__}, Python {platform.python_version()}\n"
        )
        columns = [*links, *["plain RPC"] * (not options.device)]
        print("| Workload | Baseline | " + " | ".join(columns) + " | Target |")
        print("|---" * (len(columns) + 3) + "|")
        rows = [row for row in workloads(links, links.get("device")) if options.only in row.name]
        for row in rows:
            measure(row, options.rounds)
            cells = [f"{row.ratios[name]:.2f}" if name in row.ratios else "" for name in columns]
            print(
                f"| {row.name} | {row.baseline}, {row.seconds * 1000:.1f} ms "
                f"| {' | '.join(cells)} | {row.target} |",
                flush=True,
            )
        if not options.device and options.only in "overheads":
            print("", *overheads.report(links["spawn"]), sep="\n")
    if options.chart:
        chart.draw(rows, options.chart)


main()
