"""Times each workload locally, through remotedev and through plain RPC, in turns."""

import argparse
import contextlib
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from torch.distributed import rpc

import remotedev
from remotedev import RemoteDevice
from remotedev.links.ssh import FAST_CIPHER
from remotedev.worker.host.malloc import keep_freed_memory
from tests import servers, slow_link
from tests.support import rpc_environment

from . import baselines, chart, ddp, home_link, isolation, null_gpu, overheads, programs, ray_actor
from .timing import CORELESS, Row, build_core, on_its_worker, table

SECTIONS = {"home-link": home_link, "ddp": ddp, "null-gpu": null_gpu}


def open_links(stack, folder):
    """The devices by the name of their link, and the command that reaches the same sshd."""
    stack.enter_context(remotedev.spawn("spawned", threads=1))
    stack.enter_context(remotedev.spawn("coreless", threads=1, env={"REMOTEDEV_NATIVE": "0"}))
    links, ssh = {"spawn": RemoteDevice("spawned"), CORELESS: RemoteDevice("coreless")}, None
    if servers.SSHD:
        options = stack.enter_context(servers.sshd(folder)).options
        stack.enter_context(
            remotedev.connect(
                "box", "ssh://testbox", python=sys.executable, threads=1, ssh_options=options
            )
        )
        links["ssh"], ssh = RemoteDevice("box"), ["ssh", *options, "testbox"]
    if isolation.is_isolated():
        os.environ.update(rpc_environment())
        peer = [sys.executable, "-m", "remotedev", "worker", "--name", baselines.PEER]
        stack.enter_context(
            subprocess.Popen([*peer, "--rank=1", "--world-size=2"], stderr=subprocess.DEVNULL)
        )
        options = rpc.TensorPipeRpcBackendOptions(_transports=["uv"])
        rpc.init_rpc("client", rank=0, world_size=2, rpc_backend_options=options)
        stack.callback(rpc.shutdown)
        rpc.rpc_sync(baselines.PEER, keep_freed_memory)
        links["RPC"] = RemoteDevice(baselines.PEER)
    return links, ssh


def workloads(links, own_device, ssh=None, ray=None):
    def each(program):
        has_small_ops = program in (p.adds, p.masked_attention, p.mlp_ops, p.mlp_replayed)
        names = [name for name in links if name != CORELESS or has_small_ops]
        return {name: partial(program, links[name]) for name in names}

    def local(program):
        there = partial(on_its_worker, own_device, program)
        return {"local": there if own_device else partial(program, "cpu")}

    def plain(program):
        return {"plain RPC": program} if "RPC" in links else {}

    def actor(name):
        return {"Ray actor": getattr(ray, name)} if ray else {}

    p, step = programs, local(programs.mlp_ops)
    yield Row(
        "1,000 small adds",
        "local",
        local(p.adds) | each(p.adds) | plain(baselines.adds) | actor("adds"),
    )
    masked = p.masked_attention
    yield Row("Small attention with a mask", "local", local(masked) | each(masked))
    yield Row("MLP step", "local", step | each(p.mlp_ops))
    yield Row(
        "MLP step, RemoteModule",
        "local",
        step | each(p.mlp_module) | plain(baselines.mlp_module),
    )
    yield Row("MLP step, compiled", "local", step | each(p.mlp_compiled))
    traced = {"aot_eager": local(partial(p.mlp_compiled, backend="aot_eager"))["local"]}
    yield Row("MLP step, compiled on both sides", "aot_eager", traced | each(p.mlp_compiled))
    yield Row("MLP step, replayed", "local", step | each(p.mlp_replayed))
    seldom = partial(p.mlp_replayed, read_every=50)
    yield Row("MLP step, replayed, 1 read in 50", "local", step | each(seldom))
    yield Row("MLP step, in dev.run", "local", step | each(p.mlp_whole) | actor("mlp"))
    yield Row(
        "Transformer step",
        "local",
        local(p.transformer) | each(p.transformer) | actor("transformer"),
    )
    tokens = local(p.generate_by_ops)
    yield Row("distilgpt2, op by op", "local", tokens | each(p.generate_by_ops))
    again = partial(p.generate_by_ops, new_shapes=False)
    yield Row("distilgpt2, op by op, shapes seen before", "local", local(again) | each(again))
    yield Row(
        "256 MB up and down",
        "bare pipe",
        {"bare pipe": baselines.bulk_pipe} | each(baselines.bulk) | actor("bulk"),
    )
    for cipher, flags in {"its default": [], "our": ["-c", FAST_CIPHER]}.items() if ssh else ():
        bare = partial(baselines.bulk_pipe, [ssh[0], *flags, *ssh[1:]])
        makers = {"bare ssh": bare, "ssh": partial(baselines.bulk, links["ssh"])}
        yield Row(f"256 MB up and down, bare ssh with {cipher} cipher", "bare ssh", makers)
    if own_device:
        yield Row("distilgpt2, RemoteModule", "local", tokens | each(p.generate_in_one_call))
        for name in ("ResNet-50", "GPT-2") if own_device.device.type != "cpu" else ():
            for compiled in False, True:
                program = partial(p.large_model, name, compiled=compiled)
                eager = local(partial(p.large_model, name, compiled=False))
                yield Row(f"{name} step{', compiled' * compiled}", "local", eager | each(program))
        return
    if "RPC" in links:
        reads = {"rpc_sync": baselines.reads} | each(p.reads) | actor("reads")
        yield Row("x.sum().item()", "rpc_sync", reads)
    first = "import torch; print(torch.ones(1, device='{}').add(1).item(), flush=True)"
    command = "-m", "remotedev", "run", "local/cpu", "-c", first.format("cuda")
    starts = {"import torch": partial(baselines.python, "-c", first.format("cpu"))}
    starts["spawn"] = partial(baselines.python, *command)
    yield Row("From remotedev run to a first result", "import torch", starts)

    def delayed(program, milliseconds):
        launcher = slow_link.launcher(milliseconds)
        return program(
            RemoteDevice(
                remotedev.connect(f"delay{milliseconds}", launcher, python=sys.executable).name
            )
        )

    far = {"spawn": partial(delayed, p.generate_in_one_call, 20)}
    yield Row("distilgpt2, RemoteModule, 20 ms link", "local", tokens | far)
    rarely = partial(delayed, partial(p.mlp_ops, read_every=50))
    yield Row(
        "MLP step, 20 ms link, 1 read in 50",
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
        "1 worker",
        {"1 worker": partial(spread, 1), "spawn": partial(spread, 2)},
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--device", help="measure this device, such as ssh://gpubox/cuda:0 or spawn/cuda:0"
    )
    parser.add_argument("--section", choices=SECTIONS, help="run this instead of the main table")
    parser.add_argument("--rounds", type=int, default=7, help="the fewest rounds")
    parser.add_argument("--only", default="", help="only the workloads whose names hold this")
    parser.add_argument("--chart", metavar="PNG", help="draw the ratios")
    options = parser.parse_args()
    os.environ.update(
        OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error"
    )
    torch.set_num_threads(1)
    keep_freed_memory()
    warnings.simplefilter("ignore")
    if options.section:
        return SECTIONS[options.section].report(options.only, options.rounds)
    if not options.device:
        isolation.enter(programs.language_model)
    with contextlib.ExitStack() as stack:
        ssh = ray = None
        if options.device:
            if options.device.startswith("spawn"):
                remotedev.spawn("spawn", threads=1)
            links = {"device": RemoteDevice(options.device)}
            links["device"].run(torch.set_num_threads, 1)
        else:
            links, ssh = open_links(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            if isolation.is_isolated() and importlib.util.find_spec("ray"):
                ray = stack.enter_context(ray_actor.started())
        for dev in links.values():
            build_core(dev)
        name = torch.remote.get_device_name(next(iter(links.values())))
        print(
            f"{name}, {os.cpu_count()} cores here, "
            f"torch {torch.__version__}, Python {platform.python_version()}\n"
        )
        columns = [*links, *["plain RPC"] * ("RPC" in links), *["Ray actor"] * bool(ray)]
        rows = workloads(links, links.get("device"), ssh, ray)
        rows = [row for row in rows if options.only in row.name]
        table(rows, columns, options.rounds)
        if not options.device and options.only in "overheads":
            print("", *overheads.report(links["spawn"]), sep="\n")
    if options.chart:
        chart.draw(rows, options.chart)


if __name__ == "__main__":
    main()
